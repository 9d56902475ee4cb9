#include "proto/admission.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "base/copy.h"
#include "base/log.h"
#include "proto/wire.h"

namespace ark {
namespace {

// Coroutines, the log's record, and the messages to replicas.
constexpr std::uint64_t kRequestOverheadBytes = 6 * kKiB;
// Reading ahead saves system calls, but a connection that must then wait keeps what it has read.
constexpr std::size_t kReadAheadBytes = 64 * kKiB;
constexpr std::size_t kKeepingMax = 8;
// This part of the guests' allowance is kept for small requests that find the rest taken.
constexpr std::uint64_t kReserveDivisor = 6;
constexpr std::uint64_t kSmallRequestBytes = 64 * kKiB;
// A stream does not tell when it has drained.
constexpr Duration kDrainCheckPeriod = 1ms;
// Counted in checks, so that a server that was itself frozen blames nobody. With the period above,
// it is well inside the patience of the callers that wait.
constexpr int kChecksUntilStuck = 500;
// What must move in that time. A byte now and then would otherwise hold the room for ever.
constexpr std::uint64_t kProgressBytes = 64 * kKiB;
// After this, a connection may have to give its place to a new one.
constexpr Duration kSilence = 2s;
// By then the caller has made a new connection, but the old one's end is behind unread requests.
constexpr int kChecksUntilGivenUp = 5000;

// Finds the frames in a stream of bytes.
struct Framing {
  MutableBytes MissingHeader() {
    return std::as_writable_bytes(std::span(&header, 1)).subspan(header_bytes);
  }
  // Takes what belongs to the header off `rest`, and returns whether it is now whole.
  bool TakeHeader(Bytes& rest) {
    const MutableBytes missing = MissingHeader();
    const std::size_t count = std::min(missing.size(), rest.size());
    CopyBytes(rest.first(count), missing.data());
    rest = rest.subspan(count);
    header_bytes += count;
    return count == missing.size();
  }
  void BeginBody() {
    header_bytes = 0;
    body_bytes = std::uint64_t{header.meta_bytes} + header.data_bytes;
  }

  FrameHeader header;
  std::size_t header_bytes = 0;
  std::uint64_t body_bytes = 0;  // Still to come.
};

// The header is not verified yet. If it lies, the channel closes before anything is allocated.
std::uint64_t CostOf(const FrameHeader& header) {
  // Buffers come in powers of two.
  const auto pooled = [](std::uint64_t bytes) {
    return std::bit_ceil(std::min(bytes, kFrameDataBytesMax));
  };
  std::uint64_t data = pooled(header.data_bytes);
  const bool partial = (header.offset | header.length) % kBlockBytes != 0;
  const std::uint64_t blocks = pooled(header.length + (partial ? 2 * kBlockBytes : 0));
  if (header.op == Op::kRead || (header.op == Op::kWrite && partial)) data += blocks;
  if (header.op == Op::kWriteIfAbsent) data += blocks;
  if (header.op == Op::kFetch || header.op == Op::kVerify || header.op == Op::kGetMap ||
      header.op == Op::kPointExtents) {
    data += kFrameDataBytesMax;
  }
  if (header.op == Op::kDescribe) data += pooled(header.length / kSectorBytes);
  if (header.op == Op::kListShards || header.op == Op::kListGroup) data += kFrameDataBytesMax / 4;
  return data + pooled(header.meta_bytes) + kRequestOverheadBytes;
}

}  // namespace

struct Admission::Shared {
  struct Waiter : Linked {};
  struct Allowance {
    bool HasRoomFor(std::uint64_t bytes) const { return held == 0 || held + bytes <= limit; }
    bool IsOpenTo(std::uint64_t bytes) const { return line.empty() && HasRoomFor(bytes); }

    std::size_t number;
    std::uint64_t limit;
    std::uint64_t held = 0;
    List<Waiter> line{};  // Of gates.
  };

  Shared(Loop& its_loop, const Allowances& allowances);
  Allowance& For(const FrameHeader& header) {
    // Greetings and pings count as a peer's: one of its requests may be behind them.
    if (header.op < Op::kRead || header.op > Op::kListShards) return peers;
    return header.op == Op::kWriteIfAbsent && header.writer_epoch == WriterEpoch() ? fills : guests;
  }
  bool AnyWaits() const;
  void LetIn();
  void Check();

