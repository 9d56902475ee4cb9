#include "ark-store/view.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/crc32c.h"

namespace ark {
namespace {

constexpr std::size_t kCachedPiecesMax = 16;
// Bounds the time and memory of one mapping: about 64,000 entries, and two pages for each table.
constexpr std::size_t kAffordablePages = 512;
constexpr std::uint64_t kAffordableBytesMin = 64 * kKiB;

bool LiesBeneath(const Span& a, const Span& b) {
  return std::tuple(a.entry.stamp, a.table->info().number(), a.entry.serial) <
         std::tuple(b.entry.stamp, b.table->info().number(), b.entry.serial);
}

// Takes spans from the top down, and keeps the parts of each that are still visible.
class Canvas {
 public:
  explicit Canvas(ByteRange range) : holes_{{range.end(), range.offset}} {}

  bool covered() const { return holes_.empty(); }

  void PaintBeneath(const Span& span) {
    const ByteRange range = span.entry.range;
    auto hole = holes_.upper_bound(range.offset);
    while (hole != holes_.end() && hole->second < range.end()) {
      const auto [hole_end, hole_begin] = *hole;
      const std::uint64_t begin = std::max(hole_begin, range.offset);
      const std::uint64_t end = std::min(hole_end, range.end());
      Entry& part = spans_.emplace_back(span).entry;
      part.range = {begin, end - begin};
      if (part.has_data()) part.skip += static_cast<std::uint32_t>(begin - range.offset);
      if (hole_begin < begin) holes_.emplace_hint(hole, begin, hole_begin);
      if (end < hole_end) {
        hole->second = end;
        return;
      }
      hole = holes_.erase(hole);
    }
  }

  std::vector<Span> Take() {
    std::ranges::sort(spans_, {}, [](const Span& span) { return span.entry.range.offset; });
    return std::move(spans_);
  }

