#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "base/clock.h"

namespace ark {

// Tells this boot of this host from all others. Zero if the kernel does not say.
std::uint64_t ReadBootId();

// Maps boot time to wall time. One serves all of a host's volumes, so the disks of a group agree
// on which of two changes came first, whatever the wall clock does.
class WallClock {
 public:
  // A stretch of boot time, after `begins`, in which the wall clock did not step.
  struct Era {
    std::uint64_t number = 0;
    BootTime begins{};
    Duration offset{};
    WallTime At(BootTime time) const { return WallTime(time.time_since_epoch() + offset); }
  };

  explicit WallClock(const Clock& clock, std::uint64_t boot = 0) : clock_(clock), boot_(boot) {
    Sample();
  }

  // Returns the present, having noted any step before it. A step is dated to the previous sample,
  // since no volume has been given a wall time after that.
  BootTime Sample() {
    for (;;) {
      const BootTime before = clock_.Now();
      const Duration offset = clock_.WallNow().time_since_epoch() - before.time_since_epoch();
      if (clock_.Now() - before > kReadingMax) continue;
      if (eras_.empty() || std::chrono::abs(offset - era().offset) > kStepMin) {
        eras_.push_back({eras_.empty() ? 0 : era().number + 1, sampled_, offset});
        if (eras_.size() > kErasMax) eras_.pop_front();
      }
      sampled_ = before;
      return before;
    }
  }

  std::uint64_t boot() const { return boot_; }
  const Era& era() const { return eras_.back(); }
  // The last in which the clock showed `time`, at `since` or later.
  const Era& EraOf(WallTime time, BootTime since) const;
  // The era after `current`, if `time` lies in it or later.
  const Era* Successor(const Era& current, BootTime time) const {
    if (current.number == era().number) return nullptr;
    const Era& next = *std::ranges::upper_bound(eras_, current.number, {}, &Era::number);
    return next.begins < time ? &next : nullptr;
  }

 private:
  static constexpr Duration kReadingMax = 50us;  // A slower reading was interrupted.
  static constexpr Duration kStepMin = 1ms;
  static constexpr std::size_t kErasMax = 1024;

  const Clock& clock_;
  const std::uint64_t boot_;
  BootTime sampled_;
  std::deque<Era> eras_;
};

}  // namespace ark
