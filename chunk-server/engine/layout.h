#pragma once

// Where things lie on a disk, and the two structures that describe the log. All numbers are
// little-endian; docs/formats/device.md has the reasons.

#include <array>
#include <cstdint>
#include <optional>

#include "base/buffer.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark::engine {

// A block of the data area, counted from its start.
using Location = std::uint32_t;
// Numbers the log's blocks from 1, and never wraps.
using Position = std::uint64_t;

inline constexpr std::uint64_t kDiskBytesMin = 8 * kMiB;
inline constexpr std::uint64_t kDiskBytesMax = kBlockBytes << 32;
// The most blocks that one call reads or writes.
inline constexpr std::uint32_t kCallBlocksMax = 256;

enum class Copy : std::uint8_t { kFirst, kMirror };

// A function of the disk's size alone, and so part of the format.
struct Geometry {
  static Result<Geometry> For(std::uint64_t disk_bytes);

  std::uint64_t SuperblockOffset(Copy copy) const {
    return copy == Copy::kFirst ? 0 : (disk_blocks - 1) * kBlockBytes;
  }
  std::uint64_t LogOffset(Copy copy, Position position) const {
    return (1 + (copy == Copy::kFirst ? 0 : ring_blocks) + position % ring_blocks) * kBlockBytes;
  }
  std::uint64_t BlocksBeforeWrap(Position position) const {
    return ring_blocks - position % ring_blocks;
  }
  std::uint64_t DataOffset(Location location) const {
    return (1 + 2 * ring_blocks + location) * kBlockBytes;
  }

  std::uint64_t disk_blocks = 0;
  std::uint64_t image_bytes_limit = 0;  // Changes that free no data stop here,
  std::uint64_t image_bytes_max = 0;    // and all others here.
  std::uint64_t image_blocks_max = 0;   // The log blocks that so large an image can take.
  std::uint64_t ring_blocks = 0;        // Of each copy of the log.
  std::uint64_t batch_log_blocks_max = 0;
  std::uint64_t data_blocks = 0;
  std::uint64_t capacity_bytes = 0;  // Leaves room to replace blocks on a full disk.
};

// Less than a sector, so it is never torn.
struct Superblock {
  static constexpr std::uint32_t kMagic = 0x534b5241;  // "ARKS"
  static constexpr std::uint32_t kVersion = 1;

  Buffer Encode() const;
  // kNotFound if it is something else, kCorrupt, or kUnsupported.
  static Result<Superblock> Decode(Bytes block);

  std::uint32_t magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the fields below.
  std::uint32_t version = kVersion;
  std::uint32_t generation = 0;  // Rises at every Open().
  std::uint64_t salt = 0;        // Differs with every Format().
  std::uint64_t serial = 0;      // The copy with the higher one counts.
  std::uint64_t disk_blocks = 0;
  Position start = 1;        // Replay begins here.
  Position durable_end = 1;  // The log is durable before this, and of this generation from it on.
};
static_assert(sizeof(Superblock) == 56);

// A checkpoint is a pass that logs every shard's image, in key order, between other records. Once
// it is complete, the log before its start is not needed.
struct CheckpointState {
  Position complete_start = 1;  // Of the last complete pass.
  Position pass_start = 0;      // Zero if none is under way.
  ShardKey next_key{};
  std::uint32_t next_page = 0;
  std::uint32_t reserved_zero = 0;
};

// Begins every log block, and is followed by whole records.
struct LogHeader {
  static constexpr std::uint32_t kMagic = 0x4c4b5241;  // "ARKL"

  // Puts the header and its checksum into a block that already holds the records.
  void Seal(MutableBytes block) const;
  // Nothing unless `block` is whole, and was written at `position` in this life of the disk.
  static std::optional<LogHeader> Check(Bytes block, const Superblock& superblock,
                                        Position position);

  std::uint32_t magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the rest of the block.
  std::uint64_t salt = 0;
  Position position = 0;
  Position batch_start = 0;  // Everything before this was durable when the block was written.
  std::uint32_t generation = 0;
  std::uint32_t record_bytes = 0;
  std::uint64_t data_crc64 = 0;  // Of the data that its records wrote.
  CheckpointState checkpoint{};  // After its last record.
};
static_assert(sizeof(LogHeader) == 88);

inline constexpr std::size_t kLogRecordBytesMax = kBlockBytes - sizeof(LogHeader);

// Independent of the blocks' own checksums, which may be wrong on purpose, and which are all alike
// for blocks that end in their own CRC32C.
std::uint64_t DataCrc64(Bytes bytes, std::uint64_t so_far);

}  // namespace ark::engine
