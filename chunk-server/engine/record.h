#pragma once

// The records in a log block.

#include <bit>
#include <cstdint>
#include <span>

#include "chunk-server/engine/layout.h"
#include "chunk-server/engine/recycled.h"

namespace ark::engine {

// A shard's blocks are tracked in pages, with one bit of a mask for each.
inline constexpr std::uint32_t kPageBlocks = 64;
using Mask = std::uint64_t;

inline std::uint32_t CountOf(Mask mask) { return static_cast<std::uint32_t>(std::popcount(mask)); }
// The blocks of [first_block, end_block) that lie in `page`.
Mask MaskOf(std::uint32_t page, std::uint32_t first_block, std::uint32_t end_block);

// Where a data block lies.
struct Entry {
  Location location;
  std::uint32_t crc32c;
};

// Blocks in neither mask are absent.
struct PageView {
  std::span<const Entry> entries() const { return {first_entry, CountOf(data)}; }

  std::uint32_t number = 0;
  Mask data = 0;
  Mask zero = 0;
  const Entry* first_entry = nullptr;  // One for each bit of `data`.
};

enum class RecordKind : std::uint8_t {
  kWrite = 1,       // Replaces the range. Lists every page that it touches.
  kFillZero = 2,    // The range becomes zero. No pages.
  kFillAbsent = 3,  // Likewise.
  kImage = 4,       // Restates whole pages. No range.
  kRemove = 5,
};

struct RecordHeader {
  ShardKey key{};
  Version version{};
  Stamp stamp{};
  std::uint16_t first_block = 0;
  std::uint16_t block_count = 0;
  std::uint16_t page_count = 0;
  RecordKind kind{};
  std::uint8_t reserved_zero = 0;
};
static_assert(sizeof(RecordHeader) == 56);

inline constexpr std::size_t kPageBytesMax = 4 + 2 * sizeof(Mask) + kPageBlocks * sizeof(Entry);
std::size_t EncodedPageBytes(Mask data, Mask zero);

struct Record {
  std::size_t EncodedBytes() const;
  void EncodeTo(std::byte* out) const;
  // Takes one record off the front of `rest`, into which the pages' entries then point. False if
  // it is malformed.
  bool DecodeFrom(Bytes& rest);

  // Calls visit(page, changed): the blocks in the mask `changed` become what `page` says.
  template <typename Visit>
  void ForEachChange(Visit visit) const {
    const std::uint32_t first = header.first_block;
    const std::uint32_t end = first + header.block_count;
    if (header.kind == RecordKind::kWrite || header.kind == RecordKind::kImage) {
      const bool whole = header.kind == RecordKind::kImage;
      for (const PageView& page : pages) {
        visit(page, whole ? ~Mask{0} : MaskOf(page.number, first, end));
      }
    } else if (first != end) {
      for (std::uint32_t number = first / kPageBlocks; number * kPageBlocks < end; ++number) {
        const Mask changed = MaskOf(number, first, end);
        const Mask zero = header.kind == RecordKind::kFillZero ? changed : 0;
        visit(PageView{.number = number, .zero = zero}, changed);
      }
    }
  }

  RecordHeader header{};  // Its page_count is set by encoding.
  Vector<PageView> pages{};
};

}  // namespace ark::engine
