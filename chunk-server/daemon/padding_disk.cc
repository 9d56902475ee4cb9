#include "chunk-server/daemon/padding_disk.h"

#include <algorithm>

namespace ark {
namespace {

// A larger write spreads the commit over enough data, and its successor would repeat the padding.
constexpr std::uint64_t kPaddedBytesMax = 128 * kKiB;

}  // namespace

PaddingDisk::PaddingDisk(Loop& loop, Disk& inner, std::span<const ByteRange> unwritten)
    : inner_(inner), padded_(loop) {
  for (const ByteRange& range : unwritten) {
    const std::uint64_t end = range.end() / kChunkBytes;
    for (std::uint64_t chunk = DivideUp(range.offset, kChunkBytes); chunk < end; ++chunk) {
      if (chunks_.size() < end) chunks_.resize(end, Chunk::kWritten);
      chunks_[chunk] = Chunk::kUnwritten;
    }
  }
}

std::span<PaddingDisk::Chunk> PaddingDisk::ChunksOf(ByteRange range) {
  const std::size_t first = std::min(range.offset / kChunkBytes, chunks_.size());
  const std::size_t end = std::min(DivideUp(range.end(), kChunkBytes), chunks_.size());
  return std::span(chunks_).subspan(first, end - first);
}

Task<Status> PaddingDisk::Write(std::uint64_t offset, std::span<const Buffer> parts) {
  ByteRange range{offset, 0};
  for (const Buffer& part : parts) range.length += part.size();
  if (std::ranges::all_of(ChunksOf(range), [](Chunk chunk) { return chunk == Chunk::kWritten; })) {
    return inner_.Write(offset, parts);
  }
  return WriteFirst(range, {parts.begin(), parts.end()});
}

Task<Status> PaddingDisk::WriteFirst(ByteRange range, std::vector<Buffer> parts) {
  const std::span<Chunk> chunks = ChunksOf(range);
  while (std::ranges::count(chunks, Chunk::kPadding) > 0) co_await padded_.Wait();
  const auto padding = [&](std::uint64_t edge, std::uint64_t bytes) {
    const std::span<Chunk> chunk = ChunksOf({edge, 1});
    const bool wanted =
        range.length <= kPaddedBytesMax && !chunk.empty() && chunk[0] == Chunk::kUnwritten;
    if (wanted && zeros_.empty()) zeros_ = Buffer::Zeroed(kChunkBytes);
    return wanted ? zeros_.Slice(0, bytes) : Buffer();
  };
  const Buffer before = padding(range.offset, range.offset % kChunkBytes);
  const Buffer after = padding(range.end() - 1, RoundUp(range.end(), kChunkBytes) - range.end());
  if (before.empty() && after.empty()) {
    std::ranges::fill(chunks, Chunk::kWritten);
    co_return co_await inner_.Write(range.offset, parts);
  }
  if (!before.empty()) parts.insert(parts.begin(), before);
  if (!after.empty()) parts.push_back(after);
  std::ranges::fill(chunks, Chunk::kPadding);
  const Status status = co_await inner_.Write(range.offset - before.size(), parts);
  std::ranges::fill(chunks, Chunk::kWritten);
  padded_.WakeAll();
  co_return status;
}

}  // namespace ark
