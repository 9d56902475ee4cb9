#include "base/metrics/process.h"

#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>

namespace ark {

void CollectProcess(Scrape& scrape) {
  if (timespec spent{}; clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &spent) == 0) {
    scrape.Counter("process_cpu_seconds_total", "User and system CPU time.",
                   std::chrono::seconds(spent.tv_sec) + Duration(spent.tv_nsec));
  }
  std::ifstream memory("/proc/self/statm");
  if (long mapped = 0, resident = 0; memory >> mapped >> resident) {
    scrape.Gauge("process_resident_memory_bytes", "Resident memory.",
                 resident * sysconf(_SC_PAGESIZE));
  }
  std::error_code failure;
  std::uint64_t descriptors = 0;
  for (std::filesystem::directory_iterator each("/proc/self/fd", failure), end;
       !failure && each != end; each.increment(failure)) {
    ++descriptors;
  }
  if (!failure) scrape.Gauge("process_open_fds", "Open file descriptors.", descriptors);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    scrape.Gauge("process_max_fds", "The limit on open file descriptors.", files.rlim_cur);
  }
}

}  // namespace ark
