#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/buffer.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

inline constexpr std::uint32_t kThreadsMax = 64;

// Says whose a device is, and how it is cut into shares. Little-endian, and less than a sector, so
// it is never torn.
struct Label {
  static constexpr std::array<char, 8> kMagic = {'A', 'R', 'K', 'D', 'E', 'V', '\r', '\n'};
  static constexpr std::uint32_t kVersion = 1;
  // Before the first share. Both copies lie here, so wiping the head takes the device's identity.
  static constexpr std::uint64_t kHeadBytes = kMiB;
  static constexpr std::array<std::uint64_t, 2> kOffsets = {0, kHeadBytes / 2 + kBlockBytes};

  Buffer Encode() const;
  // kNotFound if it is something else, kCorrupt, or kUnsupported.
  static Result<Label> Decode(Bytes block);

  std::string UuidText() const;
  ByteRange Share(std::uint32_t thread) const {
    return {kHeadBytes + thread * share_bytes, share_bytes};
  }
  friend bool operator==(const Label&, const Label&) = default;

  std::array<char, 8> magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the fields below.
  std::uint32_t version = kVersion;
  std::uint64_t serial = 0;             // The copy with the higher one counts.
  std::array<std::uint8_t, 16> uuid{};  // New whenever the device is erased.
  ClusterId cluster{};                  // Zero until it has joined one.
  std::uint64_t share_bytes = 0;
  std::uint32_t threads = 0;
  std::uint32_t formatted = 0;                     // Zero until every share is.
  std::array<std::uint16_t, kThreadsMax> ports{};  // Where each share was last served.
};
static_assert(sizeof(Label) == 192);

}  // namespace ark