  Loop& loop;
  Allowance guests;
  Allowance reserve;
  Allowance peers;
  Allowance fills;
  const std::array<Allowance*, 4> all{&guests, &reserve, &peers, &fills};
  // Gates that wait for their own requests to end. In a line, they would hold up the others.
  List<Waiter> over_share;
  std::size_t connections_max;
  Buffer read_ahead = Buffer::Allocate(kReadAheadBytes);
  std::size_t keeping = 0;  // Gates that keep a copy of part of that.
  BootTime next_complaint;
  std::vector<Gate*> gates;
  Deferred let_in;
  Timer check;
};

class Admission::Gate final : public Stream, private Stream::Receiver, public Shared::Waiter {
 public:
  Gate(Shared& shared, std::unique_ptr<Stream> inner)
      : shared_(shared),
        inner_(std::move(inner)),
        resume_(shared.loop, [this] { Resume(); }),
        heard_(shared.loop.Now()) {
    shared.gates.push_back(this);
  }
  ~Gate() override {
    std::erase(shared_.gates, this);
    for (const Claim& claim : claims_) claim.allowance->held -= claim.bytes;
    DropKept();
    shared_.let_in.Schedule();
  }

  void Start(Stream::Receiver& receiver) override {
    receiver_ = &receiver;
    inner_->Start(*this);
  }
  void SendCopy(Bytes bytes) override {
    NoteSent(bytes);
    if (inner_ != nullptr) inner_->SendCopy(bytes);
  }
  void Send(Buffer buffer) override {
    NoteSent(buffer.bytes());
    if (inner_ != nullptr) inner_->Send(std::move(buffer));
  }
  std::size_t unsent_bytes() const override {
    return inner_ != nullptr ? inner_->unsent_bytes() : 0;
  }
  void ResumeReceiving() override { resume_.Schedule(); }

  // For the first in line. It takes its room now, so that a busy connection cannot get there first.
  bool TryEnter(Shared::Allowance& allowance) {
    if (!allowance.HasRoomFor(CostOf(in_.header))) return false;
    unlink();
    Enter(allowance);
    resume_.Schedule();
    return true;
  }

  void RetryIfOverShare() {
    if (!over_share_ || !is_linked()) return;
    unlink();
    if (EnterOrWait()) resume_.Schedule();
  }

  // Gives back the room of the replies that have left.
  void Release() {
    const std::uint64_t left = queued_bytes_ - unsent_bytes();
    std::erase_if(claims_, [this, left](const Claim& claim) {
      if (claim.reply_end > left) return false;
      claim.allowance->held -= claim.bytes;
      held_[claim.allowance->number] -= claim.bytes;
      return true;
    });
  }

  void CloseIfStuck() {
    const std::uint64_t moved = received_bytes_ + queued_bytes_ - unsent_bytes();
    const bool owing = unsent_bytes() > 0 || (in_.body_bytes > 0 && !paused_);
    const bool progressed = moved >= moved_at_check_ + (owing ? kProgressBytes : 1);
    stuck_checks_ = (owing || is_linked()) && !progressed ? stuck_checks_ + 1 : 0;
    if (stuck_checks_ == 0) moved_at_check_ = moved;
    if (stuck_checks_ < (owing ? kChecksUntilStuck : kChecksUntilGivenUp)) return;
    Drop(owing ? "it held memory that others were waiting for" : "it waited too long for memory");
  }

  // Never, if it is closed or waits for the server.
  BootTime SilentSince() const {
    const auto unanswered = std::ranges::count(claims_, UINT64_MAX, &Claim::reply_end);
    const bool waits = is_linked() || unanswered > (in_.body_bytes > 0 ? 1 : 0);
    return receiver_ == nullptr || waits ? BootTime::max() : heard_;
  }

  void Drop(const char* why) {
    OnClosed(Error(ErrorCode::kTimedOut, why));
    inner_.reset();
  }

 private:
  struct Claim {
    std::uint64_t request_id;
    Shared::Allowance* allowance;
    std::uint64_t bytes;
    std::uint64_t reply_end = UINT64_MAX;  // In the stream, once it is queued.
  };
  enum class Target : std::uint8_t { kReceiver, kReadAhead, kHeader };

