#include "tests/sim/cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "base/log.h"

namespace ark {
namespace {

std::string Text(const std::vector<ServerId>& servers) {
  std::string text;
  for (const ServerId server : servers) text += " " + std::to_string(server.value);
  return text;
}

void LogChanges(const ClusterMap& before, const ClusterMap& after) {
  for (const Pool& pool : after.pools) {
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      const Group& group = pool.groups[index];
      const Group* old = before.FindGroup({pool.id, index});
      if (old != nullptr && *old == group) continue;
      Log(LogLevel::kInfo, "group {} epoch {}: in sync{}, joining{}, standby{}, target{}", index,
          group.epoch.value, Text(group.in_sync), Text(group.joining), Text(group.standby),
          Text(group.target));
    }
  }
}

}  // namespace

SimCluster::SimCluster(std::uint64_t seed, Shape its_shape)
    : shape(its_shape), world(seed), control(world, [this] { OnState(); }) {
  for (int i = 0; i < shape.servers; ++i) AddNode().Start();
  world.RunUntil(kPatience, [&] {
    return std::ranges::all_of(nodes, [](Node& node) { return node.server() != nullptr; });
  });
  Await(control.CreatePool(shape.replicas, shape.shard_bytes), "creating the pool");
  AwaitWhole();
}

void SimCluster::OnState() {
  const std::shared_ptr<const ClusterState> state = control.state();
  if (state_ == nullptr || state->revision >= state_->revision) {
    if (state_ != nullptr && !state_->map->pools.empty() &&
        state->map->pools[0].groups.size() > state_->map->pools[0].groups.size()) {
      world.Reached("map: groups split");
    }
    if (state_ != nullptr) LogChanges(*state_->map, *state->map);
    state_ = state;
  }
  for (const Pool& pool : state->map->pools) {
    for (const Group& group : pool.groups) {
      if (group.in_sync.size() == 1) were_alone.insert(group.in_sync[0]);
      if (!group.standby.empty()) world.Reached("map: group below its quorum");
      if (!group.joining.empty()) world.Reached("map: server joining");
    }
  }
  for (Node& node : nodes) node.Notify();
}

Node& SimCluster::AddNode() {
  return nodes.emplace_back(world, wires, control, static_cast<HostId>(nodes.size()),
                            shape.disk_bytes);
}

Task<VolumeTruth*> SimCluster::CreateVolume(std::uint64_t size) {
  const Result<VolumeId> id = co_await control.CreateVolume(size);
  ARK_CHECK(id.has_value());
  co_return &volumes.emplace_back(*id, size);
}

Task<Guest*> SimCluster::NewWriter(VolumeTruth& volume) {
  // The present writer may be shut out from the moment of asking.
  const WriterEpoch highest(std::numeric_limits<std::uint64_t>::max());
  volume.granted = highest;
  const Result<WriterEpoch> epoch = co_await control.AcquireWriter(volume.id);
  ARK_CHECK(epoch.has_value());
  volume.granted = *epoch;
  co_return &NewGuest(volume, *epoch);
}

Guest& SimCluster::NewReader(VolumeTruth& volume) { return NewGuest(volume, {}); }

Guest& SimCluster::NewGuest(VolumeTruth& volume, WriterEpoch epoch) {
  const HostId host = next_guest_host_++;
  return guests.emplace_back(world, wires, host, volume, epoch, map(), [this, host] {
    return world.Hears(Control::kHost, host) && control.state() != nullptr ? &map() : nullptr;
  });
}

void SimCluster::KillGuest(Guest& guest) {
  guests.remove_if([&](const Guest& other) { return &other == &guest; });
}

const Group& SimCluster::GroupAt(const VolumeTruth& volume, std::uint64_t offset) const {
  const Pool& pool = map().pools.at(0);
  return pool.groups[pool.GroupOf({volume.id, offset / pool.shard_bytes})];
}

Node& SimCluster::NodeOf(ServerId server) { return *std::ranges::find(nodes, server, &Node::id); }

bool SimCluster::IsWhole() {
  if (control.state() == nullptr || map().pools.empty()) return false;
  const Pool& pool = map().pools[0];
  for (const Group& group : pool.groups) {
    if (group.in_sync.size() != pool.replicas || !group.joining.empty() ||
        !std::ranges::is_permutation(group.in_sync, group.target)) {
      return false;
    }
  }
  std::size_t active = 0;
  for (Node& node : nodes) {
    if (map().FindServer(node.id) == nullptr) continue;
    if (node.server() == nullptr) return false;
    const ServerReport report = node.server()->Report();
    if (report.revision != state_->revision || report.freeing || !report.settled) return false;
    active +=
        static_cast<std::size_t>(std::ranges::count(report.groups, true, &GroupReport::active));
  }
  return active == pool.groups.size();
}

bool SimCluster::AwaitWhole() {
  for (const BootTime deadline = world.clock.Now() + kPatience; !IsWhole(); world.RunFor(200ms)) {
    if (world.clock.Now() < deadline) continue;
    world.Violation("the cluster never became whole");
    return false;
  }
  return true;
}

void SimCluster::Audit() {
  for (VolumeTruth& volume : volumes) {
    if (volume.removed) continue;
    Guest& reader = NewReader(volume);
    Await(reader.Read({0, volume.size}), "the last read");
    KillGuest(reader);
  }
  const Pool pool = map().pools.at(0);
  for (std::uint32_t index = 0; index < pool.groups.size(); ++index) AuditGroup(pool, index);
}

void SimCluster::AuditGroup(const Pool& pool, std::uint32_t index) {
  const Group& group = pool.groups[index];
  const auto list = [&](Node& node) {
    return node.engine()->ListByHash(pool.id, pool.HashesOf(index), {}, 1 << 20);
  };
  Node& primary = NodeOf(group.in_sync[0]);
  const std::vector<ShardInfo> shards = list(primary);
  const auto blocks = static_cast<std::uint32_t>(pool.shard_bytes / kBlockBytes);
  for (Node& node : nodes) {
    if (node.server() == nullptr || map().FindServer(node.id) == nullptr) continue;
    const bool member = group.HasMember(node.id);
    if (list(node) != (member ? shards : std::vector<ShardInfo>())) {
      world.Violation(
          fmt::format("server {} holds the wrong shards of group {}", node.id.value, index));
    }
    for (const ShardInfo& shard : shards) {
      if (state_->IsDeleted(shard.key.volume)) world.Violation("a deleted volume takes space");
      if (member && !std::ranges::equal(node.engine()->Describe(shard.key, 0, blocks).bytes(),
                                        primary.engine()->Describe(shard.key, 0, blocks).bytes())) {
        world.Violation(fmt::format("replicas of shard {} differ at one version", shard.key.index));
      }
    }
  }
}

}  // namespace ark
