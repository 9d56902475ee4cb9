// The manager's calls that list devices and pools, and what is still to move between devices.

#include <algorithm>

#include "manager/device_facts.h"
#include "manager/external_pools.h"
#include "manager/leader.h"

namespace ark {
namespace {

bool Has(const std::vector<ServerId>& servers, ServerId server) {
  return std::ranges::find(servers, server) != servers.end();
}

// What a member last said that the group holds, whatever its epoch was then.
std::uint64_t StoredBytes(const Leader& leader, GroupKey key, const Group& group) {
  for (const ServerId server : group.in_sync) {
    const auto& report = leader.health().at(server).report;
    if (!report) continue;
    const auto found = std::ranges::lower_bound(report->groups, key, {}, &GroupReport::group);
    if (found != report->groups.end() && found->group == key) return found->stored_bytes;
  }
  return 0;
}

v1::PoolInfo Describe(const Leader& leader, const Pool& pool) {
  v1::PoolInfo info;
  *info.mutable_record() = leader.records().pools.at(pool.id.value);
  info.set_groups(static_cast<std::uint32_t>(pool.groups.size()));
  for (const auto& [name, id] : leader.records().volume_ids) {
    if (PoolOf(VolumeId(id)) == pool.id) info.set_volumes(info.volumes() + 1);
  }
  if (!pool.external.empty()) {
    const v1::ExternalPoolReport report = SurveyExternal(leader, pool.id).report;
    info.set_stored_bytes(report.stored_bytes());
    info.set_available_bytes(report.available_bytes());
    return info;
  }
  std::map<ServerId, std::uint64_t> groups;
  for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
    const Group& group = pool.groups[index];
    info.set_stored_bytes(info.stored_bytes() + StoredBytes(leader, {pool.id, index}, group));
    for (const ServerId server : group.target) ++groups[server];
  }
  std::optional<std::uint64_t> per_group;
  for (const auto& [server, count] : groups) {
    const auto& report = leader.health().at(server).report;
    if (!report) continue;
    const std::uint64_t free =
        report->capacity_bytes - std::min(report->capacity_bytes, report->used_bytes);
    per_group = std::min(per_group.value_or(UINT64_MAX), free / count);
  }
  info.set_available_bytes(per_group.value_or(0) * pool.groups.size());
  return info;
}

struct Traffic {
  std::uint64_t in = 0;
  std::uint64_t out = 0;
};

void AddMoves(const Leader& leader, const Pool& pool, v1::Rebalance& plan,
              std::map<ServerId, Traffic>& traffic) {
  for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
    const Group& group = pool.groups[index];
    if (group.in_sync.size() < pool.replicas) plan.set_groups_degraded(plan.groups_degraded() + 1);
    if (std::ranges::is_permutation(group.in_sync, group.target)) continue;
    plan.set_groups_left(plan.groups_left() + 1);
    const std::uint64_t stored = StoredBytes(leader, {pool.id, index}, group);
    const GroupReport* report = leader.health().CurrentReport({pool.id, index}, group);
    for (const ServerId server : group.target) {
      if (Has(group.in_sync, server)) continue;
      const bool measured = report != nullptr && report->active && Has(group.joining, server);
      const std::uint64_t bytes = measured ? report->missing_bytes / group.joining.size() : stored;
      traffic[server].in += bytes;
      plan.set_bytes_left(plan.bytes_left() + bytes);
    }
    for (const ServerId server : group.in_sync) {
      if (!Has(group.target, server)) traffic[server].out += stored;
    }
  }
}

}  // namespace

Result<v1::Topology> Manager::GetTopology(const v1::GetTopologyRequest& /*request*/) const {
  ARK_ASSIGN(const auto leader, AsLeader());
  const Records& records = leader->records();
  v1::Topology topology;
  for (const auto& [id, facts] : SurveyDevices(*leader)) {
    v1::DeviceInfo& info = *topology.add_devices();
    *info.mutable_record() = records.devices.at(id);
    info.set_state(StateOf(info.record(), facts));
    info.set_capacity_bytes(facts.capacity);
    info.set_used_bytes(facts.used);
    info.set_groups(facts.groups);
  }
  for (const Pool& pool : records.map->pools) {
    *topology.add_pools() = Describe(*leader, pool);
    topology.set_groups(topology.groups() + static_cast<std::uint32_t>(pool.groups.size()));
  }
  *topology.mutable_maintenance() = records.head.maintenance();
  *topology.mutable_scrub() = records.head.scrub();
  topology.set_scrubbed_groups(static_cast<std::uint32_t>(leader->upkeep().scrubbed_groups()));
  return topology;
}

Result<v1::Rebalance> Manager::GetRebalance(const v1::GetRebalanceRequest& request) const {
  ARK_ASSIGN(const auto leader, AsLeader());
  const Records& records = leader->records();
  auto devices = records.devices;
  for (const std::string& text : request.drain()) {
    ARK_ASSIGN(const v1::DeviceRecord device, records.FindDevice(text));
    devices[device.id()].set_draining(true);
  }
  v1::Rebalance plan;
  *plan.mutable_settings() = records.head.settings();
  std::map<ServerId, Traffic> traffic;
  for (Pool pool : records.map->pools) {
    if (!pool.external.empty()) continue;
    if (!request.drain().empty() || leader->upkeep_pending()) {
      Place(pool, CandidatesOf(devices, records.pools.at(pool.id.value)));
    }
    AddMoves(*leader, pool, plan, traffic);
  }
  for (const auto& [id, device] : devices) {
    v1::DeviceTraffic sum;
    sum.set_device(id);
    sum.set_name(DeviceLabel(device));
    for (const v1::ServerRecord& server : device.servers()) {
      sum.set_bytes_in(sum.bytes_in() + traffic[ServerId(server.id())].in);
      sum.set_bytes_out(sum.bytes_out() + traffic[ServerId(server.id())].out);
    }
    if (sum.bytes_in() + sum.bytes_out() > 0) *plan.add_devices() = sum;
  }
  double rate = 0;
  for (const auto& [server, entry] : leader->health().entries()) {
    if (entry.up) rate += entry.repair_rate;
  }
  plan.set_bytes_per_second(static_cast<std::uint64_t>(rate));
  return plan;
}

}  // namespace ark
