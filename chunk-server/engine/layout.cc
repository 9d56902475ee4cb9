#include "chunk-server/engine/layout.h"

#include <fmt/core.h>
#include <isa-l/crc64.h>

#include <algorithm>

#include "base/copy.h"
#include "base/crc32c.h"
#include "base/vector_state.h"
#include "chunk-server/engine/record.h"

namespace ark::engine {
namespace {

// The magic and the checksum itself.
constexpr std::size_t kUncheckedBytes = 8;
// A log block is left when the next page does not fit, and the shard's header is then repeated.
constexpr std::uint64_t kImageBytesPerBlockMin =
    kLogRecordBytesMax - kPageBytesMax - 2 * sizeof(RecordHeader);

}  // namespace

Result<Geometry> Geometry::For(std::uint64_t disk_bytes) {
  if (disk_bytes < kDiskBytesMin || disk_bytes > kDiskBytesMax) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("one thread serves from {} MiB to {} TiB, not {} bytes",
                             kDiskBytesMin / kMiB, kDiskBytesMax / kTiB, disk_bytes));
  }
  Geometry geometry;
  geometry.disk_blocks = disk_bytes / kBlockBytes;
  // Twice what a disk full of dense shards needs.
  geometry.image_bytes_limit = std::max(geometry.disk_blocks * 16, 64 * kKiB);
  geometry.image_bytes_max = geometry.image_bytes_limit + geometry.image_bytes_limit / 8;
  geometry.image_blocks_max = geometry.image_bytes_max / kImageBytesPerBlockMin + 2;
  // Odd, so that damage at a power-of-two stride does not find both copies of a block.
  geometry.ring_blocks = (3 * geometry.image_blocks_max + 24) | 1;
  geometry.batch_log_blocks_max = std::min<std::uint64_t>(geometry.ring_blocks / 8, 64);
  geometry.data_blocks = geometry.disk_blocks - 2 - 2 * geometry.ring_blocks;
  const std::uint64_t spare_blocks = kCallBlocksMax + geometry.data_blocks / 128;
  geometry.capacity_bytes = (geometry.data_blocks - spare_blocks) * kBlockBytes;
  return geometry;
}

Buffer Superblock::Encode() const {
  Superblock sealed = *this;
  sealed.crc32c = Crc32c(BytesOf(sealed).subspan(kUncheckedBytes));
  Buffer block = Buffer::Zeroed(kBlockBytes);
  CopyBytes(BytesOf(sealed), block.data());
  return block;
}

Result<Superblock> Superblock::Decode(Bytes block) {
  const auto superblock = LoadAs<Superblock>(block);
  if (superblock.magic != kMagic) return Error(ErrorCode::kNotFound, "there is no superblock");
  if (superblock.crc32c != Crc32c(BytesOf(superblock).subspan(kUncheckedBytes))) {
    return Error(ErrorCode::kCorrupt, "the superblock fails its checksum");
  }
  if (superblock.version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the device has format version {}, and this program knows only {}; "
                             "use a newer ark-chunk",
                             superblock.version, kVersion));
  }
  return superblock;
}

void LogHeader::Seal(MutableBytes block) const {
  CopyBytes(BytesOf(*this), block.data());
  std::ranges::fill(block.subspan(sizeof(LogHeader) + record_bytes), std::byte{0});
  const std::uint32_t crc = Crc32c(block.subspan(kUncheckedBytes));
  CopyBytes(BytesOf(crc), block.data() + offsetof(LogHeader, crc32c));
}

std::optional<LogHeader> LogHeader::Check(Bytes block, const Superblock& superblock,
                                          Position position) {
  const auto header = LoadAs<LogHeader>(block);
  // A write that a crash cut off lingers beyond the end of the log, under an older generation.
  const bool current =
      position < superblock.durable_end || header.generation == superblock.generation;
  if (header.magic != kMagic || header.salt != superblock.salt || header.position != position ||
      !current || header.record_bytes > kLogRecordBytesMax ||
      header.crc32c != Crc32c(block.subspan(kUncheckedBytes))) {
    return std::nullopt;
  }
  return header;
}

std::uint64_t DataCrc64(Bytes bytes, std::uint64_t so_far) {
  const std::uint64_t crc =
      crc64_ecma_refl(so_far, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  ClearVectorState();
  return crc;
}

}  // namespace ark::engine
