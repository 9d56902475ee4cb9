#pragma once

#include <cstdint>
#include <random>

namespace ark {

// From the system's entropy, and never zero.
inline std::uint64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(1)(entropy);
}

}  // namespace ark
