#include "agent/socket_server.h"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "agent/catalog_requests.h"
#include "agent/parents.h"
#include "agent/tickets.h"
#include "base/log.h"
#include "client/backends/backends.h"
#include "proto/agent/peer.h"
#include "proto/versions.h"

namespace ark {
namespace {

// A writer's list of changes, or a grant.
constexpr std::size_t kBodyBytesMax = kRememberedChangesMax * sizeof(ByteRange);
// No request of a grant's holder has more than a point's name.
constexpr std::size_t kGranteeRequestBytesMax = kKiB;
constexpr std::size_t kRequestsMax = 8;
// Each volume that is written has one. The holders of grants together get half of them.
constexpr rlim_t kConnectionsMax = 16384;
// What the listener may take before the others get their turn.
constexpr int kAcceptsPerTurn = 32;
// A holder's connection that is idle, or writes a volume that it has lost, lasts this many reviews.
// A grant that lapses for a moment, as when a disk is unplugged and plugged in, costs nothing.
constexpr Duration kReviewInterval = 2s;
constexpr int kStrikesMax = 4;
// How long an open waits for a holder that may be on its way out, or that has been killed.
constexpr Duration kHolderPatience = 500ms;
constexpr Duration kDyingHolderPatience = 10s;
constexpr Duration kHolderRecheck = 5ms;
constexpr Duration kPoolAccessLimit = 15s;
constexpr Duration kCloseLimit = 3s;
constexpr Duration kBulkCloseLimit = 30s;
// With more than one, NewRing() has to be told which was agreed on.
static_assert(kRingVersions.oldest == RingHeader::kVersion &&
              kRingVersions.newest == RingHeader::kVersion);

// A quarter of the descriptors stays free for locks, stores and chunk servers.
std::size_t ConnectionsMax() {
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0 ? std::min(files.rlim_cur / 4 * 3, kConnectionsMax)
                                               : kConnectionsMax;
}

}  // namespace

// One connection. It may become the writer of one volume, which its later requests then concern.
class SocketServer::Session {
 public:
  // A trusted peer has no allowance.
  Session(SocketServer& server, Fd socket, SocketPeer peer, std::shared_ptr<Allowance> allowance)
      : server_(server),
        host_(server.host_),
        agent_(server.agent_),
        peer_(std::move(peer)),
        allowance_(std::move(allowance)),
        descriptor_(socket.get()),
        line_(host_.reactor),
        socket_(host_.reactor, std::move(socket),
                {.body_bytes_max = peer_.trusted ? kBodyBytesMax : kGranteeRequestBytesMax,
                 .on_request = [this](const AgentHeader& request,
                                      std::string body) { OnRequest(request, std::move(body)); },
                 .on_closed = [this](bool by_peer) { OnClosed(by_peer); }}) {}

  // A request that changes something is never cancelled half way.
  bool finished() const { return socket_.closed() && changing_ == 0; }
  // To the peer, this is the agent's end. What it still sends is read.
  void HangUp() const { shutdown(descriptor_, SHUT_WR); }

  void Review() {
    if (peer_.trusted || socket_.closed()) return;
    const bool sound = volume_ ? server_.gate_.MayWrite(peer_, written_) : requests_ > 0;
    strikes_ = sound ? 0 : strikes_ + 1;
    if (strikes_ < kStrikesMax) return;
    // From here on it counts as dead, and so is fenced like any writer that died.
    if (volume_ && volume_->IsWriter(socket_)) {
      Log(LogLevel::kWarning, "dropping process {}, which may no longer write volume '{}'",
          peer_.pid, written_);
      volume_->Disconnect(socket_, false);
      host_.locks.Remove(lease_.token);
    }
    shutdown(descriptor_, SHUT_RDWR);
  }

 private:
  void OnRequest(const AgentHeader& request, std::string body) {
    if (request.op == AgentOp::kDoorbell) {
      if (volume_ && volume_->protector()) volume_->protector()->Doorbell();
    } else if (!peer_.trusted && body.size() > kGranteeRequestBytesMax) {
      socket_.Reply(request, Error(ErrorCode::kInvalid, "the request is too long"));
    } else if (requests_ >= kRequestsMax) {
      socket_.Reply(request, Error(ErrorCode::kBusy, "too many requests are waiting"));
    } else {
      tasks_.Spawn(Serve(request, std::move(body)));
    }
  }

