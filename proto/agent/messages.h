#pragma once

// The bodies of the messages on the agent's socket. Each is a padding-free struct, followed by the
// text or bytes that AgentOp names.

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/codec.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// How many changes a tee remembers the places of, which bounds its answer to kChanges.
inline constexpr std::size_t kRememberedChangesMax = 256 * kKiB;

// What an operator can change while a volume is attached.
struct Settings {
  std::uint64_t protect = 0;
  std::uint64_t iops_limit = 0;  // Zero means none.
  std::uint64_t bytes_per_second_limit = 0;
  friend bool operator==(const Settings&, const Settings&) = default;
};

// The right to write one volume in one epoch.
struct Lease {
  VolumeId volume{};
  WriterEpoch epoch{};
  std::uint64_t token = 0;  // Opaque to libark.
};

struct ActivateRequest {
  Lease lease{};  // With epoch zero for a new lease; otherwise the one to resume.
  std::uint64_t bulk = 0;
  // For a new lease; see AcquireWriterRequest.
  std::uint64_t tenure = 0;
  std::uint64_t resume = 0;
};

struct VolumeInfo {
  Lease lease{};  // Only the volume, unless this answers kActivate.
  std::uint64_t size = 0;
  std::uint64_t parent_size = 0;  // Below this, absent blocks are still those of a parent.
  Settings settings{};
};

enum class SyncMode : std::uint8_t {
  kDurable = 0,  // Waits for stores that are away, and survives their loss of power.
  kGlance = 1,   // Answers as soon as every store has answered or failed.
};

struct SyncRequest {
  std::int64_t limit_ns = 0;
  std::uint64_t mode = 0;  // A SyncMode.
};

enum class Protection : std::uint8_t { kCurrent = 0, kCatchingUp = 1, kStalled = 2, kOff = 3 };

struct SyncReply {
  std::uint64_t protection = 0;  // kCurrent if the stores hold all that was asked for.
  std::int64_t lag_ns = 0;
  std::int64_t point_ns = 0;  // If current: a Unix time, since the request, that is a point.
};

// A volume and its creation, or a snapshot and its instant.
struct ListedName {
  std::int64_t unix_ns = 0;
  std::array<char, 128> name{};  // Padded with zeros.
};

template <typename Head>
struct Body {
  Head head;
  std::string_view rest;
};

template <typename Head>
std::string EncodeBody(const Head& head, std::string_view rest = {}) {
  return std::string(AsText(BytesOf(head))).append(rest);
}

template <typename Head>
Result<Body<Head>> DecodeBody(std::string_view body) {
  if (body.size() < sizeof(Head)) {
    return Error(ErrorCode::kInvalid, "a message on the agent's socket is too short");
  }
  return Body<Head>{LoadAs<Head>(AsBytes(body)), body.substr(sizeof(Head))};
}

inline std::string EncodeRanges(std::span<const ByteRange> ranges) {
  return std::string(AsText(std::as_bytes(ranges)));
}

inline Result<std::vector<ByteRange>> DecodeRanges(std::string_view body) {
  Decoder decoder(AsBytes(body));
  std::vector<ByteRange> ranges;
  while (decoder.ok() && decoder.remaining() > 0) {
    const auto range = ranges.emplace_back(decoder.Get<ByteRange>());
    decoder.Require(range.offset <= kVolumeBytesMax && range.length <= kVolumeBytesMax &&
                    range.offset % kSectorBytes == 0 && range.length % kSectorBytes == 0);
  }
  if (!decoder.ok()) return Error(ErrorCode::kInvalid, "the writer's list of changes is malformed");
  return ranges;
}

}  // namespace ark
