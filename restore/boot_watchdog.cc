#include "restore/boot_watchdog.h"

#include <algorithm>
#include <csignal>
#include <fstream>

namespace ark {

BootWatchdog::BootWatchdog(std::string pid_file, Duration limit)
    : thread_([this, pid_file = std::move(pid_file), limit](const std::stop_token& stop) {
        // Until the file appears, libguestfs is still building the machine's disk.
        BootTime deadline = BootTime::max();
        for (; !stop.stop_requested(); std::this_thread::sleep_for(50ms)) {
          pid_t pid = 0;
          if (!(std::ifstream(pid_file) >> pid) || pid <= 0) continue;
          deadline = std::min(deadline, SystemClock().Now() + limit);
          if (SystemClock().Now() < deadline) continue;
          fired_ = true;
          kill(pid, SIGKILL);
          return;
        }
      }) {}

}  // namespace ark
