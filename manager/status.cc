// The manager's account of the cluster's health.

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "manager/device_facts.h"
#include "manager/external_pools.h"
#include "manager/leader.h"
#include "manager/stores.h"
#include "proto/control/transport_report.h"

namespace ark {
namespace {

// A group takes moments to settle after a change. One that takes this long is stuck.
constexpr Duration kSettleLimit = 5s;
constexpr Duration kEtcdPatience = 1s;

std::string Count(std::uint64_t count, std::string_view thing) {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

class Diagnosis {
 public:
  explicit Diagnosis(const Leader& leader) : leader_(leader), records_(leader.records()) {}

  v1::ClusterStatus Make(const Status& etcd) {
    status_.set_cluster(records_.head.cluster());
    status_.set_revision(records_.head.revision());
    status_.set_leader(leader_.options().name);
    status_.set_volumes(records_.volume_ids.size() - records_.staged_volumes.size());
    if (!etcd) {
      Add(v1::HEALTH_DEGRADED, "etcd",
          fmt::format("{}; guests run, but nothing can be opened or fail over",
                      etcd.error().message()),
          "start a majority of etcd's members");
    }
    for (const auto& [id, facts] : SurveyDevices(leader_))
      CheckDevice(records_.devices.at(id), facts);
    for (const Pool& pool : records_.map->pools) CheckPool(pool);
    for (const auto& [name, agent] : leader_.agents()) CheckAgent(name, agent);
    for (const auto& [id, store] : leader_.stores()) CheckStore(records_.stores.at(id), store);
    CheckCluster();
    for (const auto& [severity, problem] : problems_) *status_.add_problems() = problem;
    if (!problems_.empty()) status_.set_health(problems_.begin()->first);
    return std::move(status_);
  }

 private:
  void Add(v1::ClusterHealth severity, const char* kind, const std::string& summary,
           const std::string& advice) {
    v1::ClusterProblem& problem = problems_.emplace(severity, v1::ClusterProblem())->second;
    problem.set_severity(severity);
    problem.set_kind(kind);
    problem.set_summary(summary);
    problem.set_advice(advice);
  }

  v1::MemberStatus& AddMember(const char* role, const std::string& name, const std::string& host,
                              const std::string& state) {
    v1::MemberStatus& member = *status_.add_members();
    member.set_role(role);
    member.set_name(name);
    member.set_host(host);
    member.set_state(state);
    return member;
  }

  void AddTransports(const v1::DeviceRecord& device, v1::MemberStatus& member) const {
    std::vector<TransportUse> uses;
    for (const v1::ServerRecord& server : device.servers()) {
      const auto& report = leader_.health().at(ServerId(server.id())).report;
      if (!report) continue;
      for (const TransportUse& use : report->transports) AddTransportUse(uses, use);
    }
    for (const TransportUse& use : uses) *member.add_transports() = ToMessage(use);
  }

  void CheckDevice(const v1::DeviceRecord& device, const DeviceFacts& facts) {
    const std::string label = DeviceLabel(device);
    const std::string who =
        fmt::format("device '{}' ({} on {})", label, device.path(), device.host());
    if (!device.overwritten()) {
      v1::MemberStatus& member = AddMember("chunk", label, device.host(), StateOf(device, facts));
      member.set_id(device.id());
      member.set_path(device.path());
      member.set_capacity_bytes(facts.capacity);
      member.set_used_bytes(facts.used);
      if (!facts.down) AddTransports(device, member);
    }
    if (facts.down || !facts.failure.empty()) return CheckDownDevice(device, facts, who);
    status_.set_capacity_bytes(status_.capacity_bytes() + facts.capacity);
    status_.set_used_bytes(status_.used_bytes() + facts.used);
    if (facts.unheard) {
      Add(v1::HEALTH_DEGRADED, "device-unheard", who + " has not reported yet", "wait a moment");
    }
    if (facts.full) {
      Add(v1::HEALTH_DEGRADED, "full",
          who + " is full; writes that need space on it fail, and QEMU pauses their guests",
          "remove or trim volumes, add a device with `ark device add`, or raise its server's "
          "memory limit if it has one");
    } else if (facts.nearly_full) {
      Add(v1::HEALTH_OK, "nearly-full",
          fmt::format("{} is nearly full: {} of {}", who, FormatSize(facts.used),
                      FormatSize(facts.capacity)),
          "add a device with `ark device add`, remove volumes, or raise its server's memory limit "
          "if it has one");
    }
    if (facts.mended > 0) {
      Add(v1::HEALTH_OK, "rot-mended",
          fmt::format("{} had {}, mended from other replicas", who,
                      Count(facts.mended, "rotten block")),
          "replace the device if the count keeps growing");
    }
    if (facts.lost > 0) {
      Add(v1::HEALTH_DEGRADED, "blocks-lost",
          fmt::format("{} found no intact copy on {}", who, Count(facts.lost, "block read")),
          "restore the affected volumes, then run `ark scrub --wait`");
    }
    if (facts.behind) status_.add_work(fmt::format("'{}' has yet to see the last change", label));
    if (facts.freeing) status_.add_work(fmt::format("'{}' is freeing space", label));
  }

  void CheckDownDevice(const v1::DeviceRecord& device, const DeviceFacts& facts,
                       const std::string& who) {
    // Once the cluster has given up on it, what is at risk shows in the groups.
    const bool given_up =
        facts.groups == 0 && (facts.out || device.draining() || !facts.failure.empty());
    const v1::ClusterHealth severity = given_up ? v1::HEALTH_OK : v1::HEALTH_DEGRADED;
    const std::string replace =
        fmt::format("replace it with `ark device replace {} PATH`", device.id());
    if (!facts.failure.empty()) {
      Add(severity, "device-failed", fmt::format("{} failed: {}", who, Quote(facts.failure)),
          replace);
    } else if (facts.stalled) {
      Add(severity, "device-hung", who + " has stopped finishing requests",
          "check its host's kernel log; if it does not recover, " + replace);
    } else if (facts.held) {
      Add(severity, "device-cut-off", who + " is kept out: it hung, or other servers lost touch",
          "check the network between the hosts; it is tried again by itself");
    } else {
      Add(severity, "device-down", who + " is down",
          "start its ark-chunk (`ark up` on its host), or " + replace);
    }
  }

  void CheckExternal(const std::string& name, const ExternalFacts& facts) {
    if (!facts.cut_off.empty()) {
      const std::size_t others = facts.cut_off.size() - 1;
      Add(facts.reaching == 0 ? v1::HEALTH_UNAVAILABLE : v1::HEALTH_DEGRADED, "ceph-unreachable",
          fmt::format("agent '{}'{} cannot use pool '{}': {}", facts.cut_off.back(),
                      others == 0 ? "" : " and " + Count(others, "other"), name, facts.failure),
          "check `ceph status`, and that host's ceph.conf and keyring");
    } else if (facts.reaching == 0) {
      status_.add_work(fmt::format("no agent has looked at pool '{}' yet", name));
    }
    if (!facts.report.trouble().empty()) {
      Add(facts.report.degraded() ? v1::HEALTH_DEGRADED : v1::HEALTH_OK, "ceph",
          fmt::format("pool '{}': {}", name, facts.report.trouble()), "see `ceph health detail`");
    }
    if (facts.unfreed > 0) {
      status_.add_work(
          fmt::format("pool '{}' is freeing {}", name, Count(facts.unfreed, "removed volume")));
    }
  }

  void CheckPool(const Pool& pool) {
    const v1::PoolRecord& record = records_.pools.at(pool.id.value);
    if (!pool.external.empty())
      return CheckExternal(record.name(), SurveyExternal(leader_, pool.id));
    std::set<ServerId> gone = records_.removed_servers;
    for (const auto& [id, device] : records_.devices) {
      for (const v1::ServerRecord& server : device.servers()) {
        if (device.overwritten()) gone.emplace(server.id());
      }
    }
    std::size_t unplaced = 0, blocked = 0, inactive = 0, degraded = 0, moving = 0, lost = 0;
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      const Group& group = pool.groups[index];
      const auto up = static_cast<std::size_t>(std::ranges::count_if(
          group.in_sync, [&](ServerId server) { return leader_.health().at(server).up; }));
      const GroupReport* report = leader_.health().CurrentReport({pool.id, index}, group);
      unplaced += group.in_sync.empty();
      lost += !group.in_sync.empty() && group.standby.empty() &&
              std::ranges::all_of(group.in_sync, [&](ServerId id) { return gone.contains(id); });
      blocked += up < pool.write_quorum();
      degraded += up < pool.replicas;
      inactive += report == nullptr || !report->active;
      moving += !std::ranges::is_permutation(group.in_sync, group.target) ||
                (!group.target.empty() && group.in_sync[0] != group.target[0]);
    }
    const auto share = [&](std::size_t count) {
      return fmt::format("{} of {} groups of pool '{}'", count, pool.groups.size(), record.name());
    };
    const bool short_of_domains =
        CountDomains(CandidatesOf(records_.devices, record)) < pool.replicas;
    if (unplaced > 0) {
      Add(v1::HEALTH_UNAVAILABLE, "pool-unplaced", share(unplaced) + " have no devices yet",
          fmt::format("it needs working devices in {}; see `ark device ls`",
                      Count(pool.replicas, "failure domain")));
    } else if (lost > 0) {
      Add(v1::HEALTH_UNAVAILABLE, "data-lost", share(lost) + " have lost every current copy",
          "put the old devices back; or `ark rm` the pool's volumes, run `ark pool rm` and `ark "
          "pool create`, and `ark restore` them from their history");
    } else if (blocked > 0) {
      Add(v1::HEALTH_UNAVAILABLE, "groups-unavailable",
          share(blocked) + " have too few working copies; guests that need them are waiting",
          "start the devices that are down");
    } else if (inactive > 0) {
      const bool stuck = leader_.Now() - leader_.map_changed() > kSettleLimit;
      Add(stuck ? v1::HEALTH_UNAVAILABLE : v1::HEALTH_DEGRADED, "groups-inactive",
          share(inactive) + " are comparing their copies; guests that need them are waiting",
          "if this lasts, check the network between the hosts");
    }
    if (unplaced == 0 && degraded > 0) {
      Add(v1::HEALTH_DEGRADED, "groups-degraded",
          fmt::format("{} have fewer than {} working; another failure may stop guests",
                      share(degraded), Count(pool.replicas, "replica")),
          short_of_domains
              ? "there is nowhere to rebuild them: bring devices back or add some"
              : "start the devices that are down; `ark rebalance status` shows repair");
    }
    if (moving > 0) status_.add_work(share(moving) + " are not yet where they belong");
  }

  void CheckAgent(const std::string& name, const Presence<v1::AgentHeartbeat>& agent) {
    if (!agent.up && !records_.agents.contains(name)) return;
    AddMember("agent", name, name, agent.up ? "up" : "down")
        .set_pid(agent.up ? agent.heartbeat->pid() : 0);
    if (!agent.up) {
      return Add(v1::HEALTH_DEGRADED, "agent-down",
                 fmt::format("agent '{}' is down; its guests run, but gain no history, and none "
                             "can start on its host",
                             name),
                 fmt::format("start it (`ark up` on its host), or run `ark node rm {}`", name));
    }
    for (const v1::VolumeProtection& reported : agent.heartbeat->volumes()) {
      const auto volume = records_.volumes.find(reported.volume());
      if (volume == records_.volumes.end() || volume->second.removed_ns() != 0) continue;
      (*status_.add_protection() = reported).set_agent(name);
      const std::string& volume_name = volume->second.name();
      if (reported.state() == v1::PROTECTION_STALLED) {
        // A cluster that never had a store keeps no history by choice.
        Add(records_.stores.empty() ? v1::HEALTH_OK : v1::HEALTH_DEGRADED, "protection-stalled",
            fmt::format("volume '{}' is gaining no history: {}", volume_name, reported.reason()),
            "check that the stores run and have space; protection then resumes by itself");
      } else if (reported.state() == v1::PROTECTION_CATCHING_UP) {
        status_.add_work(fmt::format("the history of volume '{}' is catching up", volume_name));
      }
    }
    for (const v1::RestoreReport& report : agent.heartbeat->restores()) CheckRestore(report);
    AddWorkOf("agent", name, *agent.heartbeat);
  }

  void CheckRestore(const v1::RestoreReport& report) {
    const auto volume = records_.FindVolume(report.volume(), "");
    if (!volume || volume->parent().filled()) return;
    *status_.add_restores() = report;
    if (report.failure().empty()) return;
    Add(v1::HEALTH_DEGRADED, "restore-stalled",
        fmt::format("volume '{}' is not being filled: {}", volume->name(), report.failure()),
        "it needs a store that holds its point, and free space; the fill then resumes by itself");
  }

  void CheckStore(const v1::StoreRecord& record, const Presence<v1::StoreHeartbeat>& store) {
    if (record.removed()) return;
    std::string state = store.up ? "up" : "down";
    if (store.up && record.draining())
      state = IsHome(records_, record.id()) ? "draining" : "drained";
    v1::MemberStatus& member = AddMember("store", record.name(), record.host(), state);
    if (state == "draining") status_.add_work(fmt::format("store '{}' is draining", record.name()));
    member.set_id(record.id());
    member.set_path(record.path());
    if (!store.up) {
      return Add(
          v1::HEALTH_DEGRADED, "store-down",
          fmt::format("store '{}' is down; history has one copy fewer", record.name()),
          fmt::format("start it (`ark up` on its host), or if it is lost run `ark store rm {}`",
                      record.name()));
    }
    member.set_capacity_bytes(store.heartbeat->capacity_bytes());
    member.set_used_bytes(store.heartbeat->used_bytes());
    for (const std::string& problem : store.heartbeat->problems()) {
      Add(v1::HEALTH_DEGRADED, "store", fmt::format("store '{}': {}", record.name(), problem),
          "see the store's log");
    }
    AddWorkOf("store", record.name(), *store.heartbeat);
  }

  template <typename Heartbeat>
  void AddWorkOf(const char* role, const std::string& name, const Heartbeat& heartbeat) {
    if (heartbeat.revision() < leader_.work_revision()) {
      status_.add_work(fmt::format("{} '{}' has yet to see the last change", role, name));
    }
    for (const std::string& work : heartbeat.work()) {
      status_.add_work(fmt::format("{} '{}': {}", role, name, work));
    }
  }

  std::string OwnersOfLosses(const v1::ScrubRecord& scrub) const {
    std::string names;
    for (const std::uint64_t id : scrub.lost_volumes()) {
      const auto volume = records_.volumes.find(id);
      if (volume == records_.volumes.end()) continue;
      names += fmt::format("{}'{}'{}", names.empty() ? "" : ", ", volume->second.name(),
                           volume->second.removed_ns() != 0 ? " (since removed or reverted)" : "");
    }
    if (names.empty()) return names;
    return fmt::format(" of volume{} {}", scrub.lost_volumes_size() == 1 ? "" : "s", names);
  }

  void CheckCluster() {
    const ManagerOptions& options = leader_.options();
    if (records_.pools.empty()) {
      const bool coming = options.default_pool_devices != 0 && records_.head.last_pool() == 0;
      Add(v1::HEALTH_UNAVAILABLE, "no-pool", "the cluster has no pool, so it can hold no volume",
          coming ? fmt::format("one is made once {} have started",
                               Count(options.default_pool_devices, "chunk server"))
                 : "add devices with `ark device add`, then run `ark pool create`; or give that "
                   "`--ceph`");
    }
    if (records_.stores.size() < options.expected_stores) {
      Add(v1::HEALTH_DEGRADED, "stores-missing",
          fmt::format("only {} of {} have ever started", records_.stores.size(),
                      Count(options.expected_stores, "store")),
          "start the others");
    }
    const v1::ScrubRecord& scrub = records_.head.scrub();
    if (scrub.lost_blocks() > 0) {
      Add(v1::HEALTH_DEGRADED, "blocks-lost",
          fmt::format("there is no intact copy of at least {}{}",
                      Count(scrub.lost_blocks(), "block"), OwnersOfLosses(scrub)),
          "restore the affected volumes, then run `ark scrub --wait`");
    }
    for (const std::string& host : records_.head.maintenance()) {
      Add(v1::HEALTH_DEGRADED, "maintenance",
          fmt::format("node '{}' is in maintenance; its copies are neither kept current nor "
                      "rebuilt elsewhere",
                      host),
          fmt::format("when it is ready, run `ark node maintenance {} --end`", host));
    }
    if (records_.head.settings().repair_paused()) {
      Add(v1::HEALTH_OK, "repair-paused", "rebalancing, scrubbing and most repair are paused",
          "run `ark rebalance resume`");
    }
    for (const auto& [id, volume] : records_.volumes) {
      if (volume.parent().fill() && !volume.parent().filled() && !volume.parent().paused() &&
          volume.removed_ns() == 0) {
        status_.add_work(fmt::format("volume '{}' is being filled", volume.name()));
      }
    }
    if (scrub.started() > scrub.finished()) status_.add_work("a scrub is running");
    if (leader_.upkeep_pending()) status_.add_work("the manager is acting on the last change");
  }

  const Leader& leader_;
  const Records& records_;
  v1::ClusterStatus status_;
  std::multimap<v1::ClusterHealth, v1::ClusterProblem, std::greater<>> problems_;
};

Task<> Settle(Task<Status> check, std::optional<Status>& outcome, WaitQueue& done) {
  outcome = co_await check;
  done.WakeAll();
}

}  // namespace

Task<Result<v1::ClusterStatus>> Manager::GetStatus(v1::Nothing /*request*/) {
  ARK_CO_ASSIGN(const auto leader, AsLeader());
  // Asks etcd afresh, or the status would stay green for seconds after its death.
  std::optional<Status> etcd;
  WaitQueue answered(loop_);
  const Task<> asking = Settle(CheckStillElected(), etcd, answered);
  if (!etcd) co_await answered.WaitFor(kEtcdPatience);
  if (!etcd) etcd = Error(ErrorCode::kTimedOut, "etcd is not answering");
  if (etcd->Is(ErrorCode::kStale)) leader->Resign(etcd->error());
  if (!leader->standing())
    co_return Error(ErrorCode::kBehind, leader->standing().error().message());
  co_return Diagnosis(*leader).Make(*etcd);
}

}  // namespace ark
