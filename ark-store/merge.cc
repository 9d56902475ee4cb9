#include "ark-store/merge.h"

#include <algorithm>

#include "ark-store/retention.h"
#include "base/codec.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr std::size_t kLayerPieceBytes = 64 * kKiB;
constexpr std::uint64_t kPartBytesMax = 64 * kMiB;
constexpr std::size_t kPartEntriesMax = 128 * kKiB;
// Among guests, a part reaches the device this much at a time, and not in one burst at its end.
constexpr std::uint64_t kGentleSyncBytes = kMiB;

// One part of a layer: ascending ranges that do not overlap, all at one stamp.
class PartWriter {
 public:
  PartWriter(File& file, Stamp stamp, std::uint64_t bytes_max, const GiveWay& give_way)
      : file_(file), stamp_(stamp), bytes_max_(bytes_max), give_way_(give_way) {}

  bool full() const {
    // Counting raw bytes too bounds the time of a step.
    return position_ >= bytes_max_ || raw_bytes_ >= 4 * bytes_max_ ||
           entries_.size() >= kPartEntriesMax;
  }
  bool empty() const { return entries_.empty(); }

  Status Add(View& view, const Span& span) {
    if (give_way_() && position_ - synced_ >= kGentleSyncBytes) {
      synced_ = position_;
      ARK_TRY(file_.Sync());
    }
    const ByteRange range = span.entry.range;
    const bool data = span.entry.has_data();
    if (data && piece_.size() + range.length > kPieceBytesMax) ARK_TRY(ClosePiece());
    Entry* last = entries_.empty() ? nullptr : &entries_.back();
    if (last != nullptr && last->range.end() == range.offset && last->has_data() == data &&
        (!data || entries_.size() > closed_entries_)) {
      last->range.length += range.length;
    } else {
      entries_.push_back({.range = range,
                          .stamp = stamp_,
                          .skip = data ? static_cast<std::uint32_t>(piece_.size()) : 0,
                          .piece = {.raw_bytes = data ? 1U : 0U}});
    }
    if (!data) return {};
    piece_.resize(piece_.size() + range.length);
    ARK_TRY(view.ReadSpan(span, std::span(piece_).last(range.length)));
    return piece_.size() >= kLayerPieceBytes ? ClosePiece() : Status();
  }

  Status Finish(spb::TableInfo& info) {
    ARK_TRY(ClosePiece());
    ARK_TRY(WriteTableHeader(file_, position_));
    info.set_layer(true);
    info.set_data_bytes(position_);
    Assign(info.mutable_highest(), stamp_);
    return FinishTable(file_, std::move(entries_), {}, info);
  }

 private:
  Status ClosePiece() {
    if (piece_.empty()) return {};
    packed_.clear();
    const Piece piece = PackPiece(piece_, packed_);
    ARK_TRY(file_.Write(position_, AsBytes(packed_)));
    for (Entry& entry : std::span(entries_).subspan(closed_entries_)) {
      if (!entry.has_data()) continue;
      entry.position = static_cast<std::uint32_t>(position_);
      entry.piece = piece;
    }
    closed_entries_ = entries_.size();
    position_ += piece.stored_bytes;
    raw_bytes_ += piece.raw_bytes;
    piece_.clear();
    return {};
  }

  File& file_;
  Stamp stamp_;
  std::uint64_t bytes_max_;
  const GiveWay& give_way_;
  std::uint64_t synced_ = 0;
  std::uint64_t position_ = sizeof(TableHeader);
  std::uint64_t raw_bytes_ = 0;
  std::vector<Entry> entries_;
  std::size_t closed_entries_ = 0;  // Those after these wait for the open piece.
  std::vector<std::byte> piece_;
  std::string packed_;
};

// Fills `part` from `offset` on, and returns how far it got.
Result<std::uint64_t> Flatten(View& view, std::uint64_t offset, PartWriter& part) {
  while (offset < kVolumeBytesMax) {
    ARK_ASSIGN(const ByteRange range, view.Affordable({offset, kVolumeBytesMax - offset}));
    ARK_ASSIGN(const auto spans, view.Map(range));
    for (const Span& span : spans) {
      if (part.full()) return span.entry.range.offset;
      ARK_TRY(part.Add(view, span));
    }
    offset = range.end();
  }
  return kVolumeBytesMax;
}

