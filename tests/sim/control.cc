#include "tests/sim/control.h"

#include <array>
#include <deque>

#include "manager/manager.h"
#include "tests/sim/fake_etcd.h"

namespace ark {
namespace {
constexpr Duration kRetryPause = 100ms;
constexpr Duration kCallLimit = 5s;
}  // namespace

struct Control::Parts {
  struct Daemon {
    Daemon(Parts& parts, ManagerOptions options)
        : process(parts.world, kHost),
          etcd(process, parts.etcd),
          manager(process, etcd, std::move(options), [&parts] { parts.publish.Schedule(); }) {}

    World::Process process;
    FakeEtcdClient etcd;
    Manager manager;
    TaskScope calls;
  };

  Parts(World& its_world, std::function<void()> on_state)
      : world(its_world),
        etcd(world.clock, world.Below(~std::uint64_t{0})),
        publish(world.loop,
                [this, on_state = std::move(on_state)] {
                  const Daemon* leader = Leader();
                  if (leader == nullptr || leader->manager.state() == published) return;
                  published = leader->manager.state();
                  on_state();
                }),
        deliver(world.loop, [this] { DeliverReports(); }) {}

  Daemon* Leader() const {
    for (const auto& daemon : daemons) {
      if (daemon != nullptr && !daemon->process.frozen && daemon->manager.Leading()) {
        return daemon.get();
      }
    }
    return nullptr;
  }

  void DeliverReports() {
    Daemon* leader = Leader();
    for (const ServerReport& report : std::exchange(reports, {})) {
      if (leader != nullptr) (void)leader->manager.Report(report);
    }
  }

  template <typename Response>
  static Task<> Serve(Task<Result<Response>> call,
                      std::shared_ptr<std::optional<Result<Response>>> answer) {
    answer->emplace(co_await call);
  }

  // The caller polls, so that either side may die at any moment.
  template <typename Request, typename Response>
  Task<Result<Response>> Call(World::Process& from, Request request,
                              Task<Result<Response>> (Manager::*method)(Request)) {
    request.set_request_id(++last_number);
    for (Duration pause{};; pause = kRetryPause) {
      co_await from.Sleep(pause);
      Daemon* leader = Leader();
      if (leader == nullptr || !world.Hears(from.host, kHost) || !world.Hears(kHost, from.host)) {
        continue;
      }
      const auto answer = std::make_shared<std::optional<Result<Response>>>();
      leader->calls.Spawn(Serve((leader->manager.*method)(request), answer));
      for (Duration waited = 1ms; !*answer && waited < kCallLimit; waited *= 2) {
        co_await from.Sleep(waited);
      }
      if (*answer && !(*answer)->Is(ErrorCode::kBehind) &&
          !(*answer)->Is(ErrorCode::kUnavailable) && !(*answer)->Is(ErrorCode::kTimedOut)) {
        co_return **answer;
      }
    }
  }

  Task<Status> ChangeDevice(DeviceId device, v1::ChangeDeviceRequest::Action action) {
    v1::ChangeDeviceRequest request;
    request.set_device(std::to_string(device.value));
    request.set_action(action);
    ARK_CO_TRY(co_await Call(world.loop, request, &Manager::ChangeDevice));
    co_return {};
  }

