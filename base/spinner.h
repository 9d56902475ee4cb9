#pragma once

#include "base/clock.h"

namespace ark {

// Decides whether a thread polls for an event or sleeps. Waking a thread on an idle core takes
// about as long as a read from flash, and a write has six such wake-ups in a row.
//
// It polls only while recent waits were short, and gives way to any thread that wants the core. So
// idle servers, slow devices and busy machines cost next to no CPU.
class Spinner {
 public:
  explicit Spinner(Duration limit) : limit_(limit) {}

  void Begin(BootTime now) { began_ = now; }
  bool ShouldSpin(BootTime now) const;
  // Lets the other threads on this core run: on one machine, the event may be theirs to cause.
  static void GiveWay(const Clock& clock);
  void End(BootTime now);

 private:
  Duration limit_;
  BootTime began_;
  int misses_ = 0;
};

}  // namespace ark
