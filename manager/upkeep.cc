#include "manager/upkeep.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"
#include "manager/leader.h"
#include "manager/stores.h"

namespace ark {
namespace {

constexpr Duration kDefaultOutAfter = 600s;
constexpr Duration kDefaultScrubInterval = 7 * 86400s;
constexpr Duration kAbandonedAfter = 600s;
// For what has no deadline of its own: scheduled scrubs and abandoned imports.
constexpr Duration kIdleInterval = 10s;
constexpr Duration kRehomingInterval = 500ms;
constexpr std::size_t kFailureBytesMax = 500;

void Found(const Leader& leader, Change& change) {
  v1::HeadRecord& head = change.head();
  head.set_cluster(leader.options().instance);
  head.set_next_volume_serial(1);
  head.mutable_settings()->set_out_after_ns(kDefaultOutAfter.count());
  head.mutable_settings()->set_scrub_interval_ns(kDefaultScrubInterval.count());
  head.mutable_scrub()->set_finished_ns(leader.WallNs());
  change.Put(ClusterMap{.cluster = ClusterId(head.cluster())});
}

bool AddDefaultPool(const Leader& leader, Change& change) {
  const std::uint32_t expected = leader.options().default_pool_devices;
  if (expected == 0 || change.head().last_pool() != 0 ||
      leader.records().devices.size() < expected) {
    return false;
  }
  v1::PoolRecord pool;
  pool.set_name("default");
  pool.set_replicas(std::min(3U, expected));
  pool.set_shard_bytes(kMiB);
  pool.set_domain(v1::DOMAIN_DEVICE);
  ClusterMap map = *leader.records().map;
  AddPool(pool, map, change);
  change.Put(std::move(map));
  return true;
}

std::size_t CountGroups(const ClusterMap& map) {
  std::size_t groups = 0;
  for (const Pool& pool : map.pools) groups += pool.groups.size();
  return groups;
}

// `map` may have been split since the reports were made, but then its epochs match none of them.
Evidence Gather(const Leader& leader, const std::map<std::uint32_t, v1::DeviceRecord>& devices,
                const ClusterMap& map) {
  const ServerHealth& health = leader.health();
  Evidence evidence;
  for (const auto& [id, device] : devices) {
    for (const v1::ServerRecord& server : device.servers()) {
      if (map.FindServer(ServerId(server.id())) == nullptr) continue;
      const ServerHealth::Entry& entry = health.at(ServerId(server.id()));
      const bool gone = device.removed() || device.overwritten();
      const bool lost = gone || !server.failure().empty();
      evidence.servers[ServerId(server.id())] = {
          .up = entry.up && !lost,
          .settled = entry.report && entry.report->settled,
          .out = gone || server.out(),
          .lost = lost,
          .heard = entry.heard,
          .down_since = entry.down_since,
          .gone = gone,
          .resting = leader.records().InMaintenance(device.host()),
      };
    }
  }
  for (const Pool& pool : map.pools) {
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      const GroupReport* report = health.CurrentReport({pool.id, index}, pool.groups[index]);
      if (report != nullptr && !report->caught_up.empty()) {
        evidence.caught_up[report->group] = report->caught_up;
      }
    }
  }
  return evidence;
}

void DropRemovedServers(const Records& records, ClusterMap& map) {
  std::set<ServerId> unused;
  for (const Server& server : map.servers) {
    if (records.removed_servers.contains(server.id)) unused.insert(server.id);
  }
  if (unused.empty()) return;
  for (const Pool& pool : map.pools) {
    for (const Group& group : pool.groups) {
      for (const auto* list : {&group.in_sync, &group.joining, &group.target, &group.standby}) {
        for (const ServerId server : *list) unused.erase(server);
      }
    }
  }
  std::erase_if(map.servers, [&](const Server& server) { return unused.contains(server.id); });
}

void NoteLoss(v1::ScrubRecord& scrub, VolumeId volume) {
  // Every change rewrites the head, which holds these.
  constexpr int kLostVolumesMax = 256;
  if (scrub.lost_volumes_size() < kLostVolumesMax &&
      std::ranges::count(scrub.lost_volumes(), volume.value) == 0) {
    scrub.add_lost_volumes(volume.value);
  }
}

}  // namespace

