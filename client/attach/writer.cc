#include "client/attach/writer.h"

#include <tuple>

#include "client/attach/restored.h"
#include "proto/versions.h"

namespace ark {
namespace {

constexpr Duration kFenceLimit = 60s;
constexpr Duration kRingLimit = 2s;
constexpr Duration kReconnectDelay = 100ms;
// How long a close waits for an agent that takes nothing from the ring, and for its answer.
constexpr Duration kDrainPatience = 1s;
constexpr Duration kDeactivateLimit = 4s;
constexpr Duration kBulkDeactivateLimit = 35s;
// The agent may have to fence, and then says itself what it was waiting for.
constexpr Duration kAccessLimit = 45s;

std::unique_ptr<Backend> BackendFor(Reactor& reactor, const std::string& ark_dir,
                                    ClusterClient& cluster, const Lease& lease) {
  const auto ask = [&reactor, ark_dir, token = lease.token](VolumeId volume, WriterEpoch writer) {
    return AskAgent(reactor, ark_dir, AgentOp::kPoolAccess,
                    EncodeBody(Lease{volume, writer, token}), kAccessLimit);
  };
  return BackendOf(reactor, cluster, PoolOf(lease.volume), ask);
}

BackendOptions OptionsFor(const VolumeInfo& info, const OpenOptions& options) {
  return {.volume = info.lease.volume,
          .size = info.size,
          .writer = info.lease.epoch,
          .has_parent = info.parent_size != 0,
          .guest = !options.bulk,
          .stall_limit = options.stall_limit};
}

}  // namespace

std::unique_ptr<BlockDevice> OpenForReading(Reactor& reactor, const std::string& ark_dir,
                                            ClusterClient& cluster, const VolumeInfo& info,
                                            const OpenOptions& options) {
  auto own = BackendFor(reactor, ark_dir, cluster, info.lease)->Open(OptionsFor(info, options));
  return OverParent(std::move(own), reactor, ark_dir, info, options.stall_limit);
}

Writer::Writer(Reactor& reactor, std::string ark_dir, ClusterClient& cluster, Throttle& throttle,
               Meter& meter, OpenOptions options)
    : reactor_(reactor),
      ark_dir_(std::move(ark_dir)),
      cluster_(cluster),
      throttle_(throttle),
      meter_(meter),
      options_(options),
      news_(reactor) {}

Task<Status> Writer::Start(VolumeId volume, Tenure tenure) {
  tenure_ = tenure;
  info_.lease.volume = volume;
  ARK_CO_TRY(co_await Greet());
  const Keyring::Wish writing{volume, info_.lease.epoch, info_.lease.token};
  ARK_CO_ASSIGN(ticket_, co_await cluster_.keyring()->Fetch(writing));
  const Duration limit = options_.stall_limit == Duration() ? kFenceLimit : options_.stall_limit;
  const std::unique_ptr<Backend> backend = BackendFor(reactor_, ark_dir_, cluster_, info_.lease);
  ARK_CO_ASSIGN(WritableDevice own,
                co_await backend->OpenWriter(OptionsFor(info_, options_), limit));
  retire_ = std::move(own.retire);
  device_ = OverParent(std::move(own.device), reactor_, ark_dir_, info_, options_.stall_limit);
  tee_.emplace(reactor_, *device_, TeeOptions{.epoch = info_.lease.epoch, .ring_doorbell = [this] {
                                                socket_->Notify(AgentOp::kDoorbell);
                                              }});
  // If the agent has gone meanwhile, the tee keeps the changes for its successor.
  std::ignore = co_await FollowSettings();
  connection_ = StayConnected();
  co_return Status();
}

Task<Status> Writer::Greet() {
  greeted_ = false;
  ARK_CO_ASSIGN(Fd connection, ConnectToAgent(ark_dir_));
  pushed_settings_.reset();
  socket_.emplace(reactor_, std::move(connection),
                  AgentSocket::Options{
                      .body_bytes_max = kAgentReplyBytesMax,
                      .takes_descriptors = true,
                      .on_request = [this](const AgentHeader& request,
                                           const std::string& body) { OnRequest(request, body); },
                      .on_closed = [this](bool /*by_peer*/) { news_.WakeAll(); }});
  const ActivateRequest request{.lease = info_.lease,
                                .bulk = options_.bulk ? 1U : 0U,
                                .tenure = tenure_.id,
                                .resume = tenure_.resume ? 1U : 0U};
  ARK_CO_ASSIGN(AgentMessage reply,
                co_await socket_->Call(AgentOp::kActivate, EncodeBody(request), kAgentCallLimit));
  ARK_CO_ASSIGN(const auto granted, DecodeBody<VolumeInfo>(reply.body));
  ARK_CO_ASSIGN(ClusterMap map, DecodeMap(granted.rest));
  cluster_.OfferMap(std::move(map));
  info_ = granted.head;
  if (reply.descriptor.valid()) lock_ = std::move(reply.descriptor);
  greeted_ = true;
  // An import's latency is no guest's.
  wants_meter_ = !options_.bulk;
  co_return Status();
}

Task<Status> Writer::FollowSettings() {
  do {
    if (pushed_settings_) info_.settings = *std::exchange(pushed_settings_, std::nullopt);
    throttle_.SetLimits(info_.settings.iops_limit, info_.settings.bytes_per_second_limit);
    tee_->SetProtected(info_.settings.protect != 0);
    if (info_.settings.protect != 0 && !tee_->has_ring()) {
      ARK_CO_ASSIGN(const AgentMessage reply,
                    co_await socket_->Call(AgentOp::kRing, EncodeBody(kRingVersions), kRingLimit));
      ARK_CO_ASSIGN(RingMemory memory, RingMemory::Map(reply.descriptor));
      tee_->AttachRing(std::move(memory));
    }
    if (wants_meter_) ARK_CO_TRY(co_await AskForMeter());
  } while (pushed_settings_);
  co_return Status();
}

// Fails only if it is worth asking again. An older agent has no meters, and the guest needs none.
Task<Status> Writer::AskForMeter() {
  const Result<AgentMessage> reply =
      co_await socket_->Call(AgentOp::kMeter, std::string(), kRingLimit);
  if (reply.Is(ErrorCode::kTimedOut)) co_return reply.error();
  wants_meter_ = false;
  if (!reply) co_return Status();
  if (Result<MeterMapping> page = MapMeter(reply->descriptor)) meter_.WriteTo(std::move(*page));
  co_return Status();
}

Task<> Writer::StayConnected() {
  for (;;) {
    if (socket_->closed() || !greeted_) {
      tee_->AbandonRing();
      const Status greeting = co_await Greet();
      if (greeting.Is(ErrorCode::kFenced) || greeting.Is(ErrorCode::kNotFound)) {
        revoked_ = Error(ErrorCode::kFenced, greeting.error().message());
        tee_->SetProtected(false);
        lock_ = {};
        co_return;
      }
    }
    Status followed = Error(ErrorCode::kUnavailable, "no agent");
    if (greeted_) followed = co_await FollowSettings();
    if (!followed || socket_->closed()) {
      co_await reactor_.Sleep(kReconnectDelay);
    } else {
      co_await news_.Wait();
    }
  }
}

void Writer::OnRequest(const AgentHeader& request, std::string_view body) {
  if (request.op == AgentOp::kSettings) {
    const auto settings = DecodeBody<Settings>(body);
    if (!settings) return;
    // The agent drops the ring whenever protection goes off, however briefly.
    if (tee_ && settings->head.protect == 0) tee_->AbandonRing();
    pushed_settings_ = settings->head;
    news_.WakeAll();
    return;
  }
  const auto answer = [&]() -> Result<AgentMessage> {
    if (request.op != AgentOp::kChanges || !tee_) {
      return Error(ErrorCode::kUnsupported, "libark does not know this request");
    }
    ARK_ASSIGN(const auto sequence, DecodeBody<std::uint64_t>(body));
    ARK_ASSIGN(const std::vector<ByteRange> ranges, tee_->ChangesAfter(sequence.head));
    return AgentMessage{.body = EncodeRanges(ranges)};
  };
  socket_->Reply(request, answer());
}

Task<Status> Writer::Resize(std::uint64_t size) {
  return tee_->Resize(size, [this](std::uint64_t recorded) { return RecordSize(recorded); });
}

Task<Status> Writer::RecordSize(std::uint64_t size) {
  const auto reply = co_await socket_->Call(AgentOp::kResize, EncodeBody(size), kAgentCallLimit);
  if (reply) co_return Status();
  // The tee takes a timeout for a change that may still reach the chunk servers.
  const ErrorCode code =
      reply.Is(ErrorCode::kTimedOut) ? ErrorCode::kUnavailable : reply.error().code();
  co_return Error(code, reply.error().message()).While("recording the new size");
}

Task<> Writer::Stop() {
  co_await tee_->AwaitQuiet();
  info_.size = device_->size();
  const Duration limit = options_.bulk ? kBulkDeactivateLimit : kDeactivateLimit;
  co_await tee_->AwaitRoom(options_.bulk ? kDeactivateLimit : kDrainPatience);
  if (retire_ && !tee_->in_doubt()) co_await retire_();
  connection_ = {};
  if (!greeted_) co_return;
  const std::uint64_t finished = tee_->in_doubt() ? 0 : 1;
  // Whatever comes of it, the agent learns of the end from the socket and the lock.
  std::ignore = co_await socket_->Call(AgentOp::kDeactivate, EncodeBody(finished), limit);
}

}  // namespace ark
