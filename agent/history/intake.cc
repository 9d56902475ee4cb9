#include "agent/history/intake.h"

#include <algorithm>

#include "base/log.h"

namespace ark {
namespace {

constexpr Duration kPollInterval = 10ms;
// Each batch costs every store a flush; its age adds to that of the newest point.
constexpr Duration kBatchAgeMax = 200ms;

const char* ReasonFor(RingKind kind) {
  if (kind == RingKind::kOverflowed) return "the agent did not keep up with the writer";
  if (kind == RingKind::kFailed) return "a write failed";
  return "the writer, the agent or protection stopped with changes unsent";
}

}  // namespace

Intake::Intake(Loop& loop, WallClock& wall, Feed& feed, WriterEpoch epoch, RingMemory ring,
               Hooks hooks)
    : loop_(loop),
      wall_(wall),
      feed_(feed),
      epoch_(epoch),
      ring_(std::move(ring)),
      hooks_(std::move(hooks)),
      batch_(feed.lanes()),
      poll_(loop, [this] { Poll(); }) {
  wall_.Sample();
  era_ = wall_.era();
  ring_.Sleep();
}

void Intake::Wake() {
  if (!poll_.running()) Poll();
}

void Intake::Poll() {
  const bool busy = hooks_.paused() || Drain();
  if (loop_.Now() - batch_opened_ >= kBatchAgeMax) CloseBatch();
  if (!failure_ && (busy || !batch_.empty() || !ring_.Sleep())) poll_.Start(kPollInterval);
}

bool Intake::Drain() {
  if (failure_) return false;
  const BootTime before = loop_.Now();
  const std::optional<BootTime> withheld = ring_.Look();
  const BootTime now = wall_.Sample();
  bool any = false;
  for (Buffer payload;; any = true) {
    const Result<std::optional<RingRecord>> record = ring_.Next(payload);
    if (!record) {
      Log(LogLevel::kWarning, "ignoring a writer's ring: {}", record.error().message());
      failure_ = record.error();
      CloseBatch();
      return any;
    }
    if (!*record) break;
    Take(**record, payload.bytes(), now);
  }
  withheld_ = withheld || !place_;
  if (place_) {
    through_ = std::max(through_, withheld ? std::min(before, *withheld - Duration(1)) : before);
  }
  return any;
}

void Intake::Take(const RingRecord& record, Bytes payload, BootTime now) {
  // A writer may read the clock just before the ring is looked at, and send just after. Any time
  // up to the acknowledgement is as true, so the record takes the first that is still free.
  through_ = std::max(std::min(record.submitted(), now), through_ + Duration(1));
  if (record.kind == RingKind::kOverflowed || record.kind == RingKind::kFailed) {
    // A clock step would vouch for the last place until then, though changes since are missing.
    CloseBatch();
    place_.reset();
  }
  const WallTime time = WallTimeOf(through_);
  const Stamp stamp{epoch_, record.sequence};
  const Record change{
      .stamp = stamp, .time = time, .offset = record.offset, .length = record.length};
  const auto add = [&](RecordKind kind, std::uint64_t size) {
    Record typed = change;
    typed.kind = kind;
    place_ = Place{stamp, size, time};
    Add(typed, payload);
  };
  if (record.kind == RingKind::kWrite) {
    add(RecordKind::kWrite, place_->size);
  } else if (record.kind == RingKind::kZero) {
    add(RecordKind::kZero, place_->size);
  } else if (record.kind == RingKind::kResize) {
    add(RecordKind::kResize, record.length);
  } else {
    place_ = Place{stamp, record.length, time};
    feed_.Jump(*place_, ReasonFor(record.kind));
    hooks_.on_fed();
  }
}

WallTime Intake::WallTimeOf(BootTime time) {
  while (const WallClock::Era* next = wall_.Successor(era_, time)) {
    if (place_) {
      const WallTime from = std::max(era_.At(next->begins), place_->time);
      place_->time = next->At(next->begins);
      Add({.kind = RecordKind::kClockStep,
           .stamp = place_->stamp,
           .time = place_->time,
           .offset = static_cast<std::uint64_t>(from.time_since_epoch().count())});
    }
    era_ = *next;
  }
  return era_.At(time);
}

void Intake::Add(const Record& record, Bytes data) {
  if (batch_.empty()) batch_opened_ = loop_.Now();
  batch_.Add(record, data);
  if (batch_.full()) CloseBatch();
}

void Intake::CloseBatch() {
  if (batch_.empty()) return;
  feed_.Append(batch_.Finish(), *place_);
  hooks_.on_fed();
}

std::optional<WallTime> Intake::Flush(BootTime time) {
  Drain();
  if (!batch_.empty() && !poll_.running()) poll_.Start(kPollInterval);
  if (failure_ || !place_ || through_ < time) return std::nullopt;
  const WallTime now = WallTimeOf(through_);
  CloseBatch();
  return now;
}

bool Intake::Finish() {
  Drain();
  CloseBatch();
  return !failure_ && !withheld_;
}

}  // namespace ark