  void OnClosed(bool by_peer) {
    // libark marks its ring before it leaves one to carry on elsewhere, so an unmarked ring that
    // withholds nothing is the whole story, even of a process that was killed.
    if (volume_ && volume_->Disconnect(socket_, by_peer)) {
      host_.locks.Remove(lease_.token);
      agent_.Release(lease_);
    }
    server_.sweep_.Schedule();
  }

  Task<> Serve(AgentHeader request, std::string body) {
    // Were a holder's request cancelled, its call to the manager would go on outside its allowance.
    const std::size_t changes = request.op >= AgentOp::kActivate || allowance_ ? 1 : 0;
    ++requests_;
    changing_ += changes;
    Turnstile::Turn turn(line_);
    co_await turn.Wait();
    Result<AgentMessage> reply = co_await AnswerInTurn(request.op, body);
    socket_.Reply(request, std::move(reply));
    --requests_;
    changing_ -= changes;
    if (finished()) server_.sweep_.Schedule();
  }

  Task<Result<AgentMessage>> AnswerInTurn(AgentOp op, std::string_view body) {
    std::optional<Turnstile::Turn> turn;
    if (allowance_) {
      const Duration delay = allowance_->Book(op);
      if (delay > Duration()) co_await host_.reactor.Sleep(delay);
      co_await turn.emplace(allowance_->Lane()).Wait();
      if (socket_.unsent() > 0) co_return Error(ErrorCode::kBusy, "earlier replies are unread");
    }
    const Gate::Answerer answer = std::bind_front(&Session::Answer, this);
    co_return co_await server_.gate_.Guard(peer_, written_, op, body, answer);
  }

  Task<Result<AgentMessage>> Answer(AgentOp op, std::string_view body) {
    switch (op) {
      case AgentOp::kOpen:
        return Open(body);
      case AgentOp::kOpenPoint:
        return OpenPoint(body);
      case AgentOp::kCreate:
        return Create(body);
      case AgentOp::kSync:
        return Sync(body);
      case AgentOp::kActivate:
        return Activate(body);
      case AgentOp::kMap:
        return Map();
      case AgentOp::kTicket:
        return GiveTicket(body);
      case AgentOp::kPoolAccess:
        return GivePoolAccess(body);
      case AgentOp::kParent:
      case AgentOp::kFilled:
        return AnswerAboutParent(op, body);
      case AgentOp::kListVolumes:
      case AgentOp::kListSnapshots:
      case AgentOp::kCreateSnapshot:
      case AgentOp::kRemoveSnapshot:
        return AnswerCatalogRequest(host_, agent_, op, std::string(body));
      default:
        return AnswerWriter(op, body);
    }
  }

  static AgentMessage Message(std::string body) { return {.body = std::move(body)}; }

  Task<Result<AgentMessage>> Open(std::string_view name) {
    ARK_CO_TRY(CheckName(name));
    ARK_CO_ASSIGN(const v1::VolumeAndMap found,
                  co_await host_.GetVolume(VolumeId(), std::string(name)));
    co_return Message(EncodeBody(InfoOf(found.volume()), found.map()));
  }

  Task<Result<AgentMessage>> OpenPoint(std::string_view name) {
    ARK_CO_ASSIGN(const PointName point, ParsePoint(name, TimeContext::Current()));
    ARK_CO_ASSIGN(const PointDescriptor resolved, co_await agent_.Resolve(point));
    co_return Message(EncodeWithTicket(resolved));
  }

  Task<Result<AgentMessage>> Create(std::string_view body) {
    ARK_CO_ASSIGN(const auto wanted, DecodeBody<std::uint64_t>(body));
    ARK_CO_TRY(CheckName(wanted.rest));
    v1::CreateVolumeRequest request;
    request.set_name(std::string(wanted.rest));
    request.set_size(wanted.head);
    ARK_CO_TRY(co_await host_.Call(manager_rpc::kCreateVolume, request));
    co_return AgentMessage();
  }

