#pragma once

#include <chrono>

namespace ark {

using Duration = std::chrono::nanoseconds;
// CLOCK_BOOTTIME: never steps, and means nothing on another host or after a reboot.
struct BootClock {
  using duration = Duration;
};
using BootTime = std::chrono::time_point<BootClock, Duration>;
// Unix time: may step either way.
using WallTime = std::chrono::time_point<std::chrono::system_clock, Duration>;

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

class Clock {
 public:
  virtual ~Clock() = default;
  virtual BootTime Now() const = 0;
  virtual WallTime WallNow() const = 0;
};

// Safe on any thread.
const Clock& SystemClock();

}  // namespace ark
