#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>

#include "base/units.h"

namespace ark {

// A set of bytes, kept as ranges that neither overlap nor touch.
class RangeSet {
 public:
  void Add(ByteRange range) {
    if (range.length == 0) return;
    std::uint64_t begin = range.offset;
    std::uint64_t end = range.end();
    auto next = ends_.upper_bound(begin);
    if (next != ends_.begin() && std::prev(next)->second >= begin) --next;
    for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) {
      begin = std::min(begin, next->first);
      end = std::max(end, next->second);
    }
    ends_.emplace_hint(next, begin, end);
  }

  // Removes everything outside `bounds`.
  void Clip(ByteRange bounds) {
    while (!empty() && ends_.begin()->first < bounds.offset) {
      TakeFirst(bounds.offset - ends_.begin()->first);
    }
    ends_.erase(ends_.lower_bound(bounds.end()), ends_.end());
    if (!empty()) ends_.rbegin()->second = std::min(ends_.rbegin()->second, bounds.end());
  }

  // Removes and returns the start of the first range. Requires !empty().
  ByteRange TakeFirst(std::uint64_t length_max) {
    const auto [begin, end] = *ends_.begin();
    const ByteRange taken{begin, std::min(end - begin, length_max)};
    ends_.erase(ends_.begin());
    if (taken.end() < end) ends_.emplace(taken.end(), end);
    return taken;
  }

  // The shortest range that holds all of it.
  ByteRange Hull() const {
    if (empty()) return {};
    return {ends_.begin()->first, ends_.rbegin()->second - ends_.begin()->first};
  }
  bool empty() const { return ends_.empty(); }

 private:
  std::map<std::uint64_t, std::uint64_t> ends_;  // By offset.
};

}  // namespace ark