  Task<Result<AgentMessage>> AnswerAboutParent(AgentOp op, std::string_view body) {
    ARK_CO_ASSIGN(const auto volume, DecodeBody<VolumeId>(body));
    if (op == AgentOp::kFilled) {
      const auto wait_ns = DecodeBody<std::int64_t>(volume.rest);
      const Task<bool> asking = wait_ns ? agent_.AwaitFill(volume.head, Duration(wait_ns->head))
                                        : IsFilled(host_, volume.head);
      const bool filled = co_await asking;
      co_return Message(EncodeBody(std::uint64_t{filled ? 1U : 0U}));
    }
    ARK_CO_ASSIGN(const PointDescriptor point, co_await FindParent(host_, volume.head));
    co_return Message(EncodeWithTicket(point));
  }

  Task<Result<AgentMessage>> GiveTicket(std::string_view body) {
    ARK_CO_ASSIGN(const auto asked, DecodeBody<Lease>(body));
    if (asked.head.epoch != WriterEpoch() && !agent_.Honours(asked.head)) {
      co_return Error(ErrorCode::kFenced, "the volume has been taken over by another writer");
    }
    co_return Message(TicketFor(asked.head.volume, asked.head.epoch));
  }

  Task<Result<AgentMessage>> GivePoolAccess(std::string_view body) {
    // The same are entitled to both.
    ARK_CO_TRY(co_await GiveTicket(body));
    const auto lease = LoadAs<Lease>(AsBytes(body));
    if (!host_.cluster) co_return Error(ErrorCode::kUnavailable, "the agent has no map yet");
    const auto backend = BackendOf(host_.reactor, *host_.cluster, PoolOf(lease.volume));
    ARK_CO_ASSIGN(std::string access,
                  co_await backend->Admit(lease.volume, lease.epoch, kPoolAccessLimit));
    co_return Message(std::move(access));
  }

  Task<Result<AgentMessage>> Map() {
    if (!host_.cluster) co_return Error(ErrorCode::kUnavailable, "the agent has no map yet");
    co_return Message(EncodeMap(host_.cluster->map()));
  }

  Task<Result<AgentMessage>> Sync(std::string_view body) {
    ARK_CO_ASSIGN(const auto request, DecodeBody<SyncRequest>(body));
    ARK_CO_TRY(CheckName(request.rest));
    const SyncMode mode = request.head.mode == 0 ? SyncMode::kDurable : SyncMode::kGlance;
    ARK_CO_ASSIGN(
        const ProtectionReport report,
        co_await agent_.Sync(std::string(request.rest), mode, Duration(request.head.limit_ns)));
    co_return Message(EncodeReport(report));
  }

  Task<Result<AgentMessage>> Activate(std::string_view body) {
    ARK_CO_ASSIGN(const auto request, DecodeBody<ActivateRequest>(body));
    Lease lease = request.head.lease;
    if (volume_ || lease.volume == VolumeId()) {
      co_return Error(ErrorCode::kInvalid, "a connection can write exactly one volume");
    }
    ARK_CO_ASSIGN(v1::VolumeAndMap found, co_await host_.GetVolume(lease.volume, std::string()));
    const std::shared_ptr<LocalVolume> volume = agent_.Adopt(found.volume());
    AgentMessage reply;
    if (lease.epoch == WriterEpoch()) {
      lease.token = NewRequestId();
      ARK_CO_ASSIGN(reply.descriptor, host_.locks.Create(lease.token, peer_.pid));
      ARK_CO_ASSIGN(found, co_await Acquire(*volume, lease.token, request.head));
      lease.epoch = WriterEpoch(found.volume().writer_epoch());
    }
    const v1::VolumeRecord& record = volume->record();
    if (!agent_.Honours(lease)) {
      co_return Error(ErrorCode::kFenced,
                      fmt::format("volume '{}' has been taken over by another writer; close it and "
                                  "open it again",
                                  record.name()));
    }
    if (socket_.closed()) co_return Error(ErrorCode::kUnavailable, "the writer has gone");
    volume_ = volume;
    written_ = record.name();
    socket_.AllowBodies(kBodyBytesMax);
    lease_ = lease;
    bulk_ = request.head.bulk != 0;
    volume->Connect(socket_, lease, bulk_);
    VolumeInfo info = InfoOf(record);
    info.lease = lease;
    reply.body = EncodeBody(info, found.map());
    co_return reply;
  }

