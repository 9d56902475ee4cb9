#pragma once

// A reader that is not the writer must not be answered by a deposed primary. The primary either
// confirms its term with the replicas for each read, or holds a lease: a confirmation for which
// each replica promises to help no later term until it has run out.
//
// A lease relies on monotonic clocks that run at nearly one rate, so only guests ask for it. What
// is read for the history, an export or a restore is always confirmed.

#include <cstdint>

#include "base/clock.h"

namespace ark {

// A FrameHeader flag. On kRead, a lease is proof enough; on kConfirm, the primary takes one.
inline constexpr std::uint8_t kFlagLease = 8;

// As the primary counts it, from before it asked. A change of primary may have to wait this
// long, also a planned one, which is to stall no guest for 200 ms.
inline constexpr Duration kReadLease = 100ms;
// As a replica counts it, from when it answered.
inline constexpr Duration kReadLeasePromise = kReadLease + kReadLease / 8;

}  // namespace ark
