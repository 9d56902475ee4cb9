// The part of VolumeHistory that takes new records.

#include <fmt/core.h>

#include <algorithm>

#include "ark-store/volume_history.h"
#include "base/codec.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

// Bounds the memory of an open segment's index, at about 7 MiB.
constexpr std::size_t kSegmentItemsMax = 128 * kKiB;
constexpr std::uint64_t kAppendBytesMax = 64 * kMiB;
// Batches, records and pieces. They compress so well that the bytes alone bound nothing.
constexpr std::uint64_t kAppendItemsMax = kMiB;

std::string TickBatch(Stamp head, WallTime time, const spb::ClockState& clock) {
  BatchBuilder builder;
  builder.Add(
      {RecordKind::kTick, head, time, clock.boot(), static_cast<std::uint64_t>(clock.offset())});
  return builder.Finish();
}

ParsedBatch ParseOwn(const std::string& bytes) {
  return {*ParseBatch(AsBytes(bytes)), AsBytes(bytes)};
}

Result<std::vector<ParsedBatch>> ParseAll(std::span<const std::string> batches) {
  std::vector<ParsedBatch> parsed;
  std::uint64_t total = 0;
  std::uint64_t items = 0;
  for (const std::string& bytes : batches) {
    ARK_ASSIGN(const BatchHeader header, ParseBatchHeader(AsBytes(bytes)));
    items += 1 + header.records + header.pieces;
    if (items > kAppendItemsMax) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("an append has at most {} records and pieces", kAppendItemsMax));
    }
  }
  for (const std::string& bytes : batches) {
    ARK_ASSIGN(Batch batch, ParseBatch(AsBytes(bytes)));
    ARK_TRY(CheckPayload(batch, AsBytes(bytes)));
    total += bytes.size();
    if (batch.header.batch_bytes() != bytes.size() || total > kAppendBytesMax) {
      return Error(ErrorCode::kInvalid, "the append has stray bytes, or is too large");
    }
    if (!batch.records.empty() || !batch.resume.empty()) {
      parsed.push_back({std::move(batch), AsBytes(bytes)});
    }
  }
  return parsed;
}

// The headers hold the checksums of everything else.
std::string Identify(std::uint64_t serial, std::span<const ParsedBatch> batches) {
  Encoder out;
  out.Put(serial);
  for (const ParsedBatch& parsed : batches) out.Put(parsed.batch.header);
  return out.Take();
}

}  // namespace

Status VolumeHistory::OpenSegment() {
  const std::uint64_t number = manifest_.next_number();
  ARK_ASSIGN(Segment segment, Segment::Create(shelf_.folder(), TableName(key_, number), number));
  manifest_.set_next_number(number + 1);
  spb::Manifest next = Draft();
  next.set_open_segment(number);
  ARK_TRY(Commit(std::move(next)));
  segment_ = std::move(segment);
  return {};
}

Status VolumeHistory::CloseSegment(spb::Manifest& next) {
  if (!segment_) return {};
  if (segment_->index_items() > 0) {
    ARK_ASSIGN(*next.add_tables(), segment_->Close(FromMessage(state_.position().head())));
  }
  next.set_open_segment(0);
  *next.mutable_state() = state_;
  return {};
}

Status VolumeHistory::Write(std::vector<ParsedBatch> batches) {
  ARK_TRY(Settle());
  if (segment_ && (segment_->bytes() >= shelf_.segment_bytes() ||
                   segment_->index_items() >= kSegmentItemsMax)) {
    spb::Manifest next = Draft();
    ARK_TRY(CloseSegment(next));
    ARK_TRY(Commit(std::move(next)));
  }
  if (!segment_) ARK_TRY(OpenSegment());
  // Recovery must see the tick that the state has seen, or it could arrive at other runs.
  std::string tick;
  if (unsaved_tick_) {
    tick = TickBatch(FromMessage(state_.position().head()), *unsaved_tick_, state_.clock());
    batches.insert(batches.begin(), ParseOwn(tick));
  }
  ARK_TRY(segment_->Append(batches, state_));
  unsaved_tick_.reset();
  Account();
  return {};
}

Result<StreamPosition> VolumeHistory::Position() const {
  if (const auto damaged = damage()) return *damaged;
  const std::scoped_lock lock(mutex_);
  return FromMessage(state_.position());
}

Result<StreamPosition> VolumeHistory::Append(std::uint64_t serial,
                                             std::span<const std::string> batches) {
  ARK_ASSIGN(std::vector<ParsedBatch> parsed, ParseAll(batches));
  std::string identity = Identify(serial, parsed);
  const std::scoped_lock lock(mutex_);
  if (segment_ && segment_->damage()) return *segment_->damage();
  if (manifest_.erased()) return Error(ErrorCode::kNotFound, "the history has expired");
  Cursor cursor = CursorOf(state_);
  if (serial != cursor.position.serial) {
    if (identity == last_append_) return cursor.position;
    return Error(ErrorCode::kStale, fmt::format("the history is at batch {}, not {}; open it again",
                                                cursor.position.serial, serial));
  }
  std::uint64_t bytes = 0;
  bool only_ticks = true;
  BreakCount breaks(state_);
  for (const ParsedBatch& one : parsed) {
    ARK_TRY(Advance(cursor, one.batch));
    ARK_TRY(breaks.Add(one.batch));
    bytes += one.bytes.size();
    only_ticks = only_ticks && HasOnlyTicks(one.batch);
  }
  if (only_ticks) {
    for (const ParsedBatch& one : parsed) {
      Apply(state_, one.batch, one.bytes);
      for (const Record& tick : one.batch.records) {
        unsaved_tick_ = std::max(unsaved_tick_.value_or(tick.time), tick.time);
      }
    }
    return FromMessage(state_.position());
  }
  ARK_TRY(shelf_.Admit(bytes));
  // A history expires as a whole, counted from its volume's removal. Calling a volume removed while
  // its guest writes on must not shorten the lock on those writes.
  if (manifest_.lock() > 0 && manifest_.has_removed_at_age() &&
      manifest_.age() - manifest_.removed_at_age() > Duration(1s).count()) {
    spb::Manifest next = Draft();
    next.set_removed_at_age(manifest_.age());
    ARK_TRY(Commit(std::move(next)));
  }
  if (const Status written = Write(std::move(parsed)); !written) {
    troubles_[Concern::kAppends] = written.error().message();
    return written.error();
  }
  troubles_.erase(Concern::kAppends);
  last_append_ = std::move(identity);
  written_at_ = shelf_.clock().Now();
  return FromMessage(state_.position());
}

// Nobody changes a volume without first taking a higher epoch.
void VolumeHistory::Confirm(const spb::Facts& facts) {
  const StreamPosition at = FromMessage(state_.position());
  const WallTime time = std::min(WallTimeOf(facts.removed() != 0 ? facts.removed() : facts.as_of()),
                                 shelf_.clock().WallNow());
  if (!at.sealed || at.in_gap || at.head.epoch.value != facts.writer_epoch() ||
      at.size != facts.size() || time <= at.time || (segment_ && segment_->damage())) {
    return;
  }
  const std::string tick = TickBatch(at.head, time, {});
  Apply(state_, ParseOwn(tick).batch, {});
  unsaved_tick_ = time;
}

Status VolumeHistory::SaveTicks() {
  if (!unsaved_tick_) return {};
  ticks_saved_at_ = shelf_.clock().Now();
  return segment_ ? Write({}) : Commit(Draft());
}

}  // namespace ark