// The output lies above every input wherever it has got to, so each state on the way is right.
void Publish(spb::Manifest& manifest, const spb::Merge& merge, const spb::TableInfo& part) {
  const Stamp after = FromMessage(merge.after());
  const Stamp through = FromMessage(merge.through());
  const bool finished = merge.next_offset() == kVolumeBytesMax;
  auto& tables = *manifest.mutable_tables();
  const auto redundant = [&](const spb::TableInfo& table) {
    const Stamp highest = FromMessage(table.highest());
    return table.number() < merge.first_output() && highest <= through &&
           (highest > after || !(table.layer() || table.inherited())) &&
           table.end_offset() <= merge.next_offset();
  };
  tables.erase(std::remove_if(tables.begin(), tables.end(), redundant), tables.end());
  if (part.layer()) *tables.Add() = part;
  *manifest.mutable_merge() = merge;
  if (!finished) return;
  manifest.clear_merge();
  Assign(manifest.mutable_merged(), std::max(through, FromMessage(manifest.merged())));
}

Status WritePart(VolumeHistory& history, spb::Merge& merge, spb::TableInfo& info,
                 const GiveWay& give_way) {
  const Shelf& shelf = history.shelf();
  Folder& folder = shelf.folder(info.in_layer_folder());
  ARK_ASSIGN(const auto file, folder.Create(TableName(history.key(), info.number())));
  ARK_TRY(file->Truncate(0));
  const Stamp through = FromMessage(merge.through());
  View view(history.Snapshot().tables, FromMessage(merge.after()), through);
  PartWriter part(*file, through, std::min(shelf.segment_bytes(), kPartBytesMax), give_way);
  ARK_ASSIGN(const std::uint64_t reached, Flatten(view, merge.next_offset(), part));
  merge.set_next_offset(reached);
  return part.empty() ? Status() : part.Finish(info);
}

Status MergeOnePart(VolumeHistory& history, spb::Merge merge, const GiveWay& give_way) {
  spb::TableInfo part;
  part.set_number(history.ReserveTableNumber());
  part.set_in_layer_folder(history.shelf().LayersFit());
  if (merge.first_output() == 0) merge.set_first_output(part.number());
  Status done = WritePart(history, merge, part, give_way);
  if (done) {
    done = history.Edit([&](spb::Manifest& manifest, const TableList& /*tables*/) {
      Publish(manifest, merge, part);
      return Status();
    });
  }
  if (!history.Uses(part.number())) {
    (void)history.shelf()
        .folder(part.in_layer_folder())
        .Remove(TableName(history.key(), part.number()));
  }
  return done;
}

// Editors decide again, as a hold or a snapshot may have come since the decision to edit.
Status Erase(spb::Manifest& manifest, const TableList& /*tables*/) {
  if (!HasExpired(manifest)) return {};
  manifest.set_erased(true);
  manifest.clear_tables();
  manifest.clear_pins();
  manifest.clear_samples();
  manifest.mutable_state()->clear_activity();
  return {};
}

// The parts so far are right as they are, and become inputs of the merge that reaches their stamp.
Status GiveUpMerge(spb::Manifest& manifest, const TableList& /*tables*/) {
  manifest.clear_merge();
  return {};
}

Status MoveHorizon(spb::Manifest& manifest, const TableList& tables) {
  const auto due = DueHorizon(manifest, manifest.state());
  return due ? AdvanceHorizon(manifest, tables, *due) : Status();
}

Status DropPins(spb::Manifest& manifest, const TableList& /*tables*/) {
  DropExpiredPins(manifest);
  return {};
}

}  // namespace

Result<bool> RetentionStep(VolumeHistory& history, const GiveWay& give_way) {
  if (history.damage()) return false;
  std::optional<spb::Merge> merge;
  VolumeHistory::Editor editor;
  bool close_segment = true;
  history.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& state) {
    if (manifest.erased()) return;
    if (HasExpired(manifest)) {
      editor = Erase;
    } else if (manifest.has_merge() && history.shelf().tight() &&
               SpansSegments(manifest, manifest.merge())) {
      editor = GiveUpMerge;
      close_segment = false;
    } else if (manifest.has_merge()) {
      merge = manifest.merge();
    } else if (std::ranges::count(TiersOfPins(manifest), "") > 0) {
      editor = DropPins;
      close_segment = false;
    } else if (DueHorizon(manifest, state)) {
      editor = MoveHorizon;
    } else if (!manifest.tables().empty()) {
      merge = PlanMerge(manifest, state, history.shelf().tight());
    }
  });
  if (editor) ARK_TRY(history.Edit(editor, close_segment));
  if (merge) ARK_TRY(MergeOnePart(history, *merge, give_way));
  return editor || merge;
}

}  // namespace ark
