#include "proto/control/manager_link.h"

#include <condition_variable>
#include <thread>

#include "base/log.h"
#include "proto/control/manager_client.h"
#include "proto/control/transport_report.h"

namespace ark {
namespace {

// A leader that has rivals sends something every 1.5 s. If not, it has probably been replaced.
constexpr Duration kLeaderSilenceLimit = 3500ms;
constexpr Duration kRetryDelayMin = 25ms;
constexpr Duration kRetryDelayMax = 250ms;

}  // namespace

// Keeps one streaming call open to the leader.
class SessionKeeper {
 public:
  // Reads and handles one update. False once the call has ended.
  using Receive = std::function<bool(RpcStream&)>;

  SessionKeeper(ManagerClient& client, const char* method, Receive receive,
                std::function<void(const Error&)> on_refused)
      : client_(client),
        method_(method),
        receive_(std::move(receive)),
        on_refused_(std::move(on_refused)),
        thread_([this] { Run(); }) {}

  ~SessionKeeper() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      if (stream_ != nullptr) stream_->Cancel();
    }
    changed_.notify_all();
    thread_.join();
  }

  void Send(std::shared_ptr<const RpcMessage> heartbeat) {
    {
      const std::lock_guard lock(mutex_);
      heartbeat_ = std::move(heartbeat);
      made_ = SystemClock().Now();
      unsent_ = true;
      if (stream_ != nullptr && has_rivals_ && made_ - heard_ > kLeaderSilenceLimit) {
        stream_->Cancel();
      }
    }
    changed_.notify_all();
  }

 private:
  void Run() {
    Duration delay = kRetryDelayMin;
    std::string last_cause;
    for (std::size_t turn = 0;; ++turn) {
      const auto addresses = client_.Addresses();
      const std::size_t count = addresses ? addresses->size() : 1;
      answered_ = false;
      const Error ended =
          addresses ? Converse((*addresses)[turn % count], count > 1) : addresses.error();
      if (on_refused_ && ended.code() == ErrorCode::kDenied) return on_refused_(ended);
      if (answered_) delay = kRetryDelayMin;

      std::unique_lock lock(mutex_);
      if (stopping_) return;
      if (answered_ || (count == 1 && ended.message() != last_cause)) {
        Log(LogLevel::kInfo, "waiting for a manager: {}", ended.message());
      }
      last_cause = ended.message();
      if (changed_.wait_for(lock, delay / count, [this] { return stopping_; })) return;
      delay = std::min(2 * delay, kRetryDelayMax);
    }
  }

  Error Converse(const std::string& address, bool has_rivals) {
    const std::unique_ptr<RpcClientStream> stream = client_.ChannelTo(address)->Open(method_);
    {
      const std::lock_guard lock(mutex_);
      if (stopping_) stream->Cancel();
      stream_ = stream.get();
      has_rivals_ = has_rivals;
      heard_ = SystemClock().Now();
      // An old heartbeat would vouch for an owner that may since have hung.
      unsent_ = heartbeat_ && heard_ - made_ < kMemberHeartbeatInterval;
    }
    std::thread writer([&] { WriteHeartbeats(*stream); });
    while (receive_(*stream)) {
      answered_ = true;
      const std::lock_guard lock(mutex_);
      heard_ = SystemClock().Now();
    }
    {
      const std::lock_guard lock(mutex_);
      stream_ = nullptr;
    }
    changed_.notify_all();
    writer.join();
    const Status outcome = stream->Finish();
    return outcome ? Error(ErrorCode::kUnavailable, address + " hung up") : outcome.error();
  }

  void WriteHeartbeats(RpcStream& stream) {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return unsent_ || stream_ == nullptr; });
      if (stream_ == nullptr) return;
      unsent_ = false;
      const std::shared_ptr<const RpcMessage> heartbeat = heartbeat_;
      lock.unlock();
      if (!stream.Write(*heartbeat)) return;
    }
  }

  ManagerClient& client_;
  const char* const method_;
  const Receive receive_;
  const std::function<void(const Error&)> on_refused_;
  bool answered_ = false;  // Only for `thread_`.

  std::mutex mutex_;
  std::condition_variable changed_;
  RpcStream* stream_ = nullptr;
  std::shared_ptr<const RpcMessage> heartbeat_;
  BootTime made_;
  BootTime heard_;
  bool unsent_ = false;
  bool has_rivals_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

