#pragma once

#include <algorithm>
#include <cstdint>

#include "base/loop.h"
#include "base/turnstile.h"

namespace ark {

// Holds a volume to its limits on requests and bytes per second. Requests pass in order.
class Throttle {
 public:
  explicit Throttle(Loop& loop) : loop_(loop), line_(loop), changed_(loop) {}

  // Zero means no limit. It applies at once, also to requests that are waiting.
  void SetLimits(std::uint64_t iops, std::uint64_t bytes_per_second) {
    if (iops == iops_ && bytes_per_second == bytes_per_second_) return;
    iops_ = iops;
    bytes_per_second_ = bytes_per_second;
    paid_until_ = {};
    changed_.WakeAll();
  }
  // If not, Admit() need not be called.
  bool active() const { return iops_ != 0 || bytes_per_second_ != 0 || !line_.idle(); }

  Task<> Admit(std::uint64_t bytes) {
    Turnstile::Turn turn(line_);
    co_await turn.Wait();
    for (;;) {
      const BootTime now = loop_.Now();
      paid_until_ = std::max(paid_until_, now - kBurst);
      const BootTime due = paid_until_ + std::max(Cost(1, iops_), Cost(bytes, bytes_per_second_));
      const std::uint64_t old_iops = iops_;
      const std::uint64_t old_rate = bytes_per_second_;
      if (due > now) co_await changed_.WaitFor(due - now);
      if (old_iops == iops_ && old_rate == bytes_per_second_) {
        paid_until_ = due;
        co_return;
      }
    }
  }

 private:
  // How much of its allowance an idle volume saves up.
  static constexpr Duration kBurst = 100ms;

  static Duration Cost(std::uint64_t amount, std::uint64_t per_second) {
    if (per_second == 0) return {};
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(
        static_cast<double>(amount) / static_cast<double>(per_second)));
  }

  Loop& loop_;
  std::uint64_t iops_ = 0;
  std::uint64_t bytes_per_second_ = 0;
  BootTime paid_until_;
  Turnstile line_;
  WaitQueue changed_;
};

}  // namespace ark
