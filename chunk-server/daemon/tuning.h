#pragma once

// The operator's settings for ark-chunk. `ark up` checks them too, before it starts anything.

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

// A list of CPUs that this process can pin threads to.
Result<std::vector<unsigned>> ParseUsableCpus(std::string_view text);
Result<Duration> ParsePoll(std::string_view text);

// What requests may hold of one thread's memory. The kinds have a share each, because a guest's
// write waits for peers' requests on other servers, and a fill for as long as repair is paused.
struct Allowances {
  std::uint64_t guest_bytes = 0;
  std::uint64_t peer_bytes = 0;
  std::uint64_t fill_bytes = 0;
  std::size_t connections = 0;
};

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