  MutableBytes ReceiveSpace() override {
    if (!Pass()) return {};
    if (in_.body_bytes < kReadAheadBytes / 2 && shared_.keeping < kKeepingMax) {
      target_ = Target::kReadAhead;
      return shared_.read_ahead.bytes();
    }
    target_ = in_.body_bytes > 0 ? Target::kReceiver : Target::kHeader;
    return in_.body_bytes > 0 ? SpaceFor(in_.body_bytes) : in_.MissingHeader();
  }

  void OnReceived(std::size_t bytes) override {
    received_bytes_ += bytes;
    heard_ = shared_.loop.Now();
    if (target_ == Target::kReceiver) {
      in_.body_bytes -= bytes;
      receiver_->OnReceived(bytes);
      return;
    }
    if (target_ == Target::kHeader) in_.header_bytes += bytes;
    if (target_ == Target::kReadAhead) unread_ = shared_.read_ahead.bytes().first(bytes);
    Release();
    Pass();
    if (unread_.empty()) return;
    kept_ = Buffer::CopyOf(unread_);
    unread_ = kept_.bytes();
    ++shared_.keeping;
  }

  // Requests that were begun keep their room until the stream is destroyed, as they keep running.
  void OnClosed(const Error& why) override {
    unlink();
    in_.body_bytes = 0;
    if (receiver_ != nullptr) std::exchange(receiver_, nullptr)->OnClosed(why);
  }

  MutableBytes SpaceFor(std::uint64_t most) {
    const MutableBytes space = receiver_->ReceiveSpace();
    paused_ = space.empty();
    return space.first(std::min(space.size(), most));
  }

  // Takes off `bytes` what the receiver has room for.
  void Feed(Bytes& bytes) {
    while (!bytes.empty()) {
      const MutableBytes space = SpaceFor(bytes.size());
      if (space.empty()) return;
      CopyBytes(bytes.first(space.size()), space.data());
      bytes = bytes.subspan(space.size());
      receiver_->OnReceived(space.size());
    }
  }

  // Passes on what has been read, as far as it is admitted. Returns whether that was all of it.
  bool Pass() {
    while (receiver_ != nullptr && !is_linked()) {
      Feed(admitted_header_);
      if (!admitted_header_.empty()) break;
      if (in_.body_bytes > 0) {
        const std::size_t count = std::min(unread_.size(), in_.body_bytes);
        Bytes body = unread_.first(count);
        Feed(body);
        unread_ = unread_.subspan(count - body.size());
        in_.body_bytes -= count - body.size();
        if (!body.empty()) break;
      }
      if (in_.body_bytes > 0 || !in_.TakeHeader(unread_)) {
        DropKept();
        return true;
      }
      if (!EnterOrWait()) shared_.let_in.Schedule();
    }
    return false;
  }

  // Requests can wait long, on a dead replica for one, so no caller may hold more than half.
  bool IsWithinShare(const Shared::Allowance& allowance, std::uint64_t cost) const {
    const std::uint64_t held = held_[allowance.number];
    return held == 0 || held + cost <= allowance.limit / 2;
  }

  // Returns whether it entered.
  bool EnterOrWait() {
    const std::uint64_t cost = CostOf(in_.header);
    const bool small =
        std::max<std::uint64_t>(in_.header.length, in_.header.data_bytes) <= kSmallRequestBytes;
    Shared::Allowance* allowance = &shared_.For(in_.header);
    if (allowance == &shared_.guests && small && IsWithinShare(*allowance, cost) &&
        !allowance->IsOpenTo(cost)) {
      allowance = &shared_.reserve;
    }
    over_share_ = !IsWithinShare(*allowance, cost);
    if (!over_share_ && allowance->IsOpenTo(cost)) {
      Enter(*allowance);
      return true;
    }
    (over_share_ ? shared_.over_share : allowance->line).push_back(*this);
    return false;
  }

