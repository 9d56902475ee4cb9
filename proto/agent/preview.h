#pragma once

// libvirt has QEMU open a disk that is being plugged in before it tells anybody, and records it
// only once QEMU has the device. So a domain may learn the size of a disk that it has not been
// granted, and its requests then wait for the grant.

#include <cstdint>

#include "base/clock.h"
#include "base/units.h"

namespace ark {

// The answer to AgentOp::kPreview.
struct Preview {
  std::uint64_t size = 0;
  std::int64_t point_ns = 0;  // Zero for a volume.
};

// The listener makes a round every 2 s, even if it misses libvirt's event.
inline constexpr Duration kGrantPatience = 10s;
inline constexpr Duration kGrantRecheck = 50ms;

// While it makes the device, and so before the grant can come, QEMU reads the partition table to
// guess a geometry. If that read fails, it guesses from the size.
constexpr bool IsGeometryProbe(ByteRange first_read) {
  return first_read.offset == 0 && first_read.length == kSectorBytes;
}

}  // namespace ark
