#include "client/restoring/parent.h"

#include <algorithm>

#include "base/copy.h"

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
  co_return WithExplicitZeros(Blocks::OfData(data));
}

Blocks WithExplicitZeros(Blocks blocks) {
  std::byte* kept = blocks.data.data();
  blocks.ForEach([&kept](std::size_t /*index*/, BlockInfo& info, Bytes bytes) {
    if (IsAllZero(bytes)) {
      info = {.state = BlockState::kZero};
    } else {
      kept = bytes.data() == kept ? kept + bytes.size() : CopyBytes(bytes, kept);
    }
  });
  blocks.data = blocks.data.Slice(0, static_cast<std::size_t>(kept - blocks.data.data()));
  return blocks;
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
