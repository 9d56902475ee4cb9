#pragma once

#include <algorithm>
#include <cstdint>

#include "base/task_window.h"
#include "base/units.h"
#include "proto/blocks.h"

namespace ark {

// Requests in flight for one call.
inline constexpr std::size_t kPiecesMax = 32;

inline ByteRange Intersect(ByteRange a, ByteRange b) {
  const std::uint64_t begin = std::max(a.offset, b.offset);
  return {begin, std::max(begin, std::min(a.end(), b.end())) - begin};
}

template <typename Start>
Task<Status> InManyPieces(ByteRange range, std::uint64_t unit, Start start) {
  TaskWindow window(kPiecesMax);
  for (std::uint64_t at = RoundDown(range.offset, unit); at < range.end(); at += unit) {
    const bool healthy = co_await window.Room();
    if (!healthy) break;
    window.Add(start(Intersect(range, {at, unit})));
  }
  co_return co_await window.Finish();
}

// Calls `start` for each part of `range` between multiples of `unit`, in order.
template <typename Start>
Task<Status> InPieces(ByteRange range, std::uint64_t unit, Start start) {
  if (range.offset % unit + range.length <= unit) return start(range);
  return InManyPieces(range, unit, start);
}

// Deals blocks out from the first on, without copying them.
class BlockCutter {
 public:
  explicit BlockCutter(const Blocks& blocks) : blocks_(blocks) {}

  Blocks Take(std::size_t count) {
    Buffer infos = blocks_.infos.Slice(taken_ * sizeof(BlockInfo), count * sizeof(BlockInfo));
    const std::size_t data_bytes =
        kBlockBytes * static_cast<std::size_t>(std::ranges::count(
                          infos.As<BlockInfo>(), BlockState::kData, &BlockInfo::state));
    taken_ += count;
    data_taken_ += data_bytes;
    return {std::move(infos), blocks_.data.Slice(data_taken_ - data_bytes, data_bytes)};
  }

 private:
  const Blocks& blocks_;
  std::size_t taken_ = 0;
  std::size_t data_taken_ = 0;
};

}  // namespace ark
