#include "agent/history/wall_clock.h"

#include <charconv>
#include <fstream>
#include <string>

namespace ark {

std::uint64_t ReadBootId() {
  std::string uuid;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> uuid;
  std::erase(uuid, '-');
  uuid.resize(2 * sizeof(std::uint64_t));
  std::uint64_t id = 0;
  std::from_chars(uuid.data(), uuid.data() + uuid.size(), id, 16);
  return id;
}

const WallClock::Era& WallClock::EraOf(WallTime time, BootTime since) const {
  BootTime ends = clock_.Now();
  for (auto one = eras_.rbegin(); one != eras_.rend() && ends >= since; ++one) {
    if (one->At(std::max(one->begins, since)) <= time && time <= one->At(ends)) return *one;
    ends = one->begins;
  }
  return era();
}

}  // namespace ark
