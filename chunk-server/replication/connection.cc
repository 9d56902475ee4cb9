#include "chunk-server/replication/connection.h"

#include "base/codec.h"
#include "base/log.h"
#include "proto/access/tls_stream.h"

namespace ark {
namespace {

constexpr std::size_t kRequestsMax = 1024;
// Keeps a device busy with large requests; more would only queue.
constexpr std::uint64_t kBytesMax = 16 * kMiB;
constexpr Duration kHelloLimit = 10s;
// A stream does not tell when it has drained.
constexpr Duration kDrainCheckPeriod = 1ms;
constexpr Duration kDrainCheckPeriodIdle = 10ms;

}  // namespace

// Carries a client's frames, unchanged, to a server that it cannot reach itself. The session is
// still the client's own, so a late frame is refused just as on a direct connection. The
// other server takes them for this one's, so only what the visitor may ask is passed on.
class Connection::Relay final : public Channel::Handler {
 public:
  Relay(Connection& owner, const std::string& address)
      : upstream(ConnectWith(owner.context_.loop, owner.context_.network, address,
                             OwnPass(owner.visitor_.encrypted())),
                 *this, kReplyMetaBytesMax),
        owner_(owner) {}

  Channel upstream;

 private:
  void OnFrame(Frame frame) override {
    owner_.channel_.Send(frame.header, frame.meta.bytes(), frame.data);
    owner_.StartWaiting();
  }
  void OnClosed(const Error& why) override { owner_.OnClosed(why); }

  Connection& owner_;
};

Connection::Connection(Context& context, std::unique_ptr<Stream> stream, Visitor visitor,
                       const Service& service, Deferred& reap)
    : context_(context),
      visitor_(std::move(visitor)),
      service_(service),
      reap_(reap),
      timer_(context.loop,
             [this] {
               if (!session_) OnClosed(Error(ErrorCode::kTimedOut, "no hello came"));
               StartWaiting();
             }),
      linger_(context.loop, [this] { reap_.Schedule(); }),
      channel_(std::move(stream), *this, kRequestMetaBytesMax) {
  timer_.Start(kHelloLimit);
}

Connection::~Connection() = default;

// Only clients number their sessions.
std::optional<TransportUse> Connection::Transport() const {
  if (closed_ || !session_ || relay_ != nullptr) return std::nullopt;
  if (*session_ == 0 && !replicates_ && !noted_) return std::nullopt;
  TransportUse use = noted_ ? *noted_
                            : TransportUse{.transport = "tcp",
                                           .reason = "the caller's host is not set up for RDMA",
                                           .connections = 1};
  use.replication = *session_ == 0;
  return use;
}

void Connection::OnFrame(Frame frame) {
  if (closed_) return;
  if (const Status standing = visitor_.CheckStanding(); !standing) return Refuse(standing.error());
  if (!session_) {
    if (const Status greeted = Greet(frame); !greeted) Refuse(greeted.error());
    return;
  }
  if (frame.header.op == Op::kShowTicket) {
    const Status shown = visitor_.Show(frame);
    channel_.Reply(frame.header, shown ? Result<Frame>(Frame()) : shown.error());
  } else if (const Status allowed = visitor_.CheckRequest(frame.header); !allowed) {
    channel_.Reply(frame.header, allowed.error());
  } else if (relay_ != nullptr) {
    relay_->upstream.Send(frame.header, frame.meta.bytes(), frame.data);
  } else if (waiting_.empty() && !Saturated()) {
    tasks_.Spawn(Serve(std::move(frame)));
  } else {
    waiting_.push_back(std::move(frame));
  }
  StartWaiting();
}

void Connection::Refuse(const Error& why) {
  channel_.Reply({}, why);
  OnClosed(why);
}

Status Connection::Greet(const Frame& frame) {
  Hello self{.cluster = context_.self.cluster, .server = context_.self.server};
  const Server* wanted = nullptr;
  if (const auto hello = frame.MetaAs<Hello>();
      hello && (frame.header.flags & kFlagRelay) != 0 && context_.state != nullptr) {
    wanted = context_.state->map->FindServer(hello->server);
    if (wanted != nullptr) self.server = wanted->id;
  }
  ARK_ASSIGN(const Hello hello, AcceptHello(frame, self));
  session_ = hello.session;
  noted_ = DecodeTransportNote(AsText(frame.meta.bytes().subspan(sizeof hello)));
  timer_.Stop();
  if (wanted == nullptr) {
    channel_.Reply(frame.header, FrameOf(BytesOf(self)));
    return {};
  }
  relay_ = std::make_unique<Relay>(*this, wanted->address);
  relay_->upstream.Send({.op = Op::kHello, .request_id = frame.header.request_id}, BytesOf(hello));
  return {};
}

void Connection::OnClosed(const Error& why) {
  if (std::exchange(closed_, true)) return;
  Log(why.code() == ErrorCode::kUnavailable ? LogLevel::kDebug : LogLevel::kInfo,
      "closed a connection: {}", why.message());
  waiting_.clear();
  if (finished()) linger_.Schedule();
}

bool Connection::Saturated() const {
  const std::uint64_t relayed = relay_ != nullptr ? relay_->upstream.unsent_bytes() : 0;
  return requests_ >= kRequestsMax ||
         request_bytes_ + channel_.unsent_bytes() + relayed >= kBytesMax;
}

void Connection::StartWaiting() {
  // A request that finishes at once would otherwise start the next from inside this loop.
  if (closed_ || std::exchange(starting_, true)) return;
  while (!waiting_.empty() && !Saturated()) {
    Frame next = std::move(waiting_.front());
    waiting_.pop_front();
    tasks_.Spawn(Serve(std::move(next)));
  }
  starting_ = false;
  const bool saturated = Saturated();
  channel_.SetPaused(saturated);
  if (relay_ != nullptr) relay_->upstream.SetPaused(channel_.unsent_bytes() >= kBytesMax);
  if (saturated && !timer_.running()) {
    timer_.Start(requests_ > 0 ? kDrainCheckPeriod : kDrainCheckPeriodIdle);
  }
}

Task<> Connection::Serve(Frame request) {
  const FrameHeader header = request.header;
  // What the request holds, or its reply will.
  std::uint64_t bytes = request.data.size() + request.meta.size();
  if (header.op == Op::kRead) bytes += std::min<std::uint64_t>(header.length, kFrameDataBytesMax);
  if (header.op == Op::kFetch || header.op == Op::kVerify) bytes += kFrameDataBytesMax;
  replicates_ = replicates_ || (header.op >= Op::kPeer && header.op <= Op::kRemove);
  ++requests_;
  request_bytes_ += bytes;
  const Task<Result<Frame>> work = service_(std::move(request), *session_);
  const Result<Frame> reply = co_await work;
  --requests_;
  request_bytes_ -= bytes;
  if (!closed_) channel_.Reply(header, reply);
  if (finished()) reap_.Schedule();
  StartWaiting();
}

}  // namespace ark