std::vector<Candidate> CandidatesOf(const std::map<std::uint32_t, v1::DeviceRecord>& devices,
                                    const v1::PoolRecord& pool) {
  std::vector<Candidate> candidates;
  std::map<std::string, std::uint32_t> domains;
  for (const auto& [id, device] : devices) {
    if (device.removed() || device.draining() || device.overwritten() ||
        (!pool.host().empty() && device.host() != pool.host())) {
      continue;
    }
    std::uint32_t domain = id;
    if (pool.domain() != v1::DOMAIN_DEVICE) {
      const std::string& name = pool.domain() == v1::DOMAIN_RACK ? device.rack() : device.host();
      domain = domains.emplace(name, id).first->second;
    }
    for (const v1::ServerRecord& server : device.servers()) {
      if (server.out() || !server.failure().empty()) continue;
      candidates.push_back({ServerId(server.id()), domain, server.capacity_bytes()});
    }
  }
  return candidates;
}

void AddPool(v1::PoolRecord& pool, ClusterMap& map, Change& change) {
  pool.set_id(change.head().last_pool() + 1);
  change.head().set_last_pool(pool.id());
  change.Put(pool);
  map.pools.push_back({PoolId(static_cast<std::uint16_t>(pool.id())),
                       static_cast<std::uint8_t>(pool.replicas()), pool.shard_bytes(),
                       std::vector<Group>(pool.external().empty() ? kPoolGroupsMin : 0)});
  map.pools.back().external = pool.external();
  map.pools.back().encryption = static_cast<Encryption>(pool.encryption());
}

void MarkRemoved(v1::VolumeRecord& volume, std::int64_t now_ns) {
  volume.set_removed_ns(now_ns);
  if (volume.has_holder()) volume.set_released_ns(now_ns);
  volume.clear_holder();
}

void Upkeep::Plan(const Leader& leader, Change& change) {
  const Records& records = leader.records();
  next_due_ = leader.Now() + kIdleInterval;
  if (records.head_modified == 0) return Found(leader, change);
  if (AddDefaultPool(leader, change)) return;

  Devices devices = records.devices;
  ReviewDevices(leader, devices, change);
  PlanScrub(leader, change);
  ClusterMap map = *records.map;
  PlacePools(leader, devices, map);
  const Evidence evidence = Gather(leader, devices, map);
  for (Server& server : map.servers) server.up = evidence.servers.at(server.id).up;
  AdvanceMembership(map, evidence);
  DropRemovedServers(records, map);
  if (map != *records.map) change.Put(std::move(map));

  TidyVolumes(leader, change);
  for (const auto& [name, agent] : leader.agents()) {
    if (agent.up && !records.Knows(*agent.heartbeat) && !change.full()) {
      change.PutAgent(*agent.heartbeat);
    }
  }
}

// Records failures, long absences and returns.
void Upkeep::ReviewDevices(const Leader& leader, Devices& devices, Change& change) {
  const Duration out_after(change.head().settings().out_after_ns());
  for (auto& [id, device] : devices) {
    if (device.removed() || change.full()) continue;
    const std::string before = device.SerializeAsString();
    for (v1::ServerRecord& server : *device.mutable_servers()) {
      const ServerHealth::Entry& entry = leader.health().at(ServerId(server.id()));
      if (entry.report && server.failure().empty()) {
        server.set_failure(entry.report->failure.substr(0, kFailureBytesMax));
      }
      if (entry.up && entry.report) {
        server.set_out(false);
        device.set_overwritten(false);
      } else if (!entry.up && !server.out() && !leader.records().InMaintenance(device.host())) {
        const BootTime due = entry.down_since + out_after;
        server.set_out(leader.Now() >= due);
        if (server.out()) Log(LogLevel::kWarning, "server {} is out", server.id());
        next_due_ = std::min(next_due_, due);
      }
    }
    if (device.SerializeAsString() != before) change.Put(device);
  }
}

void Upkeep::PlacePools(const Leader& leader, const Devices& devices, ClusterMap& map) {
  for (Pool& pool : map.pools) {
    if (!pool.external.empty()) continue;
    std::vector<Candidate> candidates =
        CandidatesOf(devices, leader.records().pools.at(pool.id.value));
    const auto last = placed_on_.find(pool.id);
    if (last != placed_on_.end() && last->second == candidates) continue;
    const bool unplaced = std::ranges::all_of(pool.groups, [](const Group& group) {
      return group.target.empty() && group.in_sync.empty();
    });
    if (unplaced && CountDomains(candidates) < pool.replicas) continue;

    while (candidates.size() > pool.replicas &&
           pool.groups.size() * pool.replicas <
               candidates.size() * leader.options().groups_per_server &&
           CountGroups(map) + pool.groups.size() <= kGroupsMax) {
      Split(pool);
      std::erase_if(scrubbed_, [&](const auto& done) { return done.first.pool == pool.id; });
    }
    Place(pool, candidates);
    placed_on_[pool.id] = std::move(candidates);
  }
}

