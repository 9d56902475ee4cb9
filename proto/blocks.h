#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

struct BlockInfo {
  std::uint32_t crc32c = 0;  // Zero unless the state is kData.
  BlockState state = BlockState::kAbsent;
  std::array<std::uint8_t, 3> reserved_zero{};
  friend bool operator==(const BlockInfo&, const BlockInfo&) = default;
};
static_assert(sizeof(BlockInfo) == 8);

// Consecutive blocks, in the form that they have on the wire and at the engine's door. A checksum
// is computed where the data is born and then only carried, so damage anywhere stays visible.
struct Blocks {
  Buffer infos;  // A BlockInfo for every block.
  Buffer data;   // The kData blocks only, back to back.

  std::span<BlockInfo> info() const { return infos.As<BlockInfo>(); }

  // Whole blocks of data, with fresh checksums.
  static Blocks OfData(Buffer data);
  // Checks that bytes from a peer describe `count` blocks. It does not verify checksums.
  static Result<Blocks> Parse(Buffer infos, Buffer data, std::size_t count);

  // Calls visit(index, info, bytes) in order; `bytes` is empty unless the block is kData.
  template <typename Visit>
  void ForEach(Visit visit) const {
    std::size_t index = 0;
    std::size_t position = 0;
    for (BlockInfo& block : info()) {
      const std::size_t length = block.state == BlockState::kData ? kBlockBytes : 0;
      visit(index++, block, data.bytes().subspan(position, length));
      position += length;
    }
  }
  // How many blocks fail their checksum.
  std::size_t CountDamaged() const;
};

bool IsDamaged(const BlockInfo& info, Bytes bytes);

// One kData BlockInfo for each block that `data` touches when written at `offset`, with the
// checksum of the bytes that fall in that block.
Buffer ChecksumPieces(std::uint64_t offset, Bytes data);

constexpr std::uint64_t BlocksTouched(ByteRange range) {
  return DivideUp(range.end(), kBlockBytes) - range.offset / kBlockBytes;
}

}  // namespace ark
