#include "client/restoring/parent.h"

#include <algorithm>
#include <cstring>

#include "base/copy.h"
#include "base/crc32c.h"

namespace ark {

ByteRange Overlap(ByteRange a, ByteRange b) {
  const std::uint64_t begin = std::max(a.offset, b.offset);
  return {begin, std::max(begin, std::min(a.end(), b.end())) - begin};
}

void Coalesce(std::vector<ByteRange>& ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::vector<ByteRange> joined;
  for (const ByteRange& range : ranges) {
    if (joined.empty() || range.offset > joined.back().end()) joined.push_back(range);
    joined.back().length = std::max(joined.back().end(), range.end()) - joined.back().offset;
  }
  ranges = std::move(joined);
}

Task<Result<Blocks>> ReadAsBlocks(BlockDevice& device, ByteRange range, std::uint64_t limit) {
  const Buffer data = Buffer::Allocate(range.length);
  const ByteRange readable = Overlap(range, {0, std::min(limit, device.size())});
  std::ranges::fill(data.bytes().subspan(readable.length), std::byte{0});
  MemorySink sink(range.offset, data.bytes());
  if (readable.length > 0) {
    ARK_CO_TRY(co_await device.Read(readable, sink));
  }
  const Buffer infos = Buffer::Allocate(range.length / kBlockBytes * sizeof(BlockInfo));
  std::size_t at = 0;
  std::size_t kept = 0;
  for (BlockInfo& info : infos.As<BlockInfo>()) {
    const Bytes block = data.bytes().subspan(std::exchange(at, at + kBlockBytes), kBlockBytes);
    info = {.state = BlockState::kZero};
    if (IsAllZero(block)) continue;
    info = {.crc32c = Crc32c(block), .state = BlockState::kData};
    if (block.data() != data.data() + kept) CopyBytes(block, data.data() + kept);
    kept += kBlockBytes;
  }
  Blocks blocks{infos, data.Slice(0, kept)};
  co_return blocks;
}

Task<Result<std::vector<ByteRange>>> FindDataIn(BlockDevice& device, ByteRange range) {
  std::vector<ByteRange> spans;
  for (ByteRange rest = Overlap(range, {0, device.size()}); rest.length > 0;) {
    ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await device.BlockStatus(rest));
    if (extents.empty() || extents.back().range.end() <= rest.offset) {
      co_return Error(ErrorCode::kCorrupt, "a disk does not say where its data is");
    }
    for (const Extent& extent : extents) {
      const ByteRange data = Overlap(extent.range, rest);
      if (extent.state != BlockState::kData || data.length == 0) continue;
      if (spans.empty() || data.offset > RoundUp(spans.back().end(), kMiB)) spans.push_back(data);
      spans.back().length = data.end() - spans.back().offset;
    }
    rest = Overlap(rest, {extents.back().range.end(), kVolumeBytesMax});
  }
  co_return spans;
}

}  // namespace ark
