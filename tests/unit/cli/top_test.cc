// What operators read: the figures of `ark top`, and the fields of JSON logs.

#include <gtest/gtest.h>

#include "base/log_fields.h"
#include "cli/top_view.h"

namespace ark {
namespace {

TEST(Top, RatesAndQuantilesAreThoseOfTheInterval) {
  IoCounts<std::uint64_t> before{.microseconds = 7, .bytes = 1000, .failures = 1};
  before.requests[LatencyBucketOf(5s)] = 1000;
  IoCounts<std::uint64_t> after = before;
  after.requests[LatencyBucketOf(1ms)] += 100;
  after.requests[LatencyBucketOf(100ms)] += 100;
  after.microseconds += 8'000'000;
  after.bytes += 4000;
  after.failures += 2;
  const IoRates rates = RatesBetween(before, after, 2s);
  EXPECT_EQ(rates.iops, 100);
  EXPECT_EQ(rates.bytes_per_second, 2000);
  EXPECT_EQ(rates.errors, 2U);
  EXPECT_EQ(rates.mean, 40ms);
  EXPECT_EQ(rates.p50, 1ms);
  EXPECT_EQ(rates.p99, 99ms);
  EXPECT_EQ(RatesBetween(after, after, 2s).p99, std::nullopt);
}

TEST(Top, ARestartedAgentCountsFromZeroAndTheLastBucketHasNoEnd) {
  IoCounts<std::uint64_t> before;
  IoCounts<std::uint64_t> after;
  before.requests.front() = 500;
  after.requests.back() = 4;
  const IoRates rates = RatesBetween(before, after, 1s);
  EXPECT_EQ(rates.iops, 4);
  EXPECT_EQ(rates.p50, 10s);
}

TEST(Top, PutsTheWorstFirstAndCountsWhatDoesNotFit) {
  std::vector<TopVolume> volumes{
      {.name = "busy", .protection = Protection::kCurrent, .point_age = 0s},
      {.name = "hung", .pending = 1, .longest_wait = 30s},
      {.name = "unheard", .protection = Protection::kStalled},
      {.name = "behind", .protection = Protection::kCatchingUp, .point_age = 90s}};
  volumes[0].io[1] = {.iops = 1234, .bytes_per_second = 1024, .p99 = 20ms};
  const auto order = [&volumes](std::string_view key) {
    SortVolumes(volumes, key);
    std::string names;
    for (const TopVolume& volume : volumes) names += volume.name + " ";
    return names;
  };
  EXPECT_EQ(order("name"), "behind busy hung unheard ");
  EXPECT_EQ(order("age"), "unheard behind busy hung ");
  EXPECT_EQ(order("iops"), "busy behind hung unheard ");
  EXPECT_EQ(order("latency"), "hung busy behind unheard ");
  const std::string text = VolumesAsText(volumes, 2);
  for (const char* part : {"30s", "1234", "1 KiB/s", "20ms", "and 2 more"}) {
    EXPECT_NE(text.find(part), std::string::npos) << part << " is not in\n" << text;
  }
}

TEST(LogFields, NameWhatTheMessageIsAboutAndSurviveAnyBytes) {
  EXPECT_EQ(LogFields("volume 'db', in restore 'x': store 's-1' and store 's-2' are full"),
            R"("message":"volume 'db', in restore 'x': store 's-1' and store 's-2' are full",)"
            R"("volume":"db","store":"s-1")");
  EXPECT_EQ(LogFields("\"\n\xff volume 'cut"), "\"message\":\"\\\"\\n\uFFFD volume 'cut\"");
}

}  // namespace
}  // namespace ark
