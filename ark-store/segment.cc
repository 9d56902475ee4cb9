#include "ark-store/segment.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/codec.h"
#include "proto/history/messages.h"

namespace ark {

Result<Segment> Segment::Create(Folder& folder, const std::string& name, std::uint64_t number) {
  ARK_ASSIGN(auto file, folder.Create(name));
  Segment segment(std::move(file), folder.PathOf(name), number);
  segment.has_tail_ = true;
  ARK_TRY(segment.CutTail());
  return segment;
}

Result<Segment> Segment::Recover(Folder& folder, const std::string& name, std::uint64_t number,
                                 spb::StreamState& state) {
  auto file = folder.Open(name);
  if (!file.Is(ErrorCode::kNotFound)) ARK_TRY(file);
  Segment segment(file.value_or(nullptr), folder.PathOf(name), number);
  segment.has_tail_ = true;
  if (!file) {
    segment.damage_ = file.error();
    return segment;
  }
  const auto header = ReadTableHeader(**file, segment.path_);
  if (!header.Is(ErrorCode::kCorrupt)) ARK_TRY(header);
  ARK_ASSIGN(const std::uint64_t size, (*file)->Size());
  // Without the header, nothing can be excused as a torn end.
  const std::uint64_t synced_bytes =
      header ? header->synced_bytes : std::max(size, sizeof(TableHeader) + 1);
  while (segment.bytes_ < std::max(size, synced_bytes)) {
    const Status taken = segment.RecoverBatch(synced_bytes, size, state);
    if (taken) continue;
    if (taken.Is(ErrorCode::kUnsupported)) return taken.error().While(segment.path_);
    if (segment.bytes_ >= synced_bytes && !taken.Is(ErrorCode::kIo)) break;
    segment.damage_ = Error(
        ErrorCode::kCorrupt,
        fmt::format("{} at byte {}: {}", segment.path_, segment.bytes_, taken.error().message()));
    break;
  }
  segment.has_tail_ = !header || segment.bytes_ != size || segment.bytes_ != synced_bytes;
  return segment;
}

Status Segment::RecoverBatch(std::uint64_t synced_bytes, std::uint64_t end,
                             spb::StreamState& state) {
  ARK_ASSIGN(Batch batch, ReadBatch(*file_, bytes_, end));
  // Rot in data that was once durable does not end the history: reads report it, and it is mended.
  const bool may_be_torn = bytes_ >= synced_bytes;
  std::string bytes;
  if (may_be_torn || HasGap(batch)) ARK_TRY(ReadBatch(*file_, bytes_, end, &bytes));
  if (may_be_torn) ARK_TRY(CheckPayload(batch, AsBytes(bytes)));
  Cursor cursor = CursorOf(state);
  ARK_TRY(Advance(cursor, batch));
  Take(batch, AsBytes(bytes), state);
  return {};
}

Status Segment::CutTail() {
  if (!has_tail_) return {};
  // Recovery may have read batches that were never synced, and the header is about to vouch for
  // them.
  ARK_TRY(file_->Sync());
  ARK_TRY(WriteTableHeader(*file_, bytes_));
  ARK_TRY(file_->Truncate(bytes_));
  ARK_TRY(file_->Sync());
  has_tail_ = false;
  return {};
}

Status Segment::Append(std::span<const ParsedBatch> batches, spb::StreamState& state) {
  ARK_TRY(CutTail());
  has_tail_ = true;
  std::uint64_t end = bytes_;
  for (const ParsedBatch& parsed : batches) {
    ARK_TRY(file_->Write(end, parsed.bytes));
    end += parsed.bytes.size();
  }
  ARK_TRY(file_->Sync());
  // The next sync carries this along. Until then the old value is true too.
  has_tail_ = !WriteTableHeader(*file_, end);
  for (const ParsedBatch& parsed : batches) Take(parsed.batch, parsed.bytes, state);
  return {};
}

void Segment::Take(const Batch& batch, Bytes bytes, spb::StreamState& state) {
  Index(batch, state.position().size());
  Apply(state, batch, bytes);
  bytes_ += batch.header.batch_bytes();
  snapshot_.reset();
}

void Segment::Index(const Batch& batch, std::uint64_t size) {
  const auto change = std::ranges::find_if(
      batch.records, [](const Record& record) { return IsChange(record.kind); });
  if (change != batch.records.end()) {
    marks_.push_back({bytes_, change->stamp, NanosOf(change->time)});
  }
  const auto add = [this](Entry entry) {
    entry.serial = static_cast<std::uint32_t>(entries_.size());
    if (entry.range.length > 0) entries_.push_back(entry);
  };
  auto piece = batch.pieces.begin();
  auto position = static_cast<std::uint32_t>(bytes_ + batch.header.payload_position());
  std::uint32_t skip = 0;
  for (const Record& record : batch.records) {
    if (record.kind == RecordKind::kZero || record.kind == RecordKind::kCopyZero) {
      add({.range = {record.offset, record.length}, .stamp = record.stamp});
    } else if (record.kind == RecordKind::kResize || record.kind == RecordKind::kBegin ||
               record.kind == RecordKind::kGap) {
      // What shrinking cuts off reads as zeros if the volume grows again.
      if (record.length < size) add({{record.length, size - record.length}, record.stamp});
      size = record.length;
    }
    for (std::uint32_t done = 0; done < record.data_bytes;) {
      const std::uint32_t length = std::min(record.data_bytes - done, piece->raw_bytes - skip);
      if (record.kind != RecordKind::kGap) {
        add({{record.offset + done, length}, record.stamp, 0, position, skip, *piece});
      }
      done += length;
      skip += length;
      if (skip == piece->raw_bytes) {
        position += (piece++)->stored_bytes;
        skip = 0;
      }
    }
  }
}

spb::TableInfo Segment::Describe(Stamp head) const {
  spb::TableInfo info;
  info.set_number(number_);
  info.set_data_bytes(bytes_);
  info.set_file_bytes(bytes_);
  Assign(info.mutable_highest(), head);
  return info;
}

Result<spb::TableInfo> Segment::Close(Stamp head) {
  ARK_TRY(CutTail());
  has_tail_ = true;
  spb::TableInfo info = Describe(head);
  ARK_TRY(FinishTable(*file_, entries_, marks_, info));
  return info;
}

std::shared_ptr<const Table> Segment::Snapshot(Stamp head) {
  auto table = snapshot_.lock();
  if (table == nullptr) {
    spb::TableInfo info = Describe(head);
    Summarize(entries_, marks_, info);
    table = std::make_shared<const Table>(file_, path_, std::move(info), entries_, marks_);
    snapshot_ = table;
  }
  return table;
}

}  // namespace ark
