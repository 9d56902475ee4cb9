#include "proto/caller.h"

#include "base/codec.h"
#include "proto/access/tls_stream.h"
#include "proto/access/visitor.h"

namespace ark {
namespace {

// Silence is counted in checks, not read off the clock, so that a caller that was itself frozen
// does not blame its peer.
constexpr int kChecksPerPatience = 4;
// Short of a whole frame, less than this is no sign of life. After a damaged length, the answers to
// pings would otherwise pass for the rest of a frame that never ends.
constexpr std::uint64_t kProgressBytesMin = 4096;
constexpr std::uint64_t kGreetingId = 1;  // Real ids have a serial in their top half.
// If a ticket is refused, so are the calls that need it, and they tell.
constexpr std::uint64_t kUnheededId = 2;

Error ErrorOf(const Frame& reply) {
  return {static_cast<ErrorCode>(reply.header.status),
          std::string(reinterpret_cast<const char*>(reply.meta.data()), reply.meta.size())};
}

}  // namespace

struct Caller::Pending {
  explicit Pending(Caller& owner) : caller(&owner), done(owner.loop_) {
    if (owner.free_slots_.empty()) {
      owner.free_slots_.push_back(static_cast<std::uint32_t>(owner.slots_.size()));
      owner.slots_.push_back(nullptr);
    }
    const std::uint32_t slot = owner.free_slots_.back();
    owner.free_slots_.pop_back();
    owner.slots_[slot] = this;
    if (++owner.serial_ == 0) ++owner.serial_;
    id = std::uint64_t{owner.serial_} << 32 | slot;
  }
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() { Leave(); }

  void Leave() {
    if (caller == nullptr) return;
    const auto slot = static_cast<std::uint32_t>(id);
    caller->slots_[slot] = nullptr;
    std::exchange(caller, nullptr)->free_slots_.push_back(slot);
  }
  void Finish(Result<Frame> result) {
    reply = std::move(result);
    Leave();
    done.WakeAll();
  }

  Caller* caller;
  std::uint64_t id;
  Result<Frame> reply;
  WaitQueue done;
};

Caller::Caller(Loop& loop, Network& network, const std::string& address, const Hello& hello,
               Duration patience, const Pass& pass, std::uint8_t hello_flags,
               std::string_view hello_note)
    : loop_(loop),
      address_(address),
      patience_(patience),
      secret_(pass.ticket ? pass.ticket->secret : Secret()),
      liveness_(loop, [this] { CheckLiveness(); }),
      hang_up_(loop, [this] { channel_.reset(); }) {
  Channel::Handler& handler = *this;
  channel_.emplace(ConnectWith(loop, network, address, pass), handler, kReplyMetaBytesMax);
  const std::string meta = std::string(AsText(BytesOf(hello))).append(hello_note);
  channel_->Send({.op = Op::kHello, .flags = hello_flags, .request_id = kGreetingId},
                 AsBytes(meta));
}

Caller::~Caller() { Close(Error(ErrorCode::kUnavailable, "the connection was given up")); }

Task<Result<Frame>> Caller::Call(FrameHeader header, Bytes meta, const Buffer& data) {
  if (failure_) co_return *failure_;
  Pending pending(*this);
  header.request_id = pending.id;
  channel_->Send(header, meta, data);
  if (!liveness_.running()) liveness_.Start(patience_ / kChecksPerPatience);
  co_await pending.done.Wait();
  co_return std::move(pending.reply);
}

std::string Caller::cause() const {
  return failure_ ? failure_->message().substr(address_.size() + 2) : "";
}

void Caller::Show(const Ticket& ticket) {
  if (failure_ || shown_.contains(ticket.claim.narrowing.nonce)) return;
  if (shown_.size() >= Visitor::kShownMax) ForgetShown();
  shown_.insert(ticket.claim.narrowing.nonce);
  const ShownTicket shown = ShowTicket(ticket, secret_);
  channel_->Send({.op = Op::kShowTicket, .request_id = kUnheededId}, BytesOf(shown));
}

void Caller::Close(const Error& why) {
  if (failure_) return;
  refused_ = why.code() == ErrorCode::kDenied;
  failure_.emplace(ErrorCode::kUnavailable, address_ + ": " + why.message());
  for (Pending* pending : slots_) {
    if (pending != nullptr) pending->Finish(*failure_);
  }
  liveness_.Stop();
  hang_up_.Schedule();
}

void Caller::OnFrame(Frame frame) {
  got_frame_ = true;
  const std::uint64_t id = frame.header.request_id;
  if (id <= kGreetingId) {
    if (frame.header.status != 0) Close(ErrorOf(frame));
    greeted_ = greeted_ || frame.header.status == 0;
    return;
  }
  // A cancelled call has left its slot, and its reply is dropped.
  const auto slot = static_cast<std::uint32_t>(id);
  Pending* pending = slot < slots_.size() ? slots_[slot] : nullptr;
  if (pending == nullptr || pending->id != id) return;
  if (frame.header.status != 0) {
    pending->Finish(ErrorOf(frame));
  } else {
    pending->Finish(std::move(frame));
  }
}

void Caller::CheckLiveness() {
  const std::uint64_t received = channel_->received_bytes();
  const bool idle = free_slots_.size() == slots_.size();
  const std::uint64_t new_bytes = received - std::exchange(bytes_at_last_check_, received);
  const bool heard = std::exchange(got_frame_, false) || new_bytes >= kProgressBytesMin;
  silent_checks_ = heard || idle ? 0 : silent_checks_ + 1;
  if (silent_checks_ >= kChecksPerPatience) {
    Close(Error(ErrorCode::kTimedOut, "the peer does not answer"));
    return;
  }
  if (silent_checks_ == 1) channel_->Send({.op = Op::kPing, .request_id = kGreetingId});
  if (!idle) liveness_.Start(patience_ / kChecksPerPatience);
}

}  // namespace ark