bool Upkeep::NoteScrub(const ClusterState& state, const ServerReport& report) {
  if (std::exchange(scrub_, state.scrub) != state.scrub) scrubbed_.clear();
  const std::size_t before = scrubbed_.size();
  for (const GroupReport& news : report.groups) {
    const Group* group = state.map->FindGroup(news.group);
    if (scrub_ == 0 || news.scrubbed != scrub_ || group == nullptr || group->epoch != news.epoch) {
      continue;
    }
    // A new primary that scrubs the group again finds the mended blocks intact.
    Scrubbed& done = scrubbed_[news.group];
    done = {std::max(done.repaired, news.scrub_repaired_blocks), news.scrub_lost_blocks,
            news.scrub_lost_volumes};
  }
  return scrubbed_.size() > before;
}

void Upkeep::PlanScrub(const Leader& leader, Change& change) {
  v1::ScrubRecord& scrub = *change.head().mutable_scrub();
  const std::int64_t now = leader.WallNs();
  // A server forgets its count when it restarts. Only a scrub may take this back.
  for (const auto& [server, entry] : leader.health().entries()) {
    if (!entry.report || entry.report->lost_blocks <= ExcusedLosses(*entry.report)) continue;
    if (scrub.lost_blocks() == 0) scrub.set_lost_blocks(1);
    for (const auto& [volume, lost_blocks] : entry.report->losses) {
      if (lost_blocks > ExcusedLosses(*entry.report)) NoteLoss(scrub, volume);
    }
  }
  if (scrub.started() == scrub.finished()) {
    const std::int64_t interval = change.head().settings().scrub_interval_ns();
    if (interval != 0 && std::abs(now - scrub.finished_ns()) >= interval) {
      scrub.set_started(scrub.started() + 1);
    }
    return;
  }
  if (std::exchange(scrub_, scrub.started()) != scrub.started()) scrubbed_.clear();
  Scrubbed total;
  for (const Pool& pool : leader.records().map->pools) {
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      if (pool.groups[index].in_sync.empty()) continue;
      const auto done = scrubbed_.find({pool.id, index});
      if (done == scrubbed_.end()) return;
      total.repaired += done->second.repaired;
      total.lost += done->second.lost;
      total.volumes.insert(done->second.volumes.begin(), done->second.volumes.end());
    }
  }
  scrub.set_finished(scrub.started());
  scrub.set_finished_ns(now);
  scrub.set_repaired_blocks(total.repaired);
  scrub.set_lost_blocks(total.lost);
  scrub.clear_lost_volumes();
  for (const VolumeId volume : total.volumes) NoteLoss(scrub, volume);
  excused_losses_.clear();
  for (const auto& [server, entry] : leader.health().entries()) {
    if (entry.report) excused_losses_[{server, entry.incarnation}] = entry.report->lost_blocks;
  }
}

std::uint64_t Upkeep::ExcusedLosses(const ServerReport& report) const {
  const auto found = excused_losses_.find({report.server, report.incarnation});
  return found == excused_losses_.end() ? 0 : found->second;
}

void Upkeep::TidyVolumes(const Leader& leader, Change& change) {
  const Records& records = leader.records();
  HomePlanner homes(leader);
  std::map<std::uint64_t, BootTime> abandoned;
  for (const auto& [name, id] : records.volume_ids) {
    const v1::VolumeRecord& stored = records.volumes.at(id);
    bool expired = false;
    if (!stored.staged_for().empty() && !leader.WriterSeemsAlive(stored)) {
      abandoned[id] = abandoned_since_.emplace(id, leader.Now()).first->second;
      expired = leader.Now() - abandoned[id] > kAbandonedAfter;
    }
    if ((!expired && homes.Settled(stored)) || change.full()) continue;
    v1::VolumeRecord volume = stored;
    if (expired) MarkRemoved(volume, leader.WallNs());
    if (homes.Review(volume) || expired) change.Put(volume);
    // The end of a copy is known from the stores' heartbeats, which ask for no upkeep.
    next_due_ = std::min(next_due_, leader.Now() + kRehomingInterval);
  }
  abandoned_since_ = std::move(abandoned);
}

}  // namespace ark
