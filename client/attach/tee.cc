#include "client/attach/tee.h"

#include <algorithm>

#include "proto/agent/messages.h"

namespace ark {
namespace {

constexpr Duration kRetryDelay = 2ms;
// For a reader that seems to have stopped.
constexpr Duration kSlowRetryDelay = 50ms;
// A ring that carries little in this time gives its pages back, so that quiet volumes cost little.
constexpr Duration kTrimInterval = 10s;
constexpr std::uint64_t kChangeOverheadBytes = 128;

}  // namespace

// One change between its submission and its end, which may be the cancelling of its task.
class Tee::Running {
 public:
  Running(Tee& tee, RingKind kind, ByteRange range, ByteRange touched, const Buffer& data = {})
      : tee_(&tee), stamp_{tee.options_.epoch, tee.Submit(kind, range, touched, data)} {}
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() {
    if (tee_ != nullptr) tee_->Finish(stamp_.sequence, Error(ErrorCode::kTimedOut, "cancelled"));
  }

  Stamp stamp() const { return stamp_; }
  Status End(Status outcome) {
    std::exchange(tee_, nullptr)->Finish(stamp_.sequence, outcome);
    return outcome;
  }

 private:
  Tee* tee_;
  Stamp stamp_;
};

Tee::Tee(Loop& loop, BlockDevice& device, TeeOptions options)
    : loop_(loop),
      device_(device),
      options_(std::move(options)),
      start_{.kind = RingKind::kStart,
             .submitted_ns = loop.Now().time_since_epoch().count(),
             .length = device.size()},
      progress_(loop),
      retry_(loop, [this] { Publish(); }),
      trim_(loop, [this] { TrimRing(); }) {}

Task<Status> Tee::Write(std::uint64_t offset, Buffer data) {
  if (data.size() <= kChangeBytesMax) return WriteOne(offset, std::move(data));
  return WriteInPieces(offset, std::move(data));
}

Task<Status> Tee::WriteOne(std::uint64_t offset, Buffer data) {
  const ByteRange range{offset, data.size()};
  Running change(*this, RingKind::kWrite, range, range, data);
  Status outcome = co_await device_.Write(offset, std::move(data), change.stamp());
  co_return change.End(std::move(outcome));
}

Task<Status> Tee::WriteInPieces(std::uint64_t offset, Buffer data) {
  std::vector<Task<Status>> pieces;
  for (std::uint64_t done = 0; done < data.size();) {
    const std::uint64_t length =
        std::min(data.size() - done, kChangeBytesMax - (offset + done) % kChangeBytesMax);
    pieces.push_back(WriteOne(offset + done, data.Slice(done, length)));
    done += length;
  }
  Status outcome;
  for (const Task<Status>& piece : pieces) {
    Status status = co_await piece;
    if (outcome) outcome = std::move(status);
  }
  co_return outcome;
}

Task<Status> Tee::Zero(ByteRange range) {
  Running change(*this, RingKind::kZero, range, range);
  Status outcome = co_await device_.Zero(range, change.stamp());
  co_return change.End(std::move(outcome));
}

// The recorded size is never below the device's while the bytes between them hold data: a crash
// at any step leaves nothing for a later grow to uncover, and no write beyond the recorded end.
Task<Status> Tee::Resize(std::uint64_t size, std::function<Task<Status>(std::uint64_t)> record) {
  const std::uint64_t old_size = device_.size();
  const ByteRange cut{size, old_size - std::min(size, old_size)};
  // Better to learn that the control plane is away before anything is destroyed.
  if (cut.length > 0) ARK_CO_TRY(co_await record(old_size));
  Running change(*this, RingKind::kResize, {0, size}, cut);
  Status outcome;
  if (cut.length == 0) outcome = co_await record(size);
  if (outcome) outcome = co_await device_.Resize(size, change.stamp());
  if (outcome && cut.length > 0) outcome = co_await record(size);
  co_return change.End(std::move(outcome));
}

std::uint64_t Tee::Submit(RingKind kind, ByteRange range, ByteRange touched, const Buffer& data) {
  ++last_sequence_;
  ++running_;
  last_submitted_ = loop_.Now();
  if (backlog_.full()) backlog_.set_capacity(2 * backlog_.size() + 64);
  backlog_.push_back({.record = {.kind = kind,
                                 .sequence = last_sequence_,
                                 .submitted_ns = last_submitted_.time_since_epoch().count(),
                                 .offset = range.offset,
                                 .length = range.length},
                      .data = data});
  if (protect_) {
    // Once it may grow no more, the oldest place is overwritten.
    if (recent_.full() && recent_.size() < kRememberedChangesMax) {
      recent_.set_capacity(std::min<std::size_t>(2 * recent_.size() + 64, kRememberedChangesMax));
    }
    recent_.push_back(touched);
  }
  if (!protect_ || dropping_ || in_doubt_) LoseAll(RingKind::kOverflowed);
  if (backlog_.size() <= 1) ShowWithheld();
  return last_sequence_;
}

void Tee::Finish(std::uint64_t sequence, const Status& outcome) {
  if (outcome.Is(ErrorCode::kTimedOut) || outcome.Is(ErrorCode::kFenced)) in_doubt_ = true;
  if (!outcome) LoseAll(RingKind::kFailed);
  if (loss_ && sequence <= loss_->record.sequence) {
    --loss_->running;
    if (sequence == last_sequence_) loss_->record.length = device_.size();
  } else {
    Change& change = backlog_[sequence - backlog_.front().record.sequence];
    change.finished = true;
    backlog_bytes_ += change.data.size() + kChangeOverheadBytes;
  }
  if (!congested()) Publish();
  if (backlog_bytes_ > options_.backlog_bytes_max) {
    dropping_ = congested() || !ring_;
    LoseAll(RingKind::kOverflowed);
    if (!congested()) Publish();
  }
  if (--running_ == 0) progress_.WakeAll();
}

void Tee::LoseAll(RingKind why) {
  if (backlog_.empty()) return;
  if (!loss_) loss_ = Loss{.record = {.kind = why}, .since = backlog_.front().record.submitted()};
  loss_->record.sequence = last_sequence_;
  loss_->record.submitted_ns = last_submitted_.time_since_epoch().count();
  loss_->record.length = device_.size();
  loss_->running +=
      static_cast<std::size_t>(std::ranges::count(backlog_, false, &Change::finished));
  backlog_.clear();
  backlog_bytes_ = 0;
}

void Tee::Publish() {
  if (!ring_) return;
  const std::uint64_t before = ring_->pushed_bytes();
  const bool has_room = PushFinished();
  const bool pushed = ring_->pushed_bytes() != before;
  if (pushed) {
    ShowWithheld();
    if (ring_->TakeDoorbell()) options_.ring_doorbell();
    if (!trim_.running()) trim_.Start(kTrimInterval);
  }
  if (has_room) {
    if (last_pushed_ != BootTime()) progress_.WakeAll();
    last_pushed_ = {};
    return;
  }
  if (pushed || last_pushed_ == BootTime()) last_pushed_ = loop_.Now();
  retry_.Start(loop_.Now() - last_pushed_ < 1s ? kRetryDelay : kSlowRetryDelay);
}

bool Tee::PushFinished() {
  if (dropping_ && !ring_->IsEmpty()) return false;
  dropping_ = false;
  if (!started_ && !loss_) {
    if (!ring_->TryPush(start_)) return false;
    started_ = true;
  }
  if (loss_) {
    if (loss_->running > 0 || in_doubt_) return true;
    if (!started_) loss_->record.kind = RingKind::kStart;
    if (!ring_->TryPush(loss_->record)) return false;
    start_ = loss_->record;
    start_.kind = RingKind::kStart;
    started_ = true;
    loss_.reset();
  }
  for (; !backlog_.empty() && backlog_.front().finished; backlog_.pop_front()) {
    const Change& change = backlog_.front();
    if (!ring_->TryPush(change.record, change.data.bytes())) return false;
    backlog_bytes_ -= change.data.size() + kChangeOverheadBytes;
    start_.sequence = change.record.sequence;
    start_.submitted_ns = change.record.submitted_ns;
    if (change.record.kind == RingKind::kResize) start_.length = change.record.length;
  }
  return true;
}

void Tee::ShowWithheld() {
  if (!ring_) return;
  std::optional<BootTime> since;
  if (!backlog_.empty()) since = backlog_.front().record.submitted();
  if (loss_) since = loss_->since;
  ring_->SetWithheld(since);
}

void Tee::TrimRing() {
  if (!ring_) return;
  const std::uint64_t carried =
      ring_->pushed_bytes() - std::exchange(pushed_at_trim_, ring_->pushed_bytes());
  if (carried > ring_->capacity() / 4 || !ring_->Trim()) trim_.Start(kTrimInterval);
}

void Tee::SetProtected(bool protect) {
  protect_ = protect;
  if (protect) return;
  AbandonRing();
  LoseAll(RingKind::kOverflowed);
  recent_.clear();
}

void Tee::AttachRing(RingMemory memory) {
  AbandonRing();
  ring_.emplace(std::move(memory));
  started_ = false;
  pushed_at_trim_ = 0;
  ShowWithheld();
  Publish();
}

void Tee::AbandonRing() {
  if (ring_) ring_->SetWithheld(BootTime());
  ring_.reset();
  retry_.Stop();
  last_pushed_ = {};
  progress_.WakeAll();
}

Result<std::vector<ByteRange>> Tee::ChangesAfter(std::uint64_t sequence) const {
  if (sequence > last_sequence_ || last_sequence_ - sequence > recent_.size()) {
    return Error(ErrorCode::kOutOfRange, "the writer does not remember that far back");
  }
  return std::vector(recent_.end() - static_cast<std::ptrdiff_t>(last_sequence_ - sequence),
                     recent_.end());
}

Task<> Tee::AwaitRoom(Duration patience) {
  while (congested() && loop_.Now() - last_pushed_ < patience) {
    co_await progress_.WaitFor(last_pushed_ + patience - loop_.Now());
  }
}

Task<> Tee::AwaitQuiet() {
  while (running_ > 0) co_await progress_.Wait();
}

}  // namespace ark
