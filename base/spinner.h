#pragma once

#include "base/clock.h"

namespace ark {

// Decides whether a thread that has one request outstanding polls for its end or sleeps. Waking a
// thread takes about as long as a read from flash, so polling halves such a read. It polls only
// while recent waits were short: slow devices, writes and busy machines cost next to no CPU.
class Spinner {
 public:
  explicit Spinner(Duration limit) : limit_(limit) {}

  void Begin(BootTime now) { began_ = now; }
  bool ShouldSpin(BootTime now) const { return misses_ < kMissesMax && now - began_ < limit_; }
  void End(BootTime now) {
    if (now - began_ < limit_) {
      misses_ = 0;
    } else if (misses_ < kMissesMax) {
      ++misses_;
    }
  }

 private:
  static constexpr int kMissesMax = 3;

  Duration limit_;
  BootTime began_;
  int misses_ = 0;
};

}  // namespace ark
