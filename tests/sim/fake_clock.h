#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/loop.h"
#include "base/result.h"

namespace ark {

// Time that passes only when told to.
class FakeClock final : public Clock {
 public:
  BootTime Now() const override { return now_; }
  WallTime WallNow() const override { return WallTime(now_.time_since_epoch() + wall_offset_); }

  void Advance(Duration delay) { now_ += delay; }
  // Never goes back.
  void AdvanceTo(BootTime time) { now_ = std::max(now_, time); }
  // Steps the wall clock alone, either way.
  void StepWall(Duration step) { wall_offset_ += step; }

  // Runs what is ready, or else jumps to the loop's next timer. False if there is neither.
  bool Step(Loop& loop) {
    if (!loop.HasReady()) {
      const std::optional<BootTime> deadline = loop.NextDeadline();
      if (!deadline) return false;
      AdvanceTo(*deadline);
    }
    loop.RunDue();
    return true;
  }
  // Steps until `task` has finished, which it must.
  template <typename T>
  T BlockOn(Loop& loop, Task<T> task) {
    while (task.running()) ARK_CHECK(Step(loop));
    return task.Take();
  }

 private:
  BootTime now_{1000s};
  Duration wall_offset_ = 1'700'000'000s;
};

}  // namespace ark
