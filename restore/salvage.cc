#include "restore/salvage.h"

#include <algorithm>

namespace ark {
namespace {

// Where the source cannot say what is data, this much is read to find out.
constexpr std::uint64_t kBlindBytes = kMiB;

template <typename T>
bool IsDamage(const Result<T>& result) {
  return result.Is(ErrorCode::kCorrupt) || result.Is(ErrorCode::kIo);
}

}  // namespace

Task<Result<std::vector<Extent>>> SalvagingSource::Map(ByteRange range) {
  while (true) {
    auto extents = co_await damaged_.Map(range);
    if (!IsDamage(extents)) co_return extents;
    if (range.length <= kBlindBytes) break;
    range.length = RoundUp(range.length / 2, kBlockBytes);
  }
  co_return std::vector(1, Extent{range, BlockState::kData});
}

Task<Status> SalvagingSource::Read(std::uint64_t offset, MutableBytes into) {
  Status whole = co_await damaged_.Read(offset, into);
  if (!IsDamage(whole)) co_return whole;
  for (std::size_t at = 0; at < into.size(); at += kBlockBytes) {
    const MutableBytes block = into.subspan(at, std::min(kBlockBytes, into.size() - at));
    Status part = co_await damaged_.Read(offset + at, block);
    if (part) continue;
    if (!IsDamage(part)) co_return part;
    std::ranges::fill(block, std::byte{0});
    lost_.push_back({offset + at, block.size()});
  }
  co_return Status();
}

std::vector<ByteRange> SalvagingSource::Lost() const {
  std::vector<ByteRange> blocks = lost_;
  std::ranges::sort(blocks, {}, &ByteRange::offset);
  std::vector<ByteRange> ranges;
  for (const ByteRange& block : blocks) {
    if (ranges.empty() || ranges.back().end() != block.offset) ranges.push_back({block.offset, 0});
    ranges.back().length += block.length;
  }
  return ranges;
}

}  // namespace ark
