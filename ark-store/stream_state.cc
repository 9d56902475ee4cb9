#include "ark-store/stream_state.h"

#include <fmt/core.h>

#include <algorithm>

#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr int kActivityBucketsMax = 1024;
constexpr std::int64_t kActivityBucketNanos = Duration(1s).count();
// An agent that restarts reads the same clock a little differently.
constexpr std::int64_t kStepMinNanos = Duration(1ms).count();

Error Refuse(const Cursor& cursor, const Record& record, std::string_view why) {
  const Stamp head = cursor.position.head;
  return {record.stamp.epoch < head.epoch ? ErrorCode::kFenced : ErrorCode::kStale,
          fmt::format("a record of kind {} at stamp {}.{} cannot follow stamp {}.{}: {}",
                      static_cast<int>(record.kind), record.stamp.epoch.value,
                      record.stamp.sequence, head.epoch.value, head.sequence, why)};
}

// Each of these gives the rule that the record breaks, or nothing.
std::string_view CheckChange(const StreamPosition& at, const Record& record) {
  const std::uint64_t step = record.kind == RecordKind::kSkip ? record.length : 1;
  if (at.sealed) return "the epoch is sealed";
  if (record.stamp.epoch != at.head.epoch || record.stamp <= at.head ||
      record.stamp.sequence - at.head.sequence != step) {
    return "changes are missing or repeated";
  }
  return {};
}

std::string_view CheckRule(const Cursor& cursor, const Record& record) {
  const StreamPosition& at = cursor.position;
  const bool inside = record.offset + record.length <= at.size;
  if (!IsKeptTime(NanosOf(record.time)) ||
      (record.kind == RecordKind::kClockStep &&
       !IsKeptTime(static_cast<std::int64_t>(record.offset)))) {
    return "its time is not from 1970 to 2160; set the writer's clock";
  }
  switch (record.kind) {
    case RecordKind::kWrite:
    case RecordKind::kZero:
      return inside ? CheckChange(at, record) : "it lies past the end of the volume";
    case RecordKind::kResize:
    case RecordKind::kSkip:
      return CheckChange(at, record);
    case RecordKind::kBegin:
      if (!at.sealed || at.head.epoch.value != record.offset) {
        return "the history does not end with the previous writer's seal";
      }
      if (record.stamp.epoch <= at.head.epoch || record.stamp.sequence != 0) {
        return "it does not start a new epoch";
      }
      return {};
    case RecordKind::kGap:
      if (record.stamp < at.head || record.stamp <= at.complete) return "it goes backwards";
      return {};
    case RecordKind::kCopy:
    case RecordKind::kCopyZero:
      if (!at.in_gap || record.stamp < cursor.gap_stamp || record.stamp > at.head) {
        return "a copy must lie inside a gap";
      }
      return inside ? "" : "it lies past the end of the volume";
    default:
      return record.stamp == at.head ? "" : "it is not at the head";
  }
}

void Step(Cursor& cursor, const Record& record) {
  StreamPosition& at = cursor.position;
  switch (record.kind) {
    case RecordKind::kGap:
      at.in_gap = true;
      cursor.gap_stamp = record.stamp;
      [[fallthrough]];
    case RecordKind::kBegin:
      at.sealed = false;
      [[fallthrough]];
    case RecordKind::kResize:
      at.size = record.length;
      break;
    case RecordKind::kSeal:
      at.sealed = true;
      break;
    case RecordKind::kValid:
      at.in_gap = false;
      break;
    default:
      break;
  }
  at.head = std::max(at.head, record.stamp);
  if (!at.in_gap) at.complete = at.head;
}

void StartRun(spb::StreamState& state, std::int64_t time, Stamp stamp) {
  spb::Run& run = *state.add_runs();
  run.set_from(time);
  run.set_to(time);
  Assign(run.mutable_first(), stamp);
  Assign(run.mutable_last(), stamp);
}

void AddGap(spb::StreamState& state, std::int64_t from, std::int64_t to, std::string reason) {
  spb::Gap& gap = *state.add_gaps();
  gap.set_from(from);
  gap.set_to(std::max(from, to));
  gap.set_reason(std::move(reason));
  *gap.mutable_after() = state.runs().rbegin()->last();
}

// `time` moved by `to` less `from`. It wraps, since a peer may send any numbers.
std::int64_t Shifted(std::int64_t time, std::uint64_t from, std::uint64_t to) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time) - from + to);
}

void NoteClock(spb::StreamState& state, const Record& record) {
  state.mutable_clock()->set_boot(record.offset);
  state.mutable_clock()->set_offset(static_cast<std::int64_t>(record.length));
}

void AddShown(spb::Gap& gap, std::int64_t from, std::int64_t to) {
  if (from >= to) return;
  spb::Stretch& shown = *gap.add_shown();
  shown.set_from(from);
  shown.set_to(to);
}