ServerLink::ServerLink(ManagerClient& client, ClusterId cluster,
                       std::function<void(std::shared_ptr<const ClusterState>)> on_state,
                       std::function<void(const Error&)> on_refused)
    : cluster_(cluster) {
  auto receive = [on_state = std::move(on_state),
                  map = std::shared_ptr<const ClusterMap>()](RpcStream& stream) mutable {
    v1::ServerUpdate update;
    if (!stream.Read(update)) return false;
    if (update.revision() == 0) return true;
    auto state = FromMessage(update, map);
    if (!state) {
      Log(LogLevel::kError, "unusable update from the manager: {}", state.error().message());
      stream.Cancel();
      return false;
    }
    map = state->map;
    on_state(std::make_shared<const ClusterState>(std::move(*state)));
    return true;
  };
  keeper_ = std::make_unique<SessionKeeper>(client, manager_rpc::kServerSession, std::move(receive),
                                            std::move(on_refused));
}

ServerLink::~ServerLink() = default;

void ServerLink::Send(const ServerReport& report) {
  auto heartbeat = std::make_shared<v1::ServerHeartbeat>(ToMessage(report));
  heartbeat->set_cluster(cluster_.value);
  keeper_->Send(std::move(heartbeat));
}

template <typename Heartbeat>
CatalogLink<Heartbeat>::CatalogLink(ManagerClient& client,
                                    std::function<void(const v1::Catalog&)> on_catalog,
                                    std::function<void(const Error&)> on_refused) {
  auto receive = [on_catalog = std::move(on_catalog),
                  last = v1::Catalog()](RpcStream& stream) mutable {
    v1::Catalog update;
    if (!stream.Read(update)) return false;
    if (update.revision() == 0) return true;
    // From a leader that does not yet know that it was deposed.
    if (update.cluster() == last.cluster() && update.revision() < last.revision()) {
      stream.Cancel();
      return false;
    }
    if (update.map().empty()) update.mutable_map()->swap(*last.mutable_map());
    last = std::move(update);
    on_catalog(last);
    return true;
  };
  const char* method = std::is_same_v<Heartbeat, v1::AgentHeartbeat> ? manager_rpc::kAgentSession
                                                                     : manager_rpc::kStoreSession;
  keeper_ =
      std::make_unique<SessionKeeper>(client, method, std::move(receive), std::move(on_refused));
}

template <typename Heartbeat>
CatalogLink<Heartbeat>::~CatalogLink() = default;

template <typename Heartbeat>
void CatalogLink<Heartbeat>::Send(const Heartbeat& heartbeat) {
  keeper_->Send(std::make_shared<Heartbeat>(heartbeat));
}

template class CatalogLink<v1::AgentHeartbeat>;
template class CatalogLink<v1::StoreHeartbeat>;

v1::ServerHeartbeat ToMessage(const ServerReport& report) {
  v1::ServerHeartbeat out;
  out.set_server(report.server.value);
  out.set_incarnation(report.incarnation);
  out.set_revision(report.revision);
  out.set_capacity_bytes(report.capacity_bytes);
  out.set_used_bytes(report.used_bytes);
  out.set_settled(report.settled);
  out.set_freeing(report.freeing);
  out.set_failure(report.failure);
  out.set_stalled(report.stalled);
  for (const ServerId server : report.unreachable) out.add_unreachable(server.value);
  out.set_mended_blocks(report.mended_blocks);
  out.set_lost_blocks(report.lost_blocks);
  for (const auto& [volume, lost_blocks] : report.losses) {
    v1::VolumeLoss& loss = *out.add_losses();
    loss.set_volume(volume.value);
    loss.set_lost_blocks(lost_blocks);
  }
  out.set_repaired_bytes(report.repaired_bytes);
  for (const TransportUse& use : report.transports) *out.add_transports() = ToMessage(use);
  for (const GroupReport& from : report.groups) {
    v1::GroupHeartbeat& group = *out.add_groups();
    group.set_pool(from.group.pool.value);
    group.set_index(from.group.index);
    group.set_epoch(from.epoch.value);
    group.set_active(from.active);
    for (const ServerId server : from.caught_up) group.add_caught_up(server.value);
    group.set_stored_bytes(from.stored_bytes);
    group.set_missing_bytes(from.missing_bytes);
    group.set_scrubbed(from.scrubbed);
    group.set_scrub_repaired_blocks(from.scrub_repaired_blocks);
    group.set_scrub_lost_blocks(from.scrub_lost_blocks);
    for (const VolumeId volume : from.scrub_lost_volumes)
      group.add_scrub_lost_volumes(volume.value);
  }
  return out;
}

