#pragma once

// What a primary sends to the other members of a group. In the header, `volume` carries at least
// the pool, `length` the group's index, `group_epoch` and `sequence` the term, and `offset` the
// shard's index. Every reply has the sender's free bytes in `offset`.

#include <array>
#include <cstdint>

#include "proto/wire.h"

namespace ark {

inline constexpr std::uint32_t kWindowBlocks = kFrameDataBytesMax / kBlockBytes;
inline constexpr std::size_t kListPageShards = 4096;

// kReplicate and kRepair. The BlockInfo array follows it, unless the range is filled.
struct ChangeMeta {
  Version before{};  // kReplicate applies only to a shard at this version.
  Version after{};
  Stamp stamp{};
  std::uint32_t first_block = 0;
  std::uint32_t block_count = 0;
  // kRepair only, which may carry blocks that no longer match their own checksums.
  std::uint32_t data_crc32c = 0;
  BlockState fill = BlockState::kZero;
  std::array<std::uint8_t, 3> reserved_zero{};
};
static_assert(sizeof(ChangeMeta) == 64);

// kFetch, answered with Blocks, and kVerify.
struct BlockRange {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

struct VerifyReply {
  std::uint32_t damaged_blocks = 0;
  std::uint32_t infos_crc32c = 0;
};

}  // namespace ark
