#pragma once

// What both ends of an RDMA connection must agree on; docs/formats/rdma.md describes it.

#include <cstdint>

#include "base/buffer.h"
#include "base/result.h"
#include "base/units.h"

namespace ark::rdma {

// The private data of a connection's request and of its answer.
struct Terms {
  static constexpr std::uint32_t kMagic = 0x444b5241;  // "ARKD"
  static constexpr std::uint16_t kVersion = 1;
  // A window of 512 KiB, which is 40 µs at 100 Gb/s. Each end pins twice that.
  static constexpr std::uint16_t kCredits = 32;
  static constexpr std::uint32_t kMessageBytes = 16 * kKiB;
  // An empty message returns at least this many, so only a few can be on their way.
  static constexpr std::uint32_t kCreditsPerEmpty = 8;
  static constexpr std::uint32_t kEmptiesMax = kCredits / kCreditsPerEmpty;

  std::uint32_t magic = kMagic;
  std::uint16_t version = kVersion;
  std::uint16_t credits = kCredits;
  std::uint32_t message_bytes = kMessageBytes;
  friend bool operator==(const Terms&, const Terms&) = default;
};
static_assert(sizeof(Terms) == 12);

// The fabric pads private data with zeros.
inline Status CheckTerms(Bytes offered) {
  if (offered.size() < sizeof(Terms) || LoadAs<Terms>(offered).magic != Terms::kMagic) {
    return Error(ErrorCode::kInvalid, "the peer does not speak Ark's RDMA framing");
  }
  if (LoadAs<Terms>(offered) == Terms()) return {};
  return Error(ErrorCode::kUnsupported, "the two ends have different versions of the RDMA framing");
}

}  // namespace ark::rdma
