#pragma once

// The operator's settings for ark-chunk. `ark up` checks them too, before it starts anything.

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/result.h"
#include "base/units.h"
#include "proto/admission.h"

namespace ark {

// A list of CPUs that this process can pin threads to.
Result<std::vector<unsigned>> ParseUsableCpus(std::string_view text);
Result<Duration> ParsePoll(std::string_view text);

// Without a memory limit. One connection's 16 MiB is then less than half of a share.
inline constexpr Allowances kDefaultAllowances{.guest_bytes = 48 * kMiB,
                                               .peer_bytes = 48 * kMiB,
                                               .fill_bytes = 24 * kMiB,
                                               .connections = 16384};

// One thread's part of the memory limit.
struct MemoryPlan {
  std::uint64_t index_bytes = 0;
  std::uint64_t idle_buffer_bytes = 0;
  std::size_t settling_copies = 0;  // Of up to 1 MiB each.
  Allowances requests{};
};

// A `limit` of zero is none.
Status CheckMemoryLimit(std::uint64_t limit, std::uint64_t threads);
// Requires a limit that passes the check. Requests get more than their least only from what a full
// share's index cannot need.
MemoryPlan PlanMemory(std::uint64_t limit, std::uint64_t threads, std::uint64_t share_bytes);

}  // namespace ark