  Task<Result<v1::VolumeAndMap>> Acquire(LocalVolume& volume, std::uint64_t token,
                                         ActivateRequest wanted) {
    Turnstile::Turn turn(volume.epoch_line());
    co_await turn.Wait();
    // The manager would refuse as well, but cannot say which process it is.
    const BootTime began = host_.reactor.Now();
    while (host_.locks.IsAlive(volume.record().holder().attachment())) {
      const std::uint64_t holder = volume.record().holder().attachment();
      if (host_.reactor.Now() - began >
          (host_.locks.IsDying(holder) ? kDyingHolderPatience : kHolderPatience)) {
        co_return Error(
            ErrorCode::kBusy,
            fmt::format("volume '{}' is in use by {} on host '{}'; stop that first, or "
                        "open the volume read-only",
                        volume.record().name(), host_.locks.Describe(holder), host_.name));
      }
      co_await host_.reactor.Sleep(kHolderRecheck);
    }
    agent_.SendHeartbeat();
    v1::AcquireWriterRequest request;
    request.set_id(volume.record().id());
    request.mutable_holder()->set_agent(host_.name);
    request.mutable_holder()->set_attachment(token);
    request.mutable_holder()->set_program(host_.locks.ProgramOf(token));
    request.set_tenure(wanted.tenure);
    request.set_resume(wanted.resume != 0);
    ARK_CO_ASSIGN(v1::VolumeAndMap acquired,
                  co_await host_.Call(manager_rpc::kAcquireWriter, request));
    volume.Update(acquired.volume());
    co_return acquired;
  }

  Task<Result<AgentMessage>> AnswerWriter(AgentOp op, std::string_view body) {
    if (op != AgentOp::kRing && op != AgentOp::kMeter && op != AgentOp::kResize &&
        op != AgentOp::kDeactivate) {
      co_return Error(ErrorCode::kUnsupported, "the agent does not know this request");
    }
    if (!volume_ || !volume_->IsWriter(socket_)) {
      co_return Error(ErrorCode::kFenced, "this connection is not the volume's writer");
    }
    AgentMessage reply;
    if (op == AgentOp::kRing) {
      const auto named = DecodeBody<VersionRange>(body);
      ARK_CO_TRY(AgreeOnVersion("the ring", named ? named->head : VersionRange(), kRingVersions));
      ARK_CO_ASSIGN(reply.descriptor, volume_->NewRing(socket_));
      co_return reply;
    }
    if (op == AgentOp::kMeter) {
      ARK_CO_ASSIGN(reply.descriptor, volume_->NewMeter(socket_));
      co_return reply;
    }
    ARK_CO_ASSIGN(const auto argument, DecodeBody<std::uint64_t>(body));
    if (op == AgentOp::kDeactivate) {
      co_await Deactivate(argument.head != 0);
      co_return reply;
    }
    v1::ResizeVolumeRequest request;
    request.set_id(lease_.volume.value);
    request.set_size(argument.head);
    request.set_writer_epoch(lease_.epoch.value);
    ARK_CO_ASSIGN(const v1::VolumeRecord resized,
                  co_await host_.Call(manager_rpc::kResizeVolume, request));
    volume_->Update(resized);
    co_return reply;
  }

  // The lease goes back after the seal, so that a successor elsewhere finds the stores ready.
  Task<> Deactivate(bool finished) {
    const std::shared_ptr<Protector> protector = volume_->protector();
    if (protector) co_await protector->Close(bulk_ ? kBulkCloseLimit : kCloseLimit);
    volume_->Disconnect(socket_, finished);
    host_.locks.Remove(lease_.token);
    if (finished) agent_.Release(lease_);
    volume_.reset();
    written_.clear();
  }

