#include "ark-store/table.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/codec.h"
#include "base/crc32c.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr std::size_t kPageEntries = 128;
constexpr std::size_t kArrayBytesMax = 64 * kMiB;

std::uint32_t ChecksumOf(const TableHeader& header) {
  return Crc32c(BytesOf(header).subspan(offsetof(TableHeader, version)));
}

void SortByOffset(std::vector<Entry>& entries) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.range.offset, entry.serial); });
}

std::span<const Entry> PageOf(std::span<const Entry> entries, std::size_t page) {
  const auto rest = entries.subspan(page * kPageEntries);
  return rest.first(std::min(rest.size(), kPageEntries));
}

std::vector<Table::Fence> FencesOf(std::span<const Entry> sorted) {
  std::vector<Table::Fence> fences(DivideUp(sorted.size(), kPageEntries));
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    Table::Fence& fence = fences[i / kPageEntries];
    if (i % kPageEntries == 0) fence.begin = sorted[i].range.offset;
    fence.end = std::max(fence.end, sorted[i].range.end());
  }
  return fences;
}

std::vector<std::uint64_t> ReachOf(std::span<const Table::Fence> fences) {
  std::vector<std::uint64_t> reach;
  reach.reserve(fences.size());
  for (const auto& fence : fences) {
    reach.push_back(std::max(fence.end, reach.empty() ? 0 : reach.back()));
  }
  return reach;
}

bool IsSound(const Entry& entry) {
  if (entry.range.length > kVolumeBytesMax || entry.range.offset > kVolumeBytesMax) return false;
  return !entry.has_data() || (entry.piece.raw_bytes <= kPieceBytesMax &&
                               entry.skip + entry.range.length <= entry.piece.raw_bytes);
}

}  // namespace

Status WriteTableHeader(File& file, std::uint64_t synced_bytes) {
  TableHeader header{.synced_bytes = static_cast<std::uint32_t>(synced_bytes)};
  header.crc32c = ChecksumOf(header);
  return file.Write(0, BytesOf(header));
}

Result<TableHeader> ReadTableHeader(File& file, const std::string& path) {
  TableHeader header;
  ARK_TRY(file.Read(0, std::as_writable_bytes(std::span(&header, 1))));
  if (header.magic != TableHeader::kMagic || header.crc32c != ChecksumOf(header)) {
    return Error(ErrorCode::kCorrupt, path + ": its header fails its checksum");
  }
  if (header.version != TableHeader::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("{} has format version {}; this program reads version {}", path,
                             header.version, TableHeader::kVersion));
  }
  return header;
}

void Summarize(std::span<const Entry> entries, std::span<const BatchMark> marks,
               spb::TableInfo& info) {
  Stamp highest = FromMessage(info.highest());
  Stamp lowest = highest;
  std::uint64_t begin = kVolumeBytesMax;
  std::uint64_t end = 0;
  std::uint64_t touched = 0;
  std::uint64_t written = 0;
  for (const Entry& entry : entries) {
    lowest = std::min(lowest, entry.stamp);
    highest = std::max(highest, entry.stamp);
    begin = std::min(begin, entry.range.offset);
    end = std::max(end, entry.range.end());
    touched = std::min(touched + entry.range.length, kVolumeBytesMax);
    if (entry.has_data()) written += entry.range.length;
  }
  Assign(info.mutable_lowest(), lowest);
  Assign(info.mutable_highest(), highest);
  info.set_begin_offset(begin);
  info.set_end_offset(end);
  info.set_touched_bytes(touched);
  info.set_written_bytes(written);
  if (!marks.empty()) {
    Assign(info.mutable_first_change(), marks.front().stamp);
    info.set_first_change_time(marks.front().time);
  }
}

Status FinishTable(File& file, std::vector<Entry> entries, std::span<const BatchMark> marks,
                   spb::TableInfo& info) {
  Summarize(entries, marks, info);
  SortByOffset(entries);
  std::vector<Table::Fence> fences = FencesOf(entries);
  std::string index;
  const auto pack = [&](Table::Fence& fence, Bytes raw) {
    fence.position = static_cast<std::uint32_t>(info.data_bytes() + index.size());
    fence.piece = PackPiece(raw, index);
  };
  for (std::size_t page = 0; page < fences.size(); ++page) {
    pack(fences[page], std::as_bytes(PageOf(entries, page)));
  }
  pack(fences.emplace_back(), std::as_bytes(marks));
  const Piece directory = PackPiece(std::as_bytes(std::span(fences)), index);
  info.set_directory_stored_bytes(directory.stored_bytes);
  info.set_directory_raw_bytes(directory.raw_bytes);
  info.set_directory_crc32c(directory.crc32c);
  info.set_file_bytes(info.data_bytes() + index.size());
  ARK_CHECK(info.file_bytes() <= UINT32_MAX);
  ARK_TRY(file.Write(info.data_bytes(), AsBytes(index)));
  return file.Sync();
}

Table::Table(Result<std::shared_ptr<File>> file, std::string path, spb::TableInfo info)
    : file_(std::move(file)),
      path_(std::move(path)),
      info_(std::move(info)),
      lowest_(FromMessage(info_.lowest())),
      highest_(FromMessage(info_.highest())) {}

