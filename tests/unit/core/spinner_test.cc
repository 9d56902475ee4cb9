#include "base/spinner.h"

#include <gtest/gtest.h>

namespace ark {
namespace {

// Moves on by `step` at every reading, as if another thread had the core meanwhile.
class SlippingClock final : public Clock {
 public:
  BootTime Now() const override { return now += step; }
  WallTime WallNow() const override { return {}; }

  mutable BootTime now{1s};
  Duration step{};
};

bool SpinsThroughout(Spinner& spinner, BootTime& now, Duration wait) {
  spinner.Begin(now);
  now += wait;
  const bool spins = spinner.ShouldSpin(now);
  spinner.End(now);
  return spins;
}

// One test, as a thread's crowding outlives its spinners.
TEST(Spinner, PollsOnlyWhileWaitsAreShortAndTheCoreIsFree) {
  SlippingClock clock;
  Spinner spinner(100us);
  EXPECT_TRUE(SpinsThroughout(spinner, clock.now, 50us));
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(SpinsThroughout(spinner, clock.now, 1ms));
  EXPECT_FALSE(SpinsThroughout(spinner, clock.now, 50us));
  EXPECT_TRUE(SpinsThroughout(spinner, clock.now, 50us));

  clock.step = 10us;
  Spinner::GiveWay(clock);
  EXPECT_TRUE(SpinsThroughout(spinner, clock.now, 50us));

  clock.step = 3ms;
  const auto rest = [&] {
    Spinner::GiveWay(clock);
    const BootTime from = clock.now;
    while (!SpinsThroughout(spinner, clock.now, 50us) && clock.now < from + 10s) {
    }
    return clock.now - from;
  };
  EXPECT_GT(rest(), 1ms);
  for (int i = 0; i < 10; ++i) rest();
  EXPECT_GT(rest(), 500ms);
  EXPECT_LT(rest(), 2s);
  clock.now += 1s;
  EXPECT_LT(rest(), 10ms);
}

}  // namespace
}  // namespace ark
