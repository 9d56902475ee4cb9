#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace ark {

// Returns the end of the copy. Use this for data: GCC 12 compiles std::ranges::copy from constant
// bytes to a loop over single bytes, which is ten times as slow.
inline std::byte* CopyBytes(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
  return to + from.size();
}

}  // namespace ark