 private:
  std::map<std::uint64_t, std::uint64_t> holes_;  // From each one's end to its beginning.
  std::vector<Span> spans_;
};

BlockState StateOf(const Span& span) {
  return span.entry.has_data() ? BlockState::kData : BlockState::kZero;
}

}  // namespace

View::View(const TableList& tables, Stamp after, Stamp through) : after_(after), through_(through) {
  for (const auto& table : tables) {
    if (table->highest() > after && table->lowest() <= through) sources_.push_back({table, {}});
  }
  std::ranges::sort(sources_, std::greater(),
                    [](const Source& source) { return source.table->highest(); });
}

void View::DropCaches() {
  pieces_.clear();
  for (Source& source : sources_) source.cache = {};
}

Result<std::vector<Span>> View::Map(ByteRange range) {
  Canvas canvas(range);
  // A catch-up's copies lie beneath entries of older tables, so an entry waits here until no table
  // that is still to be read could hold anything above it.
  std::vector<Span> waiting;
  const auto paint_above = [&](Stamp floor) {
    while (!waiting.empty() && waiting.front().entry.stamp > floor && !canvas.covered()) {
      std::ranges::pop_heap(waiting, LiesBeneath);
      canvas.PaintBeneath(waiting.back());
      waiting.pop_back();
    }
  };
  std::vector<Entry> found;
  for (Source& source : sources_) {
    if (!source.table->MayTouch(range)) continue;
    paint_above(source.table->highest());
    if (canvas.covered()) break;
    found.clear();
    ARK_TRY(source.table->Find(range, source.cache, found));
    for (const Entry& entry : found) {
      if (entry.stamp <= after_ || entry.stamp > through_ || entry.range.length == 0) continue;
      waiting.push_back({source.table.get(), entry});
      std::ranges::push_heap(waiting, LiesBeneath);
    }
  }
  paint_above(after_);
  return canvas.Take();
}

Result<ByteRange> View::Affordable(ByteRange range) const {
  while (range.length > kAffordableBytesMin) {
    std::size_t pages = 0;
    for (const Source& source : sources_) {
      if (!source.table->MayTouch(range)) continue;
      ARK_ASSIGN(const std::size_t count, source.table->CountPages(range));
      pages += count - std::min<std::size_t>(count, 2);
    }
    if (pages <= kAffordablePages) break;
    range.length = RoundDown(range.length / 2, kBlockBytes);
  }
  return range;
}

Status View::ReadSpan(const Span& span, MutableBytes into) {
  const Entry& entry = span.entry;
  if (entry.range.length == entry.piece.raw_bytes) {
    return span.table->ReadPiece(entry.position, entry.piece, into);
  }
  auto cached = std::ranges::find_if(pieces_, [&](const CachedPiece& piece) {
    return piece.table == span.table && piece.position == entry.position &&
           piece.raw.size() == entry.piece.raw_bytes;
  });
  if (cached == pieces_.end()) {
    if (pieces_.size() < kCachedPiecesMax) pieces_.emplace(pieces_.begin());
    cached = pieces_.begin();
    cached->table = nullptr;
    cached->raw.resize(entry.piece.raw_bytes);
    ARK_TRY(span.table->ReadPiece(entry.position, entry.piece, cached->raw));
    cached->table = span.table;
    cached->position = entry.position;
  }
  std::copy_n(cached->raw.begin() + entry.skip, into.size(), into.begin());
  std::rotate(cached, cached + 1, pieces_.end());
  return {};
}

Status View::Read(std::uint64_t offset, MutableBytes into) {
  ARK_ASSIGN(const auto spans, Map({offset, into.size()}));
  std::ranges::fill(into, std::byte{0});
  for (const Span& span : spans) {
    const ByteRange range = span.entry.range;
    if (!span.entry.has_data()) continue;
    ARK_TRY(ReadSpan(span, into.subspan(range.offset - offset, range.length)));
  }
  return {};
}

Result<Blocks> View::ReadBlocks(ByteRange range) {
  const std::uint64_t base = RoundDown(range.offset, kBlockBytes);
  const std::uint64_t count = BlocksTouched(range);
  ARK_ASSIGN(const auto spans, Map({base, count * kBlockBytes}));

  Blocks blocks{.infos = Buffer::Zeroed(count * sizeof(BlockInfo))};
  const auto infos = blocks.info();
  for (const Span& span : spans) {
    const std::uint64_t first = (span.entry.range.offset - base) / kBlockBytes;
    for (BlockInfo& info : infos.subspan(first, BlocksTouched(span.entry.range))) {
      info.state = std::max(info.state, StateOf(span));
    }
  }
  std::vector<std::size_t> places;  // Of each block in the data.
  std::size_t data_bytes = 0;
  for (const BlockInfo& info : infos) {
    places.push_back(data_bytes);
    if (info.state == BlockState::kData) data_bytes += kBlockBytes;
  }

  blocks.data = Buffer::Allocate(data_bytes);
  const MutableBytes data = blocks.data.bytes();
  std::size_t filled = 0;
  for (const Span& span : spans) {
    if (!span.entry.has_data()) continue;
    const std::uint64_t offset = span.entry.range.offset - base;
    const std::size_t place = places[offset / kBlockBytes] + offset % kBlockBytes;
    std::ranges::fill(data.subspan(filled, place - filled), std::byte{0});
    ARK_TRY(ReadSpan(span, data.subspan(place, span.entry.range.length)));
    filled = place + span.entry.range.length;
  }
  std::ranges::fill(data.subspan(filled), std::byte{0});
  blocks.ForEach([](std::size_t, BlockInfo& info, Bytes bytes) {
    if (!bytes.empty()) info.crc32c = Crc32c(bytes);
  });
  return blocks;
}

Result<std::vector<PointExtent>> View::Extents(ByteRange range) {
  ARK_ASSIGN(range, Affordable(range));
  ARK_ASSIGN(const auto spans, Map(range));
  std::vector<PointExtent> extents;
  std::uint64_t offset = range.offset;
  const auto extend = [&](std::uint64_t end, BlockState state) {
    if (end == offset) return;
    const auto number = static_cast<std::uint64_t>(state);
    if (extents.empty() || extents.back().state != number) extents.push_back({0, number});
    extents.back().length += end - offset;
    offset = end;
  };
  for (const Span& span : spans) {
    extend(span.entry.range.offset, BlockState::kAbsent);
    extend(span.entry.range.end(), StateOf(span));
  }
  extend(range.end(), BlockState::kAbsent);
  return extents;
}

}  // namespace ark