Table::Table(std::shared_ptr<File> file, std::string path, spb::TableInfo info,
             std::vector<Entry> entries, std::vector<BatchMark> marks)
    : Table(std::move(file), std::move(path), std::move(info)) {
  in_memory_ = true;
  entries_ = std::move(entries);
  marks_ = std::move(marks);
}

Status Table::ReadPiece(std::uint64_t position, const Piece& piece, MutableBytes raw) const {
  if (!file_) return file_.error();
  Status read = Error(ErrorCode::kCorrupt, "a piece is larger packed than unpacked");
  if (piece.stored_bytes <= piece.raw_bytes) {
    const bool packed = piece.stored_bytes < piece.raw_bytes;
    const Buffer scratch = Buffer::Allocate(packed ? piece.stored_bytes : 0);
    const MutableBytes stored = packed ? scratch.bytes() : raw;
    ARK_TRY((*file_)->Read(position, stored));
    read = UnpackPiece(piece, stored, raw);
  }
  if (!read) return read.error().While(fmt::format("{} at byte {}", path_, position));
  return {};
}

template <typename T>
Status Table::ReadArray(const Fence& place, std::vector<T>& items) const {
  if (place.piece.raw_bytes % sizeof(T) != 0 || place.piece.raw_bytes > kArrayBytesMax) {
    return Error(ErrorCode::kCorrupt, path_ + ": its index is malformed");
  }
  items.resize(place.piece.raw_bytes / sizeof(T));
  return ReadPiece(place.position, place.piece, std::as_writable_bytes(std::span(items)));
}

Result<Table::Directory> Table::ReadDirectory() const {
  Directory directory;
  if (in_memory_) return directory;
  const Fence place{
      .position = static_cast<std::uint32_t>(info_.file_bytes() - info_.directory_stored_bytes()),
      .piece = {info_.directory_stored_bytes(), info_.directory_raw_bytes(),
                info_.directory_crc32c()}};
  ARK_TRY(ReadArray(place, directory.fences));
  if (directory.fences.empty()) return Error(ErrorCode::kCorrupt, path_ + ": it has no index");
  directory.marks = directory.fences.back();
  directory.fences.pop_back();
  return directory;
}

Status Table::CheckDirectory() const {
  ARK_TRY(ReadDirectory());
  return {};
}

Result<const Table::Directory*> Table::directory() const {
  const std::scoped_lock lock(mutex_);
  if (directory_ == nullptr) {
    ARK_ASSIGN(Directory directory, ReadDirectory());
    if (in_memory_) {
      SortByOffset(entries_);
      directory.fences = FencesOf(entries_);
    }
    directory.reach = ReachOf(directory.fences);
    directory_ = std::make_unique<const Directory>(std::move(directory));
  }
  return directory_.get();
}

std::pair<std::size_t, std::size_t> Table::PagesOf(const Directory& directory, ByteRange range) {
  const auto first = std::ranges::upper_bound(directory.reach, range.offset);
  const auto end = std::ranges::lower_bound(directory.fences, range.end(), {}, &Fence::begin);
  return {first - directory.reach.begin(), end - directory.fences.begin()};
}

Result<std::size_t> Table::CountPages(ByteRange range) const {
  ARK_ASSIGN(const Directory* pages, directory());
  const auto [first, end] = PagesOf(*pages, range);
  return end - std::min(first, end);
}

Status Table::Find(ByteRange range, PageCache& cache, std::vector<Entry>& found) const {
  ARK_ASSIGN(const Directory* pages, directory());
  const auto [first, end] = PagesOf(*pages, range);
  for (std::size_t page = first; page < end; ++page) {
    if (pages->fences[page].end <= range.offset) continue;
    if (!in_memory_ && cache.page != page) {
      cache.page = SIZE_MAX;
      ARK_TRY(ReadArray(pages->fences[page], cache.entries));
      if (!std::ranges::all_of(cache.entries, IsSound)) {
        return Error(ErrorCode::kCorrupt, path_ + ": its index is malformed");
      }
      cache.page = page;
    }
    for (const Entry& entry : in_memory_ ? PageOf(entries_, page) : cache.entries) {
      if (info_.inherited() && entry.stamp > highest_) continue;
      if (entry.range.Overlaps(range)) found.push_back(entry);
    }
  }
  return {};
}

Result<std::vector<BatchMark>> Table::Marks() const {
  if (in_memory_) return marks_;
  ARK_ASSIGN(const Directory* pages, directory());
  std::vector<BatchMark> marks;
  ARK_TRY(ReadArray(pages->marks, marks));
  return marks;
}

Result<Batch> ReadBatch(File& file, std::uint64_t position, std::uint64_t end, std::string* bytes) {
  ARK_ASSIGN(const std::string start, ReadString(file, position, sizeof(BatchHeader)));
  ARK_ASSIGN(const BatchHeader header, ParseBatchHeader(AsBytes(start)));
  if (position + header.batch_bytes() > end) {
    return Error(ErrorCode::kCorrupt, "the batch is cut short");
  }
  const std::size_t wanted = bytes != nullptr ? header.batch_bytes() : header.payload_position();
  ARK_ASSIGN(std::string read, ReadString(file, position, wanted));
  auto batch = ParseBatch(AsBytes(read));
  if (bytes != nullptr) *bytes = std::move(read);
  return batch;
}

}  // namespace ark
