#include "base/clock.h"

#include <ctime>

namespace ark {
namespace {

Duration Read(clockid_t id) {
  timespec now{};
  clock_gettime(id, &now);
  return std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec);
}

class KernelClock final : public Clock {
 public:
  BootTime Now() const override { return BootTime(Read(CLOCK_BOOTTIME)); }
  WallTime WallNow() const override { return WallTime(Read(CLOCK_REALTIME)); }
};

}  // namespace

const Clock& SystemClock() {
  // Never destroyed: QEMU closes its disks from exit handlers.
  static const Clock* const clock = new KernelClock;
  return *clock;
}

}  // namespace ark
