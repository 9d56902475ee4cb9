#pragma once

// A table is an immutable file of pieces, followed by an index of them by disk offset. A closed
// journal segment and a part of a layer are both tables; docs/formats/store.md has the layout.

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ark-store/files.h"
#include "ark-store/manifest.pb.h"
#include "proto/history/batch.h"
#include "proto/history/store_api.h"

namespace ark {

// From `stamp` on, a range of the disk holds zeros, or the bytes at `skip` in a piece. Of two
// entries for one byte, the one with the higher (stamp, table number, serial) wins.
struct Entry {
  ByteRange range{};
  Stamp stamp{};
  std::uint32_t serial = 0;
  std::uint32_t position = 0;  // Of the piece, in the file.
  std::uint32_t skip = 0;
  Piece piece{};  // All zero for zeros.

  bool has_data() const { return piece.raw_bytes > 0; }
};
static_assert(sizeof(Entry) == 56);

// The first change in a batch: these lead from a time to a stamp.
struct BatchMark {
  std::uint64_t position = 0;
  Stamp stamp{};
  std::int64_t time = 0;
};

// At the start of every table.
struct TableHeader {
  static constexpr std::uint32_t kMagic = 0x544b5241;  // "ARKT"
  static constexpr std::uint32_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the rest.
  std::uint32_t version = kVersion;
  // In an open segment: everything before here was once durable, so damage there is not a torn end.
  std::uint32_t synced_bytes = 0;
};

Status WriteTableHeader(File& file, std::uint64_t synced_bytes);
Result<TableHeader> ReadTableHeader(File& file, const std::string& path);

// Fills in the bounds of `info` from the entries and marks.
void Summarize(std::span<const Entry> entries, std::span<const BatchMark> marks,
               spb::TableInfo& info);
// Writes the index at info.data_bytes(), syncs the file, and completes `info`.
Status FinishTable(File& file, std::vector<Entry> entries, std::span<const BatchMark> marks,
                   spb::TableInfo& info);

// Safe on any thread.
class Table {
 public:
  // The last page that one reader used.
  struct PageCache {
    std::size_t page = SIZE_MAX;
    std::vector<Entry> entries;
  };

  // If the file could not be opened, every read gives that error.
  Table(Result<std::shared_ptr<File>> file, std::string path, spb::TableInfo info);
  // What an open segment holds at the moment, with the index in memory.
  Table(std::shared_ptr<File> file, std::string path, spb::TableInfo info,
        std::vector<Entry> entries, std::vector<BatchMark> marks);

  const spb::TableInfo& info() const { return info_; }
  const std::string& path() const { return path_; }
  Stamp lowest() const { return lowest_; }
  Stamp highest() const { return highest_; }
  bool MayTouch(ByteRange range) const {
    return info_.begin_offset() < range.end() && range.offset < info_.end_offset();
  }

  // Appends the entries that overlap `range`.
  Status Find(ByteRange range, PageCache& cache, std::vector<Entry>& found) const;
  // How many index pages Find() would look at, at most.
  Result<std::size_t> CountPages(ByteRange range) const;
  Result<std::vector<BatchMark>> Marks() const;

  Result<std::shared_ptr<File>> file() const { return file_; }
  // Reads, checks and unpacks a piece into `raw`, which has piece.raw_bytes.
  Status ReadPiece(std::uint64_t position, const Piece& piece, MutableBytes raw) const;
  // Reads the directory from the file again, and checks it.
  Status CheckDirectory() const;

  // One for each page of the index.
  struct Fence {
    std::uint64_t begin = 0;  // The lowest offset in the page.
    std::uint64_t end = 0;    // The highest end.
    std::uint32_t position = 0;
    Piece piece{};
  };

 private:
  struct Directory {
    std::vector<Fence> fences;
    std::vector<std::uint64_t> reach;  // The highest end in each page and all before it.
    Fence marks;
  };
  Result<Directory> ReadDirectory() const;
  Result<const Directory*> directory() const;
  static std::pair<std::size_t, std::size_t> PagesOf(const Directory& directory, ByteRange range);
  template <typename T>
  Status ReadArray(const Fence& place, std::vector<T>& items) const;

  Result<std::shared_ptr<File>> file_;
  std::string path_;
  spb::TableInfo info_;
  Stamp lowest_;
  Stamp highest_;
  bool in_memory_ = false;
  mutable std::vector<Entry> entries_;  // Sorted on first use.
  std::vector<BatchMark> marks_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<const Directory> directory_;  // Read on first use.
};

using TableList = std::vector<std::shared_ptr<const Table>>;

// The batch at `position`, which ends by `end`. With `bytes`, its payload is read too.
Result<Batch> ReadBatch(File& file, std::uint64_t position, std::uint64_t end,
                        std::string* bytes = nullptr);

}  // namespace ark
