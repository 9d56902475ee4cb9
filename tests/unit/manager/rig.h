#pragma once

#include <algorithm>
#include <map>
#include <memory>

#include "manager/manager.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/fake_etcd.h"
#include "tests/support/results.h"

namespace ark {

// Real managers on a fake etcd, with stand-ins for chunk servers and an agent.
class ManagerRig : public testing::Test {
 protected:
  struct Process {
    std::unique_ptr<FakeEtcdClient> etcd;
    std::unique_ptr<Manager> manager;
  };
  // Says what a real one would if copying took one heartbeat.
  struct StandIn {
    ServerReport report{.capacity_bytes = 1 << 30, .settled = true};
    bool silent = false;
    bool sees_state = true;
    std::uint64_t scrub_repaired = 0;
    std::uint64_t scrub_lost = 0;
  };

  ManagerRig() {
    agent_.set_agent("host");
    heartbeats_ = Beat();
  }

  Process& Start(const std::string& name) {
    Process& process = processes_[name];
    process.manager.reset();
    process.etcd = std::make_unique<FakeEtcdClient>(loop_, etcd_);
    const ManagerOptions options{.name = name, .instance = ++last_id_, .default_pool_devices = 3};
    process.manager = std::make_unique<Manager>(loop_, *process.etcd, options, [] {});
    return process;
  }

  void StartCluster(std::uint32_t devices = 3) {
    Start("a");
    for (std::uint32_t device = 1; device <= devices; ++device) ASSERT_OK(Register(device));
    AwaitQuiet();
  }

  Manager* FindLeader() {
    for (auto& [name, process] : processes_) {
      if (process.manager && process.manager->Leading()) return process.manager.get();
    }
    return nullptr;
  }
  Manager& leader() {
    ARK_CHECK(Await([this] { return FindLeader() != nullptr; }, 600s));
    return *FindLeader();
  }
  ClusterMap map() { return *leader().state()->map; }

  void Run(Duration time) { clock_.BlockOn(loop_, loop_.Sleep(time)); }
  bool Await(const std::function<bool()>& condition, Duration limit = 60s) {
    for (const BootTime end = loop_.Now() + limit; !condition(); Run(10ms)) {
      if (loop_.Now() >= end) return false;
    }
    return true;
  }
  void AwaitQuiet() {
    ASSERT_TRUE(Await([this] {
      const v1::ClusterStatus now = status();
      return now.health() == v1::HEALTH_OK && now.work().empty();
    })) << Problems();
  }

  // As ManagerClient does.
  template <typename Request, typename Response>
  Result<Response> Call(Task<Result<Response>> (Manager::*method)(Request), Request request) {
    if constexpr (requires { request.request_id(); }) {
      if (request.request_id() == 0) request.set_request_id(++last_id_);
    }
    for (;; Run(50ms)) {
      Result<Response> outcome = clock_.BlockOn(loop_, (leader().*method)(request));
      if (!outcome.Is(ErrorCode::kBehind)) return outcome;
    }
  }

  v1::ClusterStatus status() { return *Call(&Manager::GetStatus, v1::Nothing()); }
  std::string Problems() {
    std::string kinds;
    const v1::ClusterStatus now = status();
    for (const auto& problem : now.problems()) kinds += (kinds.empty() ? "" : " ") + problem.kind();
    return kinds;
  }

  static v1::RegisterDeviceRequest Offer(std::uint32_t device) {
    v1::RegisterDeviceRequest request;
    request.set_uuid("uuid" + std::to_string(device));
    request.set_name("d" + std::to_string(device));
    request.set_host("host" + std::to_string(device));
    request.set_path("/dev/nvme0n1");
    request.add_servers()->set_address("127.0.0.1:1");
    request.mutable_servers(0)->set_capacity_bytes(1 << 30);
    return request;
  }
  Status Register(std::uint32_t device) { return Register(Offer(device)); }
  Status Register(const v1::RegisterDeviceRequest& request) {
    ARK_ASSIGN(const auto response, Call(&Manager::RegisterDevice, request));
    StandIn& server = servers_[response.servers(0).server()] = {};
    server.report.server = ServerId(response.servers(0).server());
    server.report.incarnation = response.servers(0).incarnation();
    return {};
  }
  void Kill(std::uint32_t server) {
    servers_[server].silent = true;
    leader().ConnectionLost(ServerId(server), servers_[server].report.incarnation);
  }
  std::ptrdiff_t GroupsOn(std::uint32_t server) {
    return std::ranges::count_if(map().pools.at(0).groups, [server](const Group& group) {
      return std::ranges::count(group.in_sync, ServerId(server)) > 0;
    });
  }

  Result<v1::VolumeRecord> Create(const std::string& name, bool staged = false) {
    v1::CreateVolumeRequest request;
    request.set_name(name);
    request.set_size(1 << 20);
    request.set_staged(staged);
    return Call(&Manager::CreateVolume, request);
  }
  Result<v1::VolumeRecord> Remove(const std::string& name) {
    v1::RemoveVolumeRequest request;
    request.set_name(name);
    return Call(&Manager::RemoveVolume, request);
  }

  FakeClock clock_;
  Loop loop_{clock_};
  FakeEtcd etcd_{clock_, 1};
  std::map<std::string, Process> processes_;
  std::map<std::uint32_t, StandIn> servers_;
  v1::AgentHeartbeat agent_;
  bool agent_silent_ = false;
  std::uint64_t last_id_ = 100;

 private:
  static void Observe(StandIn& server, const ClusterState& state) {
    server.report.revision = state.revision;
    server.report.groups.clear();
    for (const Pool& pool : state.map->pools) {
      for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
        const Group& group = pool.groups[index];
        if (group.in_sync.empty() || group.in_sync[0] != server.report.server) continue;
        server.report.groups.push_back({{pool.id, index},
                                        group.epoch,
                                        true,
                                        group.joining,
                                        1000,
                                        1000 * group.joining.size(),
                                        state.scrub,
                                        server.scrub_repaired,
                                        server.scrub_lost});
      }
    }
  }

  Task<> Beat() {
    for (;;) {
      co_await loop_.Sleep(500ms);
      Manager* manager = FindLeader();
      if (manager == nullptr) continue;
      for (auto& [id, server] : servers_) {
        if (server.silent) continue;
        if (server.sees_state) Observe(server, *manager->state());
        (void)manager->Report(server.report);
      }
      agent_.set_revision(manager->state()->revision);
      agent_.set_probe(manager->ProbeOf(agent_.agent()));
      if (!agent_silent_) (void)manager->Report(agent_);
    }
  }

  Task<> heartbeats_;
};

}  // namespace ark
