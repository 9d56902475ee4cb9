#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "base/clock.h"

namespace ark {

// Kills the QEMU that writes `pid_file` once it has run for `limit`, unless destroyed first. The
// file does not exist yet, and lies in a folder that only this user can write.
class BootWatchdog {
 public:
  BootWatchdog(std::string pid_file, Duration limit);

  bool fired() const { return fired_; }

 private:
  std::atomic<bool> fired_ = false;
  std::jthread thread_;
};

}  // namespace ark
