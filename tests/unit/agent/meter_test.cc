// The meter, from libark's counting to the agent's reading.

#include "client/attach/meter.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <numeric>
#include <optional>
#include <random>

#include "base/units.h"
#include "tests/sim/fake_clock.h"
#include "tests/support/results.h"

namespace ark {
namespace {

using Words = std::array<std::uint64_t, sizeof(MeterPage) / sizeof(std::uint64_t)>;

class MeterTest : public testing::Test {
 protected:
  MeterTest() { NewPage(); }

  void NewPage() {
    file = CreateMeter().value();
    reader.Follow(MapMeter(file).value());
    meter.WriteTo(MapMeter(file).value());
  }
  void Serve(IoKind kind, std::uint64_t bytes, Duration latency, Status outcome = {}) {
    Meter::Request request(meter, kind, bytes);
    clock.Advance(latency);
    (void)request.Finish(std::move(outcome));
  }
  MeterReader::Reading Read() { return reader.Read(clock.Now()); }

  FakeClock clock;
  Fd file;
  Meter meter{clock};
  MeterReader reader;
};

TEST_F(MeterTest, MatchesItsGoldenBytes) {
  Serve(IoKind::kRead, 512, 25us);
  Serve(IoKind::kWrite, 4096, 1ms + Duration(1));
  Serve(IoKind::kZero, kMiB, 11s, Error(ErrorCode::kIo, "no"));
  const Meter::Request pending(meter, IoKind::kRead, 512);
  Words golden{0x000000014d4b5241, 1, 1'011'001'025'001};
  golden[3] = 1, golden[22] = 25, golden[23] = 512;
  golden[31] = 1, golden[44] = 1000, golden[45] = 4096;
  golden[65] = 1, golden[66] = 11'000'000, golden[68] = 1;
  Words words{};
  ASSERT_EQ(pread(file.get(), words.data(), sizeof words, 0), sizeof words);
  EXPECT_EQ(words, golden);
}

TEST_F(MeterTest, RefusesAnotherVersionAndCannotBeCutShort) {
  EXPECT_NE(ftruncate(file.get(), 0), 0);
  ASSERT_EQ(pwrite(file.get(), "\2", 1, 4), 1);
  EXPECT_TRUE(FailsWith(MapMeter(file), ErrorCode::kUnsupported, "version 2"));
  ASSERT_EQ(pwrite(file.get(), "X", 1, 0), 1);
  EXPECT_TRUE(FailsWith(MapMeter(file), ErrorCode::kInvalid, "magic"));
  EXPECT_FALSE(MapMeter(Fd()));
}

TEST_F(MeterTest, ShowsTheOldestPendingRequestAlsoToANewAgent) {
  std::array<std::optional<Meter::Request>, 3> requests;
  for (auto& request : requests) {
    request.emplace(meter, IoKind::kWrite, 512);
    clock.Advance(1s);
  }
  requests[1].reset();
  EXPECT_EQ(Read().longest_wait, 3s);
  reader = {};
  NewPage();
  EXPECT_EQ(Read().pending, 2U);
  EXPECT_EQ(Read().longest_wait, 3s);
  requests[0].reset();
  EXPECT_EQ(Read().longest_wait, 1s);
  requests[2].reset();
  EXPECT_EQ(Read().pending, 0U);
  EXPECT_EQ(Read().longest_wait, 0s);
}

TEST_F(MeterTest, TotalsRunOnFromOneWriterToTheNext) {
  Serve(IoKind::kWrite, 1024, 1ms);
  NewPage();
  Serve(IoKind::kWrite, 512, 1ms);
  const Meter::Request abandoned(meter, IoKind::kWrite, 512);
  reader.Follow(nullptr);
  const MeterReader::Reading reading = Read();
  EXPECT_EQ(reading.totals[1].bytes, 1536U);
  EXPECT_EQ(reading.totals[1].requests[LatencyBucketOf(1ms)], 2U);
  EXPECT_EQ(reading.pending, 0U);
}

TEST_F(MeterTest, NothingInThePageMakesATotalFallOrOverflow) {
  std::mt19937_64 random(1);
  IoTotals last{};
  for (int round = 0; round < 2000; ++round) {
    if (round % 10 == 0) NewPage();
    Words words{};
    for (std::uint64_t& word : words) word = random() >> (random() % 64);
    ASSERT_EQ(pwrite(file.get(), words.data(), sizeof words, 0), sizeof words);
    const MeterReader::Reading reading = Read();
    ASSERT_GE(reading.longest_wait, 0s);
    ASSERT_LE(reading.longest_wait, clock.Now().time_since_epoch());
    for (std::size_t kind = 0; kind < kIoKinds; ++kind) {
      const auto& now = reading.totals[kind];
      ASSERT_TRUE(std::ranges::equal(now.requests, last[kind].requests, std::greater_equal()));
      ASSERT_GE(now.bytes, last[kind].bytes);
      ASSERT_GE(now.microseconds, last[kind].microseconds);
      ASSERT_GE(now.failures, last[kind].failures);
      ASSERT_LT(std::accumulate(now.requests.begin(), now.requests.end(), 0.0), 0x1p63);
    }
    last = reading.totals;
  }
  EXPECT_GT(last[0].bytes, 0U);
}

}  // namespace
}  // namespace ark
