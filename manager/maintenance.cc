// The manager's call that takes a host out of service for a while, if the others can do without it.

#include <fmt/format.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "manager/leader.h"

namespace ark {
namespace {

using Request = v1::ChangeMaintenanceRequest;

// What would be left if one host stopped, along with those that are in maintenance already.
class Assessment {
 public:
  Assessment(const Leader& leader, const std::string& host)
      : leader_(leader), records_(leader.records()), host_(host) {}

  Result<v1::Maintenance> Make() {
    Locate();
    if (!known_ && !records_.InMaintenance(host_)) {
      return Error(ErrorCode::kNotFound,
                   fmt::format("node {} does not exist; see `ark node ls`", Quote(host_)));
    }
    result_.set_active(records_.InMaintenance(host_));
    for (const Pool& pool : records_.map->pools) CheckPool(pool);
    CheckVolumes();
    return std::move(result_);
  }

 private:
  bool IsAway(const std::string& host) const {
    return host == host_ || records_.InMaintenance(host);
  }

  void NoteDaemon(const std::string& host, const std::string& address) {
    known_ = known_ || host == host_;
    const std::string ip = address.substr(0, address.rfind(':'));
    if (!IsAway(host) || ip.empty()) return;
    auto& list = host == host_ ? *result_.mutable_addresses() : *result_.mutable_other_addresses();
    if (std::ranges::count(list, ip) == 0) *list.Add() = ip;
  }

  void Locate() {
    for (const auto& [id, device] : records_.devices) {
      if (device.removed()) continue;
      for (const v1::ServerRecord& record : device.servers()) {
        const Server* server = records_.map->FindServer(ServerId(record.id()));
        if (server == nullptr) continue;
        NoteDaemon(device.host(), server->address);
        if (device.host() == host_) own_.insert(server->id);
        // One that has just started may have lost its last write, so it cannot be the last copy.
        const ServerHealth::Entry& entry = leader_.health().at(server->id);
        if (!IsAway(device.host()) && server->up && entry.up && entry.report &&
            entry.report->settled) {
          staying_.insert(server->id);
        }
      }
    }
    for (const auto& [id, store] : records_.stores) {
      if (!store.removed()) NoteDaemon(store.host(), store.rpc_address());
    }
    for (const auto& [name, agent] : leader_.agents()) {
      NoteDaemon(name, agent.heartbeat ? agent.heartbeat->address() : "");
    }
  }

  void CheckPool(const Pool& pool) {
    const auto own = [&](ServerId server) { return own_.contains(server); };
    std::size_t needed = 0;
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      const Group& group = pool.groups[index];
      const bool member =
          std::ranges::any_of(group.in_sync, own) || std::ranges::any_of(group.joining, own);
      if (!member && std::ranges::none_of(group.standby, own) &&
          std::ranges::none_of(group.target, own)) {
        continue;
      }
      const auto left = std::ranges::count_if(
          group.in_sync, [&](ServerId server) { return staying_.contains(server); });
      const GroupReport* report = leader_.health().CurrentReport({pool.id, index}, group);
      if (static_cast<std::size_t>(left) < pool.write_quorum()) {
        ++needed;
      } else if (member) {
        result_.set_groups(result_.groups() + 1);
      } else if (report == nullptr || !report->active) {
        result_.set_groups_settling(result_.groups_settling() + 1);
      }
    }
    const bool used = std::ranges::any_of(records_.volume_ids, [&](const auto& volume) {
      return PoolOf(VolumeId(volume.second)) == pool.id;
    });
    if (needed == 0 || !used) return;
    result_.add_hazards(
        fmt::format("{} of {} groups of pool '{}' would have {}, and their guests would wait",
                    needed, pool.groups.size(), records_.pools.at(pool.id.value).name(),
                    pool.write_quorum() > 1 ? "fewer than 2 current copies" : "no current copy"));
  }

  bool NeedsHost(const v1::LaneHomes& lane) const {
    bool here = false;
    for (const std::uint32_t id : lane.stores()) {
      const auto store = records_.stores.find(id);
      if (store == records_.stores.end() || store->second.removed()) continue;
      if (!IsAway(store->second.host()) && leader_.stores().at(id).up) return false;
      here = here || store->second.host() == host_;
    }
    return here;
  }

  void CheckVolumes() {
    std::vector<std::string> stranded;
    for (const auto& [name, id] : records_.volume_ids) {
      const v1::VolumeRecord& volume = records_.volumes.at(id);
      if (volume.holder().agent() == host_ && leader_.WriterSeemsAlive(volume)) {
        result_.add_writers(name);
      }
      const bool filling = volume.has_parent() && !volume.parent().filled();
      const auto parent = records_.volumes.find(volume.parent().volume());
      const auto needs_host = [this](const v1::LaneHomes& lane) { return NeedsHost(lane); };
      if ((volume.protect() && std::ranges::any_of(volume.lanes(), needs_host)) ||
          (filling && parent != records_.volumes.end() &&
           std::ranges::any_of(parent->second.lanes(), needs_host))) {
        stranded.push_back(name);
      }
    }
    if (stranded.empty()) return;
    result_.add_hazards(fmt::format(
        "no working store would have the history of volume '{}'{}", stranded.front(),
        stranded.size() > 1 ? fmt::format(" and {} more", stranded.size() - 1) : std::string()));
  }

  const Leader& leader_;
  const Records& records_;
  const std::string& host_;
  bool known_ = false;
  std::set<ServerId> own_;
  std::set<ServerId> staying_;
  v1::Maintenance result_;
};

// Judged in the same step as the change, so two hosts that each rely on the other cannot both go.
Result<v1::Maintenance> AlterMaintenance(const Request& request, const Leader& leader,
                                         Change& change) {
  if (!Request::Action_IsValid(request.action())) {
    return Error(ErrorCode::kUnsupported, "this manager does not know that action");
  }
  ARK_ASSIGN(v1::Maintenance result, Assessment(leader, request.host()).Make());
  if (request.action() == Request::CHECK) return result;
  if (request.action() == Request::BEGIN && !result.hazards().empty()) {
    return Error(ErrorCode::kBusy, fmt::format("node {} cannot stop now: {}", Quote(request.host()),
                                               fmt::join(result.hazards(), "; ")));
  }
  result.set_active(request.action() != Request::END);
  change.SetMaintenance(request.host(), result.active());
  return result;
}

}  // namespace

Task<Result<v1::Maintenance>> Manager::ChangeMaintenance(v1::ChangeMaintenanceRequest request) {
  return Mutate(AsLeader(), std::move(request), AlterMaintenance);
}

}  // namespace ark