ServerReport FromMessage(const v1::ServerHeartbeat& heartbeat) {
  ServerReport report{
      .server = ServerId(heartbeat.server()),
      .incarnation = heartbeat.incarnation(),
      .revision = heartbeat.revision(),
      .capacity_bytes = heartbeat.capacity_bytes(),
      .used_bytes = heartbeat.used_bytes(),
      .settled = heartbeat.settled(),
      .freeing = heartbeat.freeing(),
      .failure = heartbeat.failure(),
      .stalled = heartbeat.stalled(),
      .unreachable = {heartbeat.unreachable().begin(), heartbeat.unreachable().end()},
      .mended_blocks = heartbeat.mended_blocks(),
      .lost_blocks = heartbeat.lost_blocks(),
      .repaired_bytes = heartbeat.repaired_bytes(),
  };
  for (const v1::TransportReport& use : heartbeat.transports()) {
    AddTransportUse(report.transports, FromMessage(use));
  }
  for (const v1::VolumeLoss& loss : heartbeat.losses()) {
    report.losses[VolumeId(loss.volume())] = loss.lost_blocks();
  }
  for (const v1::GroupHeartbeat& group : heartbeat.groups()) {
    report.groups.push_back({
        .group = {PoolId(static_cast<std::uint16_t>(group.pool())), group.index()},
        .epoch = GroupEpoch(group.epoch()),
        .active = group.active(),
        .caught_up = {group.caught_up().begin(), group.caught_up().end()},
        .stored_bytes = group.stored_bytes(),
        .missing_bytes = group.missing_bytes(),
        .scrubbed = group.scrubbed(),
        .scrub_repaired_blocks = group.scrub_repaired_blocks(),
        .scrub_lost_blocks = group.scrub_lost_blocks(),
        .scrub_lost_volumes = {group.scrub_lost_volumes().begin(),
                               group.scrub_lost_volumes().end()},
    });
  }
  return report;
}

v1::ServerUpdate ToMessage(const ClusterState& state, bool with_map) {
  v1::ServerUpdate out;
  out.set_revision(state.revision);
  if (with_map) out.set_map(EncodeMap(*state.map));
  for (const auto& [volume, epoch] : state.writers) {
    out.add_volumes(volume.value);
    out.add_writer_epochs(epoch.value);
  }
  out.set_next_volume_serial(state.next_volume_serial);
  out.set_latency_limit_ns(state.latency_limit.count());
  out.set_repair_paused(state.repair_paused);
  out.set_scrub(state.scrub);
  return out;
}

Result<ClusterState> FromMessage(const v1::ServerUpdate& update,
                                 std::shared_ptr<const ClusterMap> last_map) {
  ClusterState state{
      .revision = update.revision(),
      .map = std::move(last_map),
      .next_volume_serial = update.next_volume_serial(),
      .latency_limit = Duration(update.latency_limit_ns()),
      .repair_paused = update.repair_paused(),
      .scrub = update.scrub(),
  };
  if (!update.map().empty()) {
    ARK_ASSIGN(ClusterMap map, DecodeMap(update.map()));
    state.map = std::make_shared<const ClusterMap>(std::move(map));
  }
  if (!state.map || update.volumes_size() != update.writer_epochs_size()) {
    return Error(ErrorCode::kInvalid, "the cluster's state is incomplete");
  }
  for (int i = 0; i < update.volumes_size(); ++i) {
    state.writers.emplace(VolumeId(update.volumes(i)), WriterEpoch(update.writer_epochs(i)));
  }
  return state;
}

}  // namespace ark
