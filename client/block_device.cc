#include "client/block_device.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/copy.h"

namespace ark {

void MemorySink::OnData(std::uint64_t offset, Bytes bytes) {
  CopyBytes(bytes, into_.subspan(offset - offset_).data());
}

void MemorySink::OnHole(ByteRange range, BlockState /*state*/) {
  std::ranges::fill(into_.subspan(range.offset - offset_, range.length), std::byte{0});
}

void AppendExtent(std::vector<Extent>& extents, Extent extent) {
  if (extent.range.length == 0) return;
  if (!extents.empty() && extents.back().state == extent.state &&
      extents.back().range.end() == extent.range.offset) {
    extents.back().range.length += extent.range.length;
  } else {
    extents.push_back(extent);
  }
}

Status DeliverBlocks(const Blocks& blocks, ByteRange range, ReadSink& sink) {
  if (blocks.CountDamaged() > 0) {
    return Error(ErrorCode::kCorrupt, fmt::format("the {} bytes at offset {} fail their checksum",
                                                  range.length, range.offset));
  }
  const std::uint64_t base = RoundDown(range.offset, kBlockBytes);
  blocks.ForEach([&](std::size_t index, const BlockInfo& info, Bytes bytes) {
    const std::uint64_t block = base + index * kBlockBytes;
    const std::uint64_t begin = std::max(block, range.offset);
    const std::uint64_t length = std::min(block + kBlockBytes, range.end()) - begin;
    if (info.state == BlockState::kData) {
      sink.OnData(begin, bytes.subspan(begin - block, length));
    } else {
      sink.OnHole({begin, length}, info.state);
    }
  });
  return {};
}

}  // namespace ark
