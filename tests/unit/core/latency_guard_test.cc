#include "chunk-server/replication/latency_guard.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/sim/fake_clock.h"

namespace ark {
namespace {

using Urgency = LatencyGuard::Urgency;

// One guest at depth 1, on a device where a request waits for any repair step that is under way.
class LatencyGuardTest : public testing::Test {
 protected:
  static constexpr Duration kRequestTime = 400us;
  static constexpr Duration kStepTime = 10ms;

  Task<> Guest() {
    for (;;) {
      const BootTime started = loop_.Now();
      co_await loop_.Sleep(std::max(device_free_ - started, Duration::zero()) + kRequestTime);
      latencies_.push_back(loop_.Now() - started);
      guard_.Record(/*read=*/true, latencies_.back());
    }
  }
  Task<> Repair(Urgency urgency, int& steps) {
    for (;; ++steps) {
      LatencyGuard::Job job(guard_, urgency);
      step_blocks_ = co_await job.NextStep();
      device_free_ = std::max(device_free_, loop_.Now()) + kStepTime;
      co_await loop_.Sleep(device_free_ - loop_.Now());
    }
  }
  // As a store's pacer does.
  Task<> Merge(bool behind, Duration& worked) {
    StoreTurnRequest request{.behind = behind ? 1U : 0U};
    for (;;) {
      const StoreTurn turn = guard_.AnswerStore(request);
      request.rested_us += turn.wait_us;
      if (turn.wait_us == 0) {
        request = {.took_us = turn.work_us, .behind = request.behind};
        device_free_ = loop_.Now() + turn.work_us * 1us;
        worked += turn.work_us * 1us;
      }
      co_await loop_.Sleep((turn.wait_us + turn.work_us) * 1us);
    }
  }
  void RunFor(Duration time) { clock_.BlockOn(loop_, loop_.Sleep(time)); }
  Duration P99() {
    std::ranges::sort(latencies_);
    return latencies_.at(latencies_.size() * 99 / 100);
  }

  FakeClock clock_;
  Loop loop_{clock_};
  LatencyGuard guard_{loop_};
  BootTime device_free_;
  std::vector<Duration> latencies_;
  int steps_ = 0;
  std::uint32_t step_blocks_ = 0;
  TaskScope tasks_;
};

TEST_F(LatencyGuardTest, RepairRunsFlatOutWithoutGuests) {
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(10s);
  EXPECT_GE(steps_, 999);
  EXPECT_EQ(step_blocks_, 256U);
}

TEST_F(LatencyGuardTest, ABusyGuestKeepsItsP99AndRepairStillMoves) {
  tasks_.Spawn(Guest());
  RunFor(2s);
  latencies_.clear();
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(20s);
  EXPECT_LE(P99(), kRequestTime * 3 / 2);
  EXPECT_GE(steps_, 200);
  EXPECT_EQ(step_blocks_, 32U);
}

TEST_F(LatencyGuardTest, AGuestThatStartsDuringRepairIsMeasuredAndThenProtected) {
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(1s);
  tasks_.Spawn(Guest());
  RunFor(3s);
  latencies_.clear();
  RunFor(20s);
  EXPECT_LE(P99(), kRequestTime * 3 / 2);
}

TEST_F(LatencyGuardTest, SlowWritesDoNotExcuseSlowReads) {
  for (int i = 0; i < 16000; ++i) guard_.Record(/*read=*/false, 50ms);
  tasks_.Spawn(Guest());
  RunFor(2s);
  latencies_.clear();
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(20s);
  EXPECT_LE(P99(), kRequestTime * 3 / 2);
}

TEST_F(LatencyGuardTest, RepairThatHarmsNobodySpeedsUp) {
  guard_.Configure(1s, false);
  tasks_.Spawn(Guest());
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(20s);
  EXPECT_GE(steps_, 1500);
}

TEST_F(LatencyGuardTest, TheLastCopyGoesFirstAndMovesUnderAnImpossibleLimit) {
  guard_.Configure(1us, false);
  tasks_.Spawn(Guest());
  RunFor(2s);
  int urgent_steps = 0;
  tasks_.Spawn(Repair(Urgency::kLastCopy, urgent_steps));
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  RunFor(10s);
  EXPECT_GE(urgent_steps, 150);
  EXPECT_EQ(steps_, 0);
}

TEST_F(LatencyGuardTest, AStoreMergesFlatOutUntilAGuestComesAndThenKeepsItsP99) {
  Duration worked{};
  tasks_.Spawn(Merge(/*behind=*/false, worked));
  RunFor(2s);
  EXPECT_GE(worked, 2s);
  tasks_.Spawn(Guest());
  RunFor(3s);
  latencies_.clear();
  worked = {};
  RunFor(20s);
  EXPECT_LE(P99(), kRequestTime * 3 / 2);
  EXPECT_GE(worked, 20s / 128.0);
}

TEST_F(LatencyGuardTest, AStoreThatIsBehindGetsAQuarterUnderAnImpossibleLimitAndAPause) {
  guard_.Configure(1us, true);
  tasks_.Spawn(Guest());
  Duration worked{};
  tasks_.Spawn(Merge(/*behind=*/true, worked));
  RunFor(2s);
  worked = {};
  RunFor(8s);
  EXPECT_NEAR(worked / 1.0s, 2, 0.1);
}

TEST_F(LatencyGuardTest, APauseHoldsRoutineWorkOnly) {
  guard_.Configure({}, true);
  tasks_.Spawn(Repair(Urgency::kRoutine, steps_));
  for (const Urgency urgency : {Urgency::kLastCopy, Urgency::kFill}) {
    int other_steps = 0;
    const Task<> other = Repair(urgency, other_steps);
    RunFor(1s);
    EXPECT_GT(other_steps, 0);
  }
  RunFor(1s);
  EXPECT_EQ(steps_, 0);
  guard_.Configure({}, false);
  RunFor(100ms);
  EXPECT_GT(steps_, 0);
}

}  // namespace
}  // namespace ark