  SocketServer& server_;
  Host& host_;
  Agent& agent_;
  SocketPeer peer_;
  std::shared_ptr<Allowance> allowance_;
  int strikes_ = 0;
  int descriptor_;  // The socket's.
  std::shared_ptr<LocalVolume> volume_;
  std::string written_;  // Its name when it was activated, which a revert gives to another.
  Lease lease_;
  bool bulk_ = false;
  std::size_t requests_ = 0;
  std::size_t changing_ = 0;
  Turnstile line_;
  AgentSocket socket_;
  TaskScope tasks_;
};

SocketServer::SocketServer(Host& host, Agent& agent, Fd listener, GrantTable grants)
    : host_(host),
      agent_(agent),
      listener_(std::move(listener)),
      gate_(host, agent, std::move(grants)),
      sweep_(host.reactor,
             [this] { sessions_.remove_if([](const Session& one) { return one.finished(); }); }),
      retry_(host.reactor, [this] { Accept(); }),
      review_(host.reactor, [this] { Review(); }),
      watch_(host.reactor, listener_.get(), [this](std::uint32_t) { Accept(); }) {
  agent_.OnDismissal([this] { Dismiss(); });
}

SocketServer::~SocketServer() = default;

// A writer that finds the agent gone stops filling its ring, keeps its later changes for the next
// agent, and connects anew. That succeeds, since the socket still listens, and so it closes the old
// connection: the sign that the ring is complete. The new one waits unaccepted until the exit.
void SocketServer::Dismiss() {
  dismissed_ = true;
  for (const Session& session : sessions_) session.HangUp();
}

void SocketServer::Accept() {
  if (dismissed_) return;
  for (int accepts = 0; accepts < kAcceptsPerTurn; ++accepts) {
    Fd accepted(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!accepted.valid()) {
      // Out of descriptors, most likely. The callers still waiting will cause no new edge.
      if (errno != EAGAIN) retry_.Start(50ms);
      return;
    }
    if (const Status admitted = Admit(accepted); !admitted) {
      gate_.NoteRefusal(admitted.error());
      RefuseConnection(std::move(accepted), admitted.error());
    }
  }
  retry_.Start(Duration(1));
}

Status SocketServer::Admit(Fd& connection) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0) {
    return Error::FromErrno(errno, "the agent cannot tell who has connected");
  }
  ARK_ASSIGN(SocketPeer peer, gate_.grants().Identify(credentials.uid, credentials.pid));
  const auto refuse = [](std::string_view who, std::size_t most) {
    return Error(ErrorCode::kBusy,
                 fmt::format("{} may have at most {} connections to the agent", who, most));
  };
  const std::size_t most = ConnectionsMax();
  if (sessions_.size() >= most) return refuse("this host's programs", most);
  std::shared_ptr<Allowance> allowance;
  if (const std::optional<Grant> grant = peer.trusted ? std::nullopt : gate_.grants().Find(peer)) {
    if (grant->kind != Grant::Kind::kUser && PeerHasEnded(connection.get())) {
      return Error(ErrorCode::kDenied, fmt::format("process {} has ended", peer.pid));
    }
    std::size_t all = 0;
    for (const auto& [holder, each] : allowances_) all += each.use_count() - 1;
    if (all >= most / 2) return refuse("the holders of grants", most / 2);
    std::shared_ptr<Allowance>& own = allowances_[grant->Describe()];
    if (!own) own = std::make_shared<Allowance>(host_.reactor);
    own->SetDisks(grant->disks.size());
    if (std::cmp_greater(own.use_count(), own->connections_max())) {
      return refuse(grant->Describe(), own->connections_max());
    }
    allowance = own;
    if (!review_.running()) review_.Start(kReviewInterval);
  }
  sessions_.emplace_back(*this, std::move(connection), std::move(peer), std::move(allowance));
  return {};
}

void SocketServer::Review() {
  for (Session& session : sessions_) session.Review();
  std::erase_if(allowances_, [](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->rested();
  });
  if (!allowances_.empty()) review_.Start(kReviewInterval);
}

}  // namespace ark