  void Enter(Shared::Allowance& allowance) {
    claims_.push_back({in_.header.request_id, &allowance, CostOf(in_.header)});
    allowance.held += claims_.back().bytes;
    held_[allowance.number] += claims_.back().bytes;
    if (unsent_bytes() == 0) stuck_checks_ = 0;
    admitted_header_ = BytesOf(in_.header);
    in_.BeginBody();
  }

  void Resume() {
    if (Pass()) inner_->ResumeReceiving();
  }

  void DropKept() {
    if (!std::exchange(kept_, {}).empty()) --shared_.keeping;
  }

  void NoteSent(Bytes rest) {
    const std::uint64_t end = queued_bytes_ += rest.size();
    while (!rest.empty()) {
      const std::size_t body = std::min(rest.size(), out_.body_bytes);
      out_.body_bytes -= body;
      rest = rest.subspan(body);
      if (!out_.TakeHeader(rest)) return;
      out_.BeginBody();
      const auto claim = std::ranges::find_if(claims_, [this](const Claim& each) {
        return each.request_id == out_.header.request_id && each.reply_end == UINT64_MAX;
      });
      if (claim != claims_.end()) claim->reply_end = end - rest.size() + out_.body_bytes;
      shared_.let_in.Schedule();
    }
  }

  Shared& shared_;
  std::unique_ptr<Stream> inner_;         // Null once it was stuck.
  Stream::Receiver* receiver_ = nullptr;  // Null once closed.
  bool paused_ = false;                   // By the receiver.
  Framing in_;
  Framing out_;
  Bytes admitted_header_;  // What the receiver has not had of it.
  Target target_ = Target::kHeader;
  Bytes unread_;
  Buffer kept_;  // Holds that while the gate waits.
  std::vector<Claim> claims_;
  std::array<std::uint64_t, 4> held_{};  // Their sum, for each allowance.
  bool over_share_ = false;              // Why it waits, if it does.
  std::uint64_t received_bytes_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t moved_at_check_ = 0;
  int stuck_checks_ = 0;
  Deferred resume_;
  BootTime heard_;
};

Admission::Shared::Shared(Loop& its_loop, const Allowances& allowances)
    : loop(its_loop),
      guests{0, allowances.guest_bytes - allowances.guest_bytes / kReserveDivisor},
      reserve{1, allowances.guest_bytes / kReserveDivisor},
      peers{2, allowances.peer_bytes},
      fills{3, allowances.fill_bytes},
      connections_max(allowances.connections),
      let_in(its_loop, [this] { LetIn(); }),
      check(its_loop, [this] { Check(); }) {}

bool Admission::Shared::AnyWaits() const {
  return !over_share.empty() ||
         std::ranges::any_of(all, [](const Allowance* each) { return !each->line.empty(); });
}

void Admission::Shared::LetIn() {
  if (!AnyWaits()) return;
  for (Gate* gate : gates) gate->Release();
  for (Gate* gate : gates) gate->RetryIfOverShare();
  for (Allowance* allowance : all) {
    while (!allowance->line.empty() &&
           static_cast<Gate&>(allowance->line.front()).TryEnter(*allowance)) {
    }
  }
  if (AnyWaits() && !check.running()) check.Start(kDrainCheckPeriod);
}

void Admission::Shared::Check() {
  for (Gate* gate : gates) gate->CloseIfStuck();
  LetIn();
}

Admission::Admission(Loop& loop, const Allowances& allowances)
    : shared_(std::make_unique<Shared>(loop, allowances)) {}

Admission::~Admission() = default;

std::unique_ptr<Stream> Admission::Wrap(std::unique_ptr<Stream> accepted) {
  if (shared_->gates.size() < shared_->connections_max) {
    return std::make_unique<Gate>(*shared_, std::move(accepted));
  }
  const BootTime now = shared_->loop.Now();
  Gate& quietest = *std::ranges::min(shared_->gates, {}, &Gate::SilentSince);
  if (quietest.SilentSince() <= now - kSilence) {
    quietest.Drop("it was silent, and a new connection needed its place");
    return std::make_unique<Gate>(*shared_, std::move(accepted));
  }
  if (now >= shared_->next_complaint) {
    shared_->next_complaint = now + 10s;
    Log(LogLevel::kWarning, "refusing connections: a thread serves at most {}",
        shared_->connections_max);
  }
  return nullptr;
}

}  // namespace ark
