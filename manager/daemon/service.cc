#include "manager/daemon/service.h"

#include <fmt/core.h>

#include <thread>

#include "manager/daemon/on_loop.h"
#include "manager/daemon/permissions.h"
#include "proto/control/admin_client.h"
#include "proto/control/manager_link.h"

namespace ark {
namespace {

// Tells peers that this manager has not hung.
constexpr Duration kKeepaliveInterval = 1500ms;

Status VetHeartbeat(const RpcMessage& /*heartbeat*/, const RpcCall& /*call*/) { return {}; }
Status VetHeartbeat(const v1::AgentHeartbeat& heartbeat, const RpcCall& call) {
  return CheckSpeaksFor(call.caller(), heartbeat.agent());
}

// What only the records can tell, on the loop's thread.
template <typename Request>
Status VetHolder(const Manager& manager, const Request& request, RpcCall& call) {
  v1::GetVolumeRequest get;
  get.set_id(request.id());
  // Otherwise the request fails, or does nothing.
  const Result<v1::VolumeAndMap> found = manager.GetVolume(get);
  if (!found || found->volume().writer_epoch() > request.writer_epoch()) return {};
  const v1::VolumeRecord& volume = found->volume();
  if constexpr (requires { request.size(); }) {
    if (request.size() < volume.size()) {
      call.Audit(fmt::format("shrink volume '{}' to {} bytes", volume.name(), request.size()));
    }
  }
  return CheckSpeaksFor(call.caller(), volume.last_agent());
}

std::string PeerOf(const v1::ServerHeartbeat& heartbeat) {
  return fmt::format("server {}.{}", heartbeat.server(), heartbeat.incarnation());
}
std::string PeerOf(const v1::AgentHeartbeat& heartbeat) { return "agent " + heartbeat.agent(); }
std::string PeerOf(const v1::StoreHeartbeat& heartbeat) {
  return fmt::format("store {}", heartbeat.store());
}

void Lose(Manager& manager, const v1::ServerHeartbeat& heartbeat) {
  manager.ConnectionLost(ServerId(heartbeat.server()), heartbeat.incarnation());
}
void Lose(Manager& manager, const v1::AgentHeartbeat& heartbeat) {
  manager.AgentLost(heartbeat.agent());
}
void Lose(Manager& manager, const v1::StoreHeartbeat& heartbeat) {
  manager.StoreLost(heartbeat.store());
}

}  // namespace

void Service::Session::Offer(std::function<bool(RpcStream&)> next) {
  const std::lock_guard lock(mutex);
  send = std::move(next);
  changed.notify_all();
}

void Service::Session::End(bool and_hang_up) {
  const std::lock_guard lock(mutex);
  ended = true;
  hang_up = and_hang_up;
  changed.notify_all();
}

void Service::Session::Pump(RpcStream& stream, const RpcMessage& keepalive, Duration interval) {
  for (;;) {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, interval, [this] { return ended || send; });
    if (ended && hang_up) break;
    if (ended) return;
    const auto next = std::exchange(send, nullptr);
    lock.unlock();
    if (!(next ? next(stream) : stream.Write(keepalive))) break;
  }
  stream.Cancel();
}

template <typename Request, typename Response, typename Member>
void Service::Add(const char* path, Member member) {
  const auto handler = [this, member](const Request& request, RpcCall& call) -> Result<Response> {
    if constexpr (requires { Named(VolumeLookup(), request); }) {
      const VolumeLookup find = [this](const auto& get) { return manager_->GetVolume(get); };
      ARK_TRY(Vet(OnLoop<Request>(mailbox_, tasks_, [&] { return Named(find, request); }), call));
    } else {
      ARK_TRY(Vet(request, call));
    }
    if constexpr (requires { request.writer_epoch(); }) {
      ARK_TRY(
          OnLoop<Status>(mailbox_, tasks_, [&] { return VetHolder(*manager_, request, call); }));
    }
    return OnLoop<Result<Response>>(mailbox_, tasks_,
                                    [&] { return std::invoke(member, *manager_, request); });
  };
  server_.AddUnary<Request>(path, CallersOf(path), handler);
}