// The record of a clock step may be among those that were lost, so the clock after the gap is
// compared with that before it. A step may have come at any moment between.
void ExtendGap(spb::StreamState& state, const Record& record) {
  const std::int64_t time = NanosOf(record.time);
  spb::Gap& gap = *state.mutable_gaps()->rbegin();
  gap.set_to(std::max(gap.from(), time));
  gap.clear_shown();
  spb::Stretch& seen = *state.mutable_gap_times();
  seen.set_from(std::min(seen.from(), time));
  if (seen.to() > time) AddShown(gap, gap.from(), seen.to());
  seen.set_to(std::max(seen.to(), time));
  if (record.kind != RecordKind::kValid || record.offset == 0) {
    AddShown(gap, seen.from(), time);
    return;
  }
  const auto before = static_cast<std::uint64_t>(state.clock().offset());
  const std::int64_t step = Shifted(0, before, record.length);
  if (record.offset != state.clock().boot()) {
    // Another clock, which showed nothing before its host was booted.
    AddShown(gap, std::max(seen.from(), static_cast<std::int64_t>(record.length)), time);
  } else if (step >= -kStepMinNanos && step <= kStepMinNanos) {
    AddShown(gap, gap.from(), time);
  } else {
    AddShown(gap, gap.from(), Shifted(time, record.length, before));
    AddShown(gap, Shifted(gap.from(), before, record.length), time);
  }
}

void NoteSize(spb::StreamState& state, Stamp stamp, std::uint64_t size) {
  spb::Point& point = *state.add_sizes();
  Assign(point.mutable_stamp(), stamp);
  point.set_size(size);
}

// For a record that neither starts a gap nor lies in one. `head` is the stamp before it.
void ExtendRuns(spb::StreamState& state, Stamp head, const Record& record) {
  const std::int64_t time = NanosOf(record.time);
  spb::Run* run = &*state.mutable_runs()->rbegin();
  if (record.kind == RecordKind::kClockStep) {
    run->set_to(std::max(run->to(), static_cast<std::int64_t>(record.offset)));
    if (time > run->to()) AddGap(state, run->to(), time, "the clock was stepped forward");
    StartRun(state, time, head);
    state.mutable_clock()->set_offset(
        Shifted(state.clock().offset(), record.offset, static_cast<std::uint64_t>(time)));
    return;
  }
  if (record.kind == RecordKind::kTick || record.kind == RecordKind::kMark)
    NoteClock(state, record);
  // The run did not end by the clock that dated this.
  if (time < run->to() && record.kind != RecordKind::kSeal) state.clear_clock();
  if (IsChange(record.kind) && time < run->to()) {
    StartRun(state, time, record.stamp);
    return;
  }
  run->set_to(std::max(run->to(), time));
  Assign(run->mutable_last(), record.stamp);
}

// Text from a peer, fit for a terminal and for a protobuf string.
std::string ReasonOf(const Batch& batch, Bytes bytes, std::size_t index) {
  std::string reason = RecordData(batch, bytes, index).value_or("");
  std::ranges::replace_if(reason, [](char c) { return c < ' ' || c > '~'; }, '?');
  return reason.empty() ? "changes did not reach this store" : reason;
}

// Joins neighbours evenly, so that the series stays short however long the history is.
void Coarsen(spb::StreamState& state) {
  auto& buckets = *state.mutable_activity();
  int kept = 0;
  const std::int64_t span = std::abs(buckets.rbegin()->to() - buckets.begin()->from());
  const std::int64_t width = std::max(span / (kActivityBucketsMax / 4), 2 * kActivityBucketNanos);
  for (int i = 1; i < buckets.size(); ++i) {
    spb::Activity& last = buckets[kept];
    const spb::Activity& next = buckets[i];
    if (next.from() >= last.from() && next.to() - last.from() <= width) {
      last.set_to(next.to());
      last.set_written_bytes(last.written_bytes() + next.written_bytes());
      last.set_stored_bytes(last.stored_bytes() + next.stored_bytes());
    } else {
      buckets.SwapElements(++kept, i);
    }
  }
  buckets.DeleteSubrange(kept + 1, buckets.size() - kept - 1);
  // Clock steps can defeat the joining.
  buckets.DeleteSubrange(0, std::max(0, buckets.size() - kActivityBucketsMax * 3 / 4));
}

