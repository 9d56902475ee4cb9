#pragma once

// A resolved point, and how it is read from the stores over the data path; docs/formats/store.md
// describes the requests. libark includes this, so it needs neither protobuf nor zstd.

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// A volume's address space is dealt to its lanes in stripes.
inline constexpr std::uint64_t kLaneStripeBytes = 64 * kMiB;
inline constexpr std::uint32_t kLanesMax = 64;
constexpr std::uint32_t LaneOf(std::uint64_t offset, std::size_t lanes) {
  return static_cast<std::uint32_t>(offset / kLaneStripeBytes % lanes);
}

// Names one lane of one volume, in any store. Stores outlive clusters, whose volume ids repeat.
struct HistoryKey {
  ClusterId cluster{};
  VolumeId volume{};
  std::uint32_t lane = 0;
  friend constexpr auto operator<=>(const HistoryKey&, const HistoryKey&) = default;
};

struct PointLane {
  Stamp stamp{};
  std::vector<std::string> homes{};  // Data-path addresses of the stores that hold the point.
  friend bool operator==(const PointLane&, const PointLane&) = default;
};

// All that is needed to read a point.
struct PointDescriptor {
  ClusterId cluster{};
  VolumeId volume{};
  std::string name{};  // The volume's, for messages.
  WallTime time{};     // The instant that was resolved.
  std::uint64_t size = 0;
  std::vector<PointLane> lanes{};
  std::string ticket{};  // Encoded, for a reader without credentials of its own. A secret.
  friend bool operator==(const PointDescriptor&, const PointDescriptor&) = default;
};

std::string EncodePoint(const PointDescriptor& point);
Result<PointDescriptor> DecodePoint(Bytes bytes);

// The meta of Op::kOpenPoint. The caller picks a handle and puts it in the header's `sequence`,
// here and in each kRead, kPointExtents and kClosePoint. An open point is not merged away.
struct OpenPointRequest {
  ClusterId cluster{};
  VolumeId volume{};
  Stamp stamp{};
  std::uint64_t lane = 0;
};
static_assert(sizeof(OpenPointRequest) == 40);

// Op::kPointExtents has a ByteRange as its meta. The reply's meta is an array of these: ascending,
// without gaps from the start of the range, and perhaps not to its end.
struct PointExtent {
  std::uint64_t length = 0;
  std::uint64_t state = 0;  // A BlockState.
};

}  // namespace ark