Service::Service(Loop& loop, Mailbox& mailbox, RpcServer& server, bool alone)
    : loop_(loop),
      mailbox_(mailbox),
      server_(server),
      keepalive_interval_(alone ? std::chrono::hours(24) : kKeepaliveInterval),
      broadcast_(loop, [this] { Broadcast(); }) {
  const auto add = [this]<typename Request, typename Response>(Method<Request, Response> method,
                                                               auto member) {
    Add<Request, Response>(method.path, member);
  };
  add(manager_rpc::kCreateVolume, &Manager::CreateVolume);
  add(manager_rpc::kGetVolume, &Manager::GetVolume);
  add(manager_rpc::kListVolumes, &Manager::ListVolumes);
  add(manager_rpc::kResizeVolume, &Manager::ResizeVolume);
  add(manager_rpc::kUpdateVolumes, &Manager::UpdateVolumes);
  add(manager_rpc::kRemoveVolume, &Manager::RemoveVolume);
  add(manager_rpc::kAcquireWriter, &Manager::AcquireWriter);
  add(manager_rpc::kReleaseWriter, &Manager::ReleaseWriter);
  add(manager_rpc::kRegisterDevice, &Manager::RegisterDevice);
  add(manager_rpc::kRegisterStore, &Manager::RegisterStore);
  add(manager_rpc::kGetCatalog, &Manager::GetCatalog);
  add(manager_rpc::kGetStatus, &Manager::GetStatus);
  add(manager_rpc::kGetTopology, &Manager::GetTopology);
  add(manager_rpc::kCreatePool, &Manager::CreatePool);
  add(manager_rpc::kSetPool, &Manager::SetPool);
  add(manager_rpc::kRemovePool, &Manager::RemovePool);
  add(manager_rpc::kChangeDevice, &Manager::ChangeDevice);
  add(manager_rpc::kChangeStore, &Manager::ChangeStore);
  add(manager_rpc::kRemoveNode, &Manager::RemoveNode);
  add(manager_rpc::kChangeMaintenance, &Manager::ChangeMaintenance);
  add(manager_rpc::kGetRebalance, &Manager::GetRebalance);
  add(manager_rpc::kChangeSettings, &Manager::ChangeSettings);
  add(manager_rpc::kStartScrub, &Manager::StartScrub);
  server.AddUnary<v1::InspectRequest>(manager_rpc::kInspect.path,
                                      CallersOf(manager_rpc::kInspect.path),
                                      [this](const v1::InspectRequest& request) {
                                        return Result<v1::Inspection>(Inspect(request));
                                      });
  server.AddStream(manager_rpc::kServerSession, CallersOf(manager_rpc::kServerSession),
                   [this](RpcCall& stream) {
                     return Converse<v1::ServerHeartbeat>(stream, v1::ServerUpdate());
                   });
  server.AddStream(
      manager_rpc::kAgentSession, CallersOf(manager_rpc::kAgentSession),
      [this](RpcCall& stream) { return Converse<v1::AgentHeartbeat>(stream, v1::Catalog()); });
  server.AddStream(
      manager_rpc::kStoreSession, CallersOf(manager_rpc::kStoreSession),
      [this](RpcCall& stream) { return Converse<v1::StoreHeartbeat>(stream, v1::Catalog()); });
}

v1::Inspection Service::Inspect(const v1::InspectRequest& request) {
  v1::Inspection inspection;
  if (request.etcd()) {
    OnLoop<const EtcdStore*>(mailbox_, tasks_, [this] { return etcd_; })->Inspect(inspection);
  }
  inspection.set_release(ARK_VERSION);
  inspection.set_now_ns(SystemClock().WallNow().time_since_epoch().count());
  return inspection;
}

void Service::Start(EtcdStore& store, const ManagerOptions& options) {
  etcd_ = &store;
  manager_ = std::make_unique<Manager>(loop_, store, options, [this] {
    snapshot_stale_ = true;
    broadcast_.Schedule();
  });
}

Status Service::Hear(const v1::ServerHeartbeat& heartbeat) {
  ARK_TRY(manager_->Leading());
  if (heartbeat.cluster() != manager_->state()->map->cluster.value) {
    return Error(ErrorCode::kDenied, "the manager serves another cluster than the device's");
  }
  return manager_->Report(FromMessage(heartbeat));
}

