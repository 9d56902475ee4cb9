#include "chunk-server/daemon/tuning.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/cpus.h"
#include "base/text/quantities.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr Duration kPollMax = 10s;

// Code, stacks, the cluster map and the link to the manager.
constexpr std::uint64_t kProcessBytes = 20 * kMiB;
// Requests take 15 MiB of this, idle buffers 6, connections 5, and settling and repair 8.
constexpr std::uint64_t kWorkingBytesMin = 36 * kMiB;
constexpr std::uint64_t kWorkingMultipleMax = 16;
constexpr std::uint64_t kIndexBytesMin = kMiB;
// Half as much again as dense shards need, for those that are not.
constexpr std::uint64_t kShareBytesPerIndexByte = 240;

}  // namespace

Result<std::vector<unsigned>> ParseUsableCpus(std::string_view text) {
  ARK_ASSIGN(std::vector<unsigned> cpus, ParseCpus(text));
  ARK_TRY(CheckCpus(cpus));
  return cpus;
}

Result<Duration> ParsePoll(std::string_view text) {
  ARK_ASSIGN(const Duration poll, ParseDuration(text));
  if (poll <= kPollMax) return poll;
  return Error(ErrorCode::kInvalid,
               fmt::format("{} is {}, and polling lasts at most {}; give a unit, as in 100us",
                           Quote(text), FormatDuration(poll), FormatDuration(kPollMax)));
}

Status CheckMemoryLimit(std::uint64_t limit, std::uint64_t threads) {
  const std::uint64_t least = kProcessBytes + threads * (kWorkingBytesMin + kIndexBytesMin);
  if (limit == 0 || limit >= least) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("{} of memory is too little: a chunk server with {} thread{} needs {}, "
                           "and 2.75 GiB more for each TiB that it is to hold",
                           FormatSize(limit), threads, threads == 1 ? "" : "s", FormatSize(least)));
}

MemoryPlan PlanMemory(std::uint64_t limit, std::uint64_t threads, std::uint64_t share_bytes) {
  const std::uint64_t own = (limit - kProcessBytes) / threads;
  const std::uint64_t full_index = std::max(share_bytes / kShareBytesPerIndexByte, kIndexBytesMin);
  // Only half of what is spare, and not in steps: a higher limit must never shrink the index, or a
  // server could not start with the data that it has.
  const std::uint64_t spare = own - std::min(own, full_index);
  const std::uint64_t working =
      std::clamp(spare / 2, kWorkingBytesMin, kWorkingMultipleMax * kWorkingBytesMin);
  const auto scaled = [working](std::uint64_t least) { return least * working / kWorkingBytesMin; };
  return {.index_bytes = own - working,
          .idle_buffer_bytes = scaled(6 * kMiB),
          .settling_copies = scaled(4),
          .requests = {.guest_bytes = scaled(6 * kMiB),
                       .peer_bytes = scaled(6 * kMiB),
                       .fill_bytes = scaled(3 * kMiB),
                       .connections = scaled(256)}};
}

}  // namespace ark