void NoteActivity(spb::StreamState& state, const Batch& batch) {
  std::uint64_t data_bytes = 0;
  for (const Record& record : batch.records) data_bytes += record.data_bytes;
  for (const Record& record : batch.records) {
    if (record.kind != RecordKind::kWrite) continue;
    const std::int64_t time = NanosOf(record.time);
    auto& buckets = *state.mutable_activity();
    if (buckets.empty() || time < buckets.rbegin()->from() || time >= buckets.rbegin()->to()) {
      if (buckets.size() >= kActivityBucketsMax) Coarsen(state);
      buckets.Add()->set_from(time - time % kActivityBucketNanos);
      buckets.rbegin()->set_to(buckets.rbegin()->from() + kActivityBucketNanos);
    }
    spb::Activity& bucket = *buckets.rbegin();
    bucket.set_written_bytes(bucket.written_bytes() + record.length);
    bucket.set_stored_bytes(bucket.stored_bytes() +
                            record.length * batch.header.payload_bytes / data_bytes);
  }
}

}  // namespace

bool IsChange(RecordKind kind) { return kind <= RecordKind::kBegin; }

bool HasOnlyTicks(const Batch& batch) {
  return batch.resume.empty() && std::ranges::all_of(batch.records, [](const Record& record) {
           return record.kind == RecordKind::kTick;
         });
}

bool HasGap(const Batch& batch) {
  return std::ranges::find(batch.records, RecordKind::kGap, &Record::kind) != batch.records.end();
}

Cursor CursorOf(const spb::StreamState& state) {
  return {FromMessage(state.position()), FromMessage(state.gap_stamp())};
}

Status Advance(Cursor& cursor, const Batch& batch) {
  for (const Record& record : batch.records) {
    const std::string_view broken = CheckRule(cursor, record);
    if (!broken.empty()) return Refuse(cursor, record, broken);
    Step(cursor, record);
  }
  return {};
}

BreakCount::BreakCount(const spb::StreamState& state)
    : count_(static_cast<std::size_t>(state.runs_size() + state.gaps_size() + state.sizes_size())),
      time_(WallTimeOf(state.runs().rbegin()->to())) {}

Status BreakCount::Add(const Batch& batch) {
  using enum RecordKind;
  const std::size_t before = count_;
  for (const Record& record : batch.records) {
    const RecordKind kind = record.kind;
    if (kind == kCopy || kind == kCopyZero) continue;
    const bool starts_run =
        kind == kClockStep || kind == kValid || (IsChange(kind) && record.time < time_);
    if (starts_run) ++count_;
    if (kind == kClockStep || kind == kGap) ++count_;
    if (kind == kResize || kind == kBegin || kind == kGap) ++count_;
    time_ = starts_run ? record.time : std::max(time_, record.time);
  }
  if (count_ == before || count_ <= kMax) return {};
  return Error(ErrorCode::kNoSpace,
               fmt::format("a history holds at most {} gaps, resizes and steps of the clock; it "
                           "goes on when older ones expire",
                           kMax));
}

spb::StreamState NewStreamState(WallTime created, std::uint64_t size) {
  spb::StreamState state;
  *state.mutable_position() =
      ToMessage(StreamPosition{.sealed = true, .size = size, .time = created});
  StartRun(state, NanosOf(created), {});
  NoteSize(state, {}, size);
  return state;
}

void Apply(spb::StreamState& state, const Batch& batch, Bytes bytes) {
  Cursor cursor = CursorOf(state);
  StreamPosition& at = cursor.position;
  for (std::size_t i = 0; i < batch.records.size(); ++i) {
    const Record& record = batch.records[i];
    const std::int64_t time = NanosOf(record.time);
    const Stamp head = at.head;
    const std::uint64_t size = at.size;
    const bool was_in_gap = at.in_gap;
    Step(cursor, record);
    if (at.size != size) NoteSize(state, record.stamp, at.size);
    if (!was_in_gap && !at.in_gap) {
      ExtendRuns(state, head, record);
    } else if (record.kind != RecordKind::kCopy && record.kind != RecordKind::kCopyZero) {
      if (!was_in_gap) {
        const std::int64_t from = state.runs().rbegin()->to();
        state.mutable_gap_times()->set_from(from);
        state.mutable_gap_times()->set_to(from);
        AddGap(state, from, time, ReasonOf(batch, bytes, i));
      }
      ExtendGap(state, record);
      if (at.in_gap) continue;
      StartRun(state, time, at.head);
      NoteClock(state, record);
    }
  }
  NoteActivity(state, batch);
  if (!HasOnlyTicks(batch)) ++at.serial;
  if (!batch.resume.empty()) at.resume = batch.resume;
  at.time = WallTimeOf(state.runs().rbegin()->to());
  *state.mutable_position() = ToMessage(at);
  Assign(state.mutable_gap_stamp(), cursor.gap_stamp);
}

std::uint64_t SizeAt(const spb::StreamState& state, Stamp stamp) {
  std::uint64_t size = 0;
  for (const spb::Point& point : state.sizes()) {
    if (FromMessage(point.stamp()) <= stamp) size = point.size();
  }
  return size;
}

}  // namespace ark