// This thread reads, and waits for the loop to take each heartbeat, which bounds the mailbox.
template <typename Heartbeat>
Status Service::Converse(RpcCall& stream, const RpcMessage& keepalive) {
  ARK_TRY(OnLoop<Status>(mailbox_, tasks_, [this] { return manager_->Leading(); }));
  Heartbeat first;
  if (!stream.Read(first)) return {};
  ARK_TRY(VetHeartbeat(first, stream));
  const std::string peer = PeerOf(first);
  const auto session = std::make_shared<Session>();
  ARK_TRY(OnLoop<Status>(mailbox_, tasks_, [&]() -> Status {
    ARK_TRY(Hear(first));
    session->refresh = Refresher(*session, first);
    if (const auto old = std::exchange(sessions_[peer], session)) old->End(true);
    broadcast_.Schedule();
    return {};
  }));

  std::thread writer([&] { session->Pump(stream, keepalive, keepalive_interval_); });
  Status heard;
  for (Heartbeat heartbeat; heard && stream.Read(heartbeat);) {
    heard = VetHeartbeat(heartbeat, stream);
    if (heard) heard = OnLoop<Status>(mailbox_, tasks_, [&] { return Hear(heartbeat); });
  }
  mailbox_.Post([this, peer, session, first, refused = !heard] {
    const auto found = sessions_.find(peer);
    if (found == sessions_.end() || found->second != session) return;
    sessions_.erase(found);
    if (!refused) Lose(*manager_, first);
  });
  session->End(false);
  writer.join();
  return heard;
}

std::function<void()> Service::Refresher(Session& session, const v1::ServerHeartbeat& /*first*/) {
  // Only the stream's writer knows which of the offers were sent.
  const auto map_sent = std::make_shared<std::shared_ptr<const std::string>>();
  return [this, &session, map_sent, offered = std::uint64_t{0}]() mutable {
    if (std::exchange(offered, snapshot_.state->revision) == snapshot_.state->revision) return;
    session.Offer([snapshot = snapshot_, map_sent](RpcStream& stream) {
      if (std::exchange(*map_sent, snapshot.map) == snapshot.map) {
        return stream.Write(*snapshot.update);
      }
      v1::ServerUpdate update = *snapshot.update;
      update.set_map(*snapshot.map);
      return stream.Write(update);
    });
  };
}

std::function<void()> Service::Refresher(Session& session, const v1::AgentHeartbeat& first) {
  return CatalogRefresher(session, first.agent());
}

std::function<void()> Service::Refresher(Session& session, const v1::StoreHeartbeat& /*first*/) {
  return CatalogRefresher(session, "");
}

std::function<void()> Service::CatalogRefresher(Session& session, const std::string& agent) {
  const auto map_sent = std::make_shared<std::shared_ptr<const std::string>>();
  using Offered = std::pair<std::shared_ptr<const v1::Catalog>, std::uint64_t>;
  return [this, &session, agent, map_sent, offered = Offered()]() mutable {
    const Offered news(snapshot_.catalog, manager_->ProbeOf(agent));
    if (std::exchange(offered, news) == news) return;
    session.Offer([snapshot = snapshot_, probe = news.second, map_sent](RpcStream& stream) {
      v1::Catalog catalog = *snapshot.catalog;
      catalog.set_probe(probe);
      if (std::exchange(*map_sent, snapshot.map) != snapshot.map) catalog.set_map(*snapshot.map);
      return stream.Write(catalog);
    });
  };
}

void Service::Broadcast() {
  if (!manager_->Leading()) {
    // They look for the leader again, and get what they missed from whoever that is.
    for (const auto& [peer, session] : std::exchange(sessions_, {})) session->End(true);
    return;
  }
  if (std::exchange(snapshot_stale_, false)) {
    v1::Catalog catalog = *manager_->GetCatalog();
    if (!snapshot_.map || *snapshot_.map != catalog.map()) {
      snapshot_.map = std::make_shared<const std::string>(catalog.map());
    }
    catalog.clear_map();
    if (!snapshot_.catalog ||
        snapshot_.catalog->SerializeAsString() != catalog.SerializeAsString()) {
      snapshot_.catalog = std::make_shared<const v1::Catalog>(std::move(catalog));
    }
    snapshot_.state = manager_->state();
    snapshot_.update = std::make_shared<const v1::ServerUpdate>(ToMessage(*snapshot_.state, false));
  }
  for (const auto& [peer, session] : sessions_) session->refresh();
}

}  // namespace ark
