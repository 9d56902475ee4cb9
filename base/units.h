#pragma once

#include <cstdint>

namespace ark {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = kKiB * kKiB;
inline constexpr std::uint64_t kGiB = kMiB * kKiB;
inline constexpr std::uint64_t kTiB = kGiB * kKiB;

// Guests address sectors; checksums, presence and allocation go by blocks.
inline constexpr std::uint64_t kSectorBytes = 512;
inline constexpr std::uint64_t kBlockBytes = 4 * kKiB;
inline constexpr std::uint64_t kVolumeBytesMax = 64 * kTiB;

constexpr std::uint64_t DivideUp(std::uint64_t n, std::uint64_t unit) {
  return (n + unit - 1) / unit;
}
constexpr std::uint64_t RoundUp(std::uint64_t n, std::uint64_t unit) {
  return DivideUp(n, unit) * unit;
}
constexpr std::uint64_t RoundDown(std::uint64_t n, std::uint64_t unit) { return n - n % unit; }

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  constexpr std::uint64_t end() const { return offset + length; }
  constexpr bool Overlaps(const ByteRange& other) const {
    return offset < other.end() && other.offset < end();
  }
  friend constexpr bool operator==(const ByteRange&, const ByteRange&) = default;
};

// The numbers are stored and travel on the wire.
enum class BlockState : std::uint8_t {
  kAbsent = 0,  // Never written: reads from the volume's parent, or as zeros without one.
  kZero = 1,
  kData = 2,
};

}  // namespace ark