  World& world;
  FakeEtcd etcd;
  std::uint64_t last_number = 0;
  std::shared_ptr<const ClusterState> published;
  std::deque<ServerReport> reports;
  Deferred publish;
  Timer deliver;
  std::array<std::unique_ptr<Daemon>, 2> daemons;
};

Control::Control(World& world, std::function<void()> on_state)
    : parts_(std::make_unique<Parts>(world, std::move(on_state))) {
  StartManagers();
}

Control::~Control() = default;

void Control::KillManager() {
  const Parts::Daemon* leader = parts_->Leader();
  for (auto& daemon : parts_->daemons) {
    if (leader == nullptr || daemon.get() == leader) daemon.reset();
  }
}

void Control::StartManagers() {
  for (std::size_t i = 0; i < parts_->daemons.size(); ++i) {
    if (parts_->daemons[i] != nullptr) continue;
    // Few groups, so that each sees enough of the IO.
    const ManagerOptions options{.name = "manager-" + std::to_string(i),
                                 .instance = ++parts_->last_number,
                                 .groups_per_server = 4};
    parts_->daemons[i] = std::make_unique<Parts::Daemon>(*parts_, options);
  }
}

void Control::FreezeManager(bool frozen) {
  const Parts::Daemon* leader = parts_->Leader();
  for (const auto& daemon : parts_->daemons) {
    if (daemon != nullptr && (!frozen || daemon.get() == leader)) daemon->process.frozen = frozen;
  }
  parts_->publish.Schedule();
}

void Control::SetEtcdDown(bool down) { parts_->etcd.SetAvailable(!down); }

void Control::SetEtcdFlaky(bool flaky) {
  FakeEtcd::Behaviour& behaviour = parts_->etcd.behaviour();
  behaviour.lose_request = behaviour.lose_reply = behaviour.delay_commit = flaky ? 0.1 : 0;
}

void Control::Tally() {
  const FakeEtcd::Counts& counts = parts_->etcd.counts();
  parts_->world.Reached("etcd: reply lost", counts.lost_replies);
  parts_->world.Reached("etcd: transaction late", counts.late_commits);
  parts_->world.Reached("etcd: transaction refused", counts.refused_commits);
  parts_->world.Reached("etcd: leader's lease expired", counts.expired_leases);
}

std::shared_ptr<const ClusterState> Control::state() const {
  const Parts::Daemon* leader = parts_->Leader();
  return leader != nullptr ? leader->manager.state() : nullptr;
}

void Control::Report(ServerReport report) {
  parts_->reports.push_back(std::move(report));
  if (!parts_->deliver.running()) parts_->deliver.Start(parts_->world.Between(50us, 3ms));
}

void Control::Lost(ServerId server, std::uint64_t incarnation) {
  parts_->DeliverReports();
  if (Parts::Daemon* leader = parts_->Leader()) leader->manager.ConnectionLost(server, incarnation);
}

Task<Result<Control::Registration>> Control::Register(World::Process& from, std::string address,
                                                      std::uint64_t capacity_bytes) {
  v1::RegisterDeviceRequest request;
  request.set_uuid(address);
  request.set_host(address);
  request.set_path("/dev/disk");
  v1::ServerOffer& offer = *request.add_servers();
  offer.set_address(address);
  offer.set_rdma_address(address);
  offer.set_capacity_bytes(capacity_bytes);
  ARK_CO_ASSIGN(const auto response,
                co_await parts_->Call(from, request, &Manager::RegisterDevice));
  const v1::ServerIdentity& server = response.servers(0);
  co_return Registration{
      {ClusterId(response.cluster()), ServerId(server.server()), server.incarnation()},
      DeviceId(response.device())};
}

Task<Status> Control::CreatePool(std::uint8_t replicas, std::uint32_t shard_bytes) {
  v1::CreatePoolRequest request;
  request.mutable_pool()->set_name("pool");
  request.mutable_pool()->set_replicas(replicas);
  request.mutable_pool()->set_shard_bytes(shard_bytes);
  ARK_CO_TRY(co_await parts_->Call(parts_->world.loop, request, &Manager::CreatePool));
  co_return {};
}

Task<Result<VolumeId>> Control::CreateVolume(std::uint64_t size) {
  v1::CreateVolumeRequest request;
  request.set_name("volume-" + std::to_string(++parts_->last_number));
  request.set_size(size);
  request.set_unprotected(true);
  ARK_CO_ASSIGN(const auto record,
                co_await parts_->Call(parts_->world.loop, request, &Manager::CreateVolume));
  co_return VolumeId(record.id());
}

Task<Status> Control::RemoveVolume(VolumeId volume) {
  v1::RemoveVolumeRequest request;
  request.set_id(volume.value);
  ARK_CO_TRY(co_await parts_->Call(parts_->world.loop, request, &Manager::RemoveVolume));
  co_return {};
}

// No holder is recorded, so that a writer can be replaced while it is still alive.
Task<Result<WriterEpoch>> Control::AcquireWriter(VolumeId volume) {
  v1::AcquireWriterRequest request;
  request.set_id(volume.value);
  request.mutable_holder()->set_agent("agent");
  request.set_fence_only(true);
  ARK_CO_ASSIGN(const auto response,
                co_await parts_->Call(parts_->world.loop, request, &Manager::AcquireWriter));
  co_return WriterEpoch(response.volume().writer_epoch());
}

Task<Status> Control::DrainDevice(DeviceId device) {
  return parts_->ChangeDevice(device, v1::ChangeDeviceRequest::DRAIN);
}

Task<Status> Control::RemoveDevice(DeviceId device) {
  // It is refused while the device seems to be up.
  for (;; co_await parts_->world.loop.Sleep(1s)) {
    Status removed = co_await parts_->ChangeDevice(device, v1::ChangeDeviceRequest::REMOVE);
    if (!removed.Is(ErrorCode::kBusy)) co_return removed;
  }
}

Task<Result<std::uint64_t>> Control::Scrub() {
  const v1::StartScrubRequest request;
  ARK_CO_ASSIGN(const auto started,
                co_await parts_->Call(parts_->world.loop, request, &Manager::StartScrub));
  for (;; co_await parts_->world.loop.Sleep(500ms)) {
    const Parts::Daemon* leader = parts_->Leader();
    if (leader == nullptr) continue;
    const Result<v1::Topology> topology = leader->manager.GetTopology();
    if (topology && topology->scrub().finished() >= started.started()) {
      co_return topology->scrub().lost_blocks();
    }
  }
}

}  // namespace ark
