// ARK_SEEDS=FIRST:COUNT chooses the storms. With a single seed, the run is logged.

#include "tests/sim/storm.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "base/log.h"

namespace ark {
namespace {

// Fewer cannot be expected to reach every rare path.
constexpr std::uint64_t kSeedsForCoverage = 500;

TEST(Storm, EveryPromiseHoldsAndEveryFaultIsReached) {
  std::uint64_t first = 0;
  std::uint64_t count = kSeedsForCoverage;
  if (const char* seeds = std::getenv("ARK_SEEDS")) {
    char* rest = nullptr;
    first = std::strtoull(seeds, &rest, 10);
    count = *rest == ':' ? std::strtoull(rest + 1, nullptr, 10) : 1;
  }
  if (count == 1) SetLogSink([](LogLevel, std::string_view line) { fmt::print("{}\n", line); });

  std::map<std::string, std::uint64_t> storms_reaching;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const StormOutcome outcome = RunStorm({.seed = seed});
    EXPECT_TRUE(outcome.violation.empty())
        << "violation: " << outcome.violation << "; replay with ARK_SEEDS=" << seed;
    for (const auto& [what, times] : outcome.reached) storms_reaching[what] += times > 0 ? 1 : 0;
  }
  SetLogSink(nullptr);
  for (const auto& [what, storms] : storms_reaching) {
    fmt::print("{:6} of {} storms: {}\n", storms, count, what);
    EXPECT_TRUE(storms > 0 || count < kSeedsForCoverage) << "never reached: " << what;
  }
}

// A flipped bit makes a reply's length huge, and the rest of it never comes.
TEST(Storm, ADamagedLengthDoesNotHangItsCaller) {
  for (const std::uint64_t seed : {6728, 7805, 8249}) {
    EXPECT_EQ(RunStorm({.seed = seed}).violation, "");
  }
}

TEST(Storm, AShardFreedDuringAFailedReadDoesNotReadAsZeros) {
  EXPECT_EQ(RunStorm({.seed = 1079}).violation, "");
}

TEST(Storm, ASeedReplaysExactly) {
  EXPECT_EQ(RunStorm({.seed = 7}).reached, RunStorm({.seed = 7}).reached);
  EXPECT_NE(RunStorm({.seed = 7}).reached, RunStorm({.seed = 8}).reached);
}

TEST(Storm, DevicesThatDoNotFlushAreFoundOut) {
  std::uint64_t seed = 0;
  while (seed < 100 && RunStorm({.seed = seed, .ignore_syncs = true}).violation.empty()) ++seed;
  EXPECT_LT(seed, 100U);
}

}  // namespace
}  // namespace ark
