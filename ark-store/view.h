#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ark-store/table.h"
#include "proto/blocks.h"
#include "proto/history/point.h"

namespace ark {

// The part of an entry that nothing newer covers.
struct Span {
  const Table* table = nullptr;
  Entry entry{};
};

// The entries with stamps above `after` and up to `through`, laid over each other. With `after` at
// zero, that is the disk at `through`. It keeps its tables alive, so merges do not disturb it, and
// reads only the index pages that a range needs. Used by one thread at a time.
class View {
 public:
  View(const TableList& tables, Stamp after, Stamp through);

  // Ascending, and clipped to `range`. What they leave out was never written.
  Result<std::vector<Span>> Map(ByteRange range);
  // A start of `range` that is cheap to map: all of it where the history is sparse.
  Result<ByteRange> Affordable(ByteRange range) const;
  // The bytes of a span with data.
  Status ReadSpan(const Span& span, MutableBytes into);
  // What was never written reads as zeros.
  Status Read(std::uint64_t offset, MutableBytes into);
  // The blocks that `range` touches, with fresh checksums.
  Result<Blocks> ReadBlocks(ByteRange range);
  // Ascending extents without gaps from the start of `range`: at least one, and perhaps not all.
  Result<std::vector<PointExtent>> Extents(ByteRange range);
  // Frees about 2 MiB, and a page for each table.
  void DropCaches();

 private:
  struct Source {
    std::shared_ptr<const Table> table;
    Table::PageCache cache;
  };
  struct CachedPiece {
    const Table* table = nullptr;
    std::uint32_t position = 0;
    std::vector<std::byte> raw;
  };

  Stamp after_;
  Stamp through_;
  std::vector<Source> sources_;  // By descending highest stamp.
  // Small writes leave a large piece in fragments, which a sequential read meets again and again.
  std::vector<CachedPiece> pieces_;  // The most recently used is last.
};

}  // namespace ark
