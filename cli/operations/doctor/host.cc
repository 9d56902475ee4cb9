// What `ark doctor` asks of the kernel: features, clocks, limits and CPUs.

#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/timex.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "base/cpus.h"
#include "base/text/quantities.h"
#include "base/uring/uring_reactor.h"
#include "cli/operations/doctor/checks.h"
#include "proto/agent/ring.h"

namespace ark::doctor {
namespace {

namespace fs = std::filesystem;

// A chunk server has one for each client and peer, and an agent a few for each volume.
constexpr std::uint64_t kDescriptorsWanted = 8192;
constexpr std::uint64_t kDescriptorsMin = 1024;
// Debian's default, and room for the io_urings of a hundred server threads.
constexpr std::uint64_t kLockedBytesWanted = 8 * kMiB;

// Nothing if the process has gone, or belongs to somebody else.
std::vector<fs::path> Entries(const std::string& folder) {
  std::vector<fs::path> entries;
  std::error_code failure;
  for (fs::directory_iterator at(folder, failure); !failure && at != fs::directory_iterator();
       at.increment(failure)) {
    entries.push_back(at->path());
  }
  return entries;
}

Finding JudgeDescriptors(const std::string& subject, std::uint64_t limit, std::uint64_t open) {
  Finding finding{"descriptors", subject, Verdict::kOk, fmt::format("the limit is {}", limit)};
  if (open > 0) finding.summary += fmt::format(", and {} are open", open);
  if (limit >= kDescriptorsWanted && open < limit / 5 * 4) return finding;
  finding.verdict = limit < kDescriptorsMin ? Verdict::kFailed : Verdict::kWarning;
  finding.advice = fmt::format(
      "raise the hard limit to {}: LimitNOFILE= in the systemd unit, or nofile in "
      "/etc/security/limits.conf; then restart",
      std::max<std::uint64_t>(65536, 4 * open));
  return finding;
}

Finding JudgeLockedMemory(const std::string& subject, rlim_t limit) {
  Finding finding{
      "locked-memory", subject, Verdict::kOk,
      limit == RLIM_INFINITY ? "there is no limit" : "the limit is " + FormatSize(limit)};
  if (limit >= kLockedBytesWanted) return finding;
  finding.verdict = Verdict::kWarning;
  finding.summary += ", and some kernels count each chunk server's io_uring against it";
  finding.advice =
      "raise it to 8 MiB: LimitMEMLOCK= in the systemd unit, or memlock in "
      "/etc/security/limits.conf; then restart";
  return finding;
}

// The CPU of each serving thread that may run on only one.
std::vector<unsigned> PinnedCpus(const std::vector<Process>& daemons, std::size_t& threads) {
  std::vector<unsigned> cpus;
  for (const Process& daemon : daemons) {
    for (const fs::path& task : Entries(fmt::format("/proc/{}/task", daemon.pid))) {
      cpu_set_t allowed;
      if (FirstLine(task / "comm") != "ark-serve" ||
          sched_getaffinity(std::stoi(task.filename()), sizeof allowed, &allowed) != 0) {
        continue;
      }
      ++threads;
      if (sysconf(_SC_NPROCESSORS_ONLN) == 1) continue;
      for (unsigned cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&allowed) == 1; ++cpu) {
        if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
      }
    }
  }
  return cpus;
}

}  // namespace

std::string FirstLine(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

void CheckKernel(bool has_devices, Findings& findings) {
  utsname system{};
  uname(&system);
  std::pair<int, int> version;
  char dot = 0;
  std::istringstream(system.release) >> version.first >> dot >> version.second;
  findings.push_back({"kernel", "", Verdict::kOk, fmt::format("Linux {}", system.release)});
  if (version < std::pair(6, 1)) {
    findings.back().verdict = Verdict::kWarning;
    findings.back().advice = "use Linux 6.1 or later; older io_uring interrupts the server threads";
  }

  if (const auto reactor = UringReactor::Create(); reactor) {
    findings.push_back({"io-uring", "", Verdict::kOk, "it works"});
  } else {
    findings.push_back({"io-uring", "", has_devices ? Verdict::kFailed : Verdict::kWarning,
                        "no chunk server can run: " + reactor.error().message(),
                        "set the sysctl kernel.io_uring_disabled to 0, and allow io_uring_setup, "
                        "io_uring_enter and io_uring_register in any seccomp profile"});
  }

  if (const Result<Fd> ring = RingMemory::Create(kBlockBytes); ring) {
    findings.push_back({"memfd", "", Verdict::kOk, "sealed shared memory works"});
  } else {
    findings.push_back({"memfd", "", Verdict::kFailed,
                        "guests would gain no history: " + ring.error().message(),
                        "allow memfd_create in any seccomp profile"});
  }

  const std::string huge = FirstLine("/sys/kernel/mm/transparent_hugepage/enabled");
  if (huge.empty() || huge.find("[never]") != std::string::npos) {
    findings.push_back({"huge-pages", "", Verdict::kWarning,
                        "transparent huge pages are off, so large requests cost more CPU",
                        "write madvise to /sys/kernel/mm/transparent_hugepage/enabled"});
  } else {
    findings.push_back({"huge-pages", "", Verdict::kOk, "transparent huge pages are available"});
  }
}

void CheckClocks(Findings& findings) {
  timex state{};
  const int outcome = adjtimex(&state);
  if (outcome < 0) {
    findings.push_back({"clock-sync", "", Verdict::kSkipped, "the kernel does not say"});
  } else if ((state.status & STA_UNSYNC) != 0) {
    findings.push_back({"clock-sync", "", Verdict::kWarning,
                        "the clock is not synchronised; points are named by it, and a step of it "
                        "leaves a gap",
                        "run chrony or systemd-timesyncd"});
  } else {
    findings.push_back({"clock-sync", "", Verdict::kOk,
                        "synchronised, to within " +
                            FormatRoughDuration(std::chrono::microseconds(state.maxerror))});
  }

  const std::string source =
      FirstLine("/sys/devices/system/clocksource/clocksource0/current_clocksource");
  if (source.empty()) {
    findings.push_back({"clock-source", "", Verdict::kSkipped, "the kernel does not say"});
  } else if (source == "hpet" || source == "acpi_pm" || source.ends_with("jiffies")) {
    findings.push_back(
        {"clock-source", "", Verdict::kWarning,
         source + " is slow or coarse, and the clock is read for every request",
         "see in the kernel's log why it gave up tsc, or boot with clocksource=tsc"});
  } else {
    findings.push_back({"clock-source", "", Verdict::kOk, source});
  }
}

void CheckLimits(const std::vector<Process>& daemons, Findings& findings) {
  rlimit limit{};
  // A daemon raises its own to the hard one.
  getrlimit(RLIMIT_NOFILE, &limit);
  findings.push_back(JudgeDescriptors("this shell", limit.rlim_max, 0));
  getrlimit(RLIMIT_MEMLOCK, &limit);
  findings.push_back(JudgeLockedMemory("this shell", limit.rlim_cur));
  for (const Process& daemon : daemons) {
    if (prlimit(daemon.pid, RLIMIT_NOFILE, nullptr, &limit) != 0) {
      findings.push_back({"descriptors", daemon.name, Verdict::kSkipped,
                          "only its user and root can see its limits"});
      continue;
    }
    findings.push_back(JudgeDescriptors(daemon.name, limit.rlim_cur,
                                        Entries(fmt::format("/proc/{}/fd", daemon.pid)).size()));
    if (FirstLine(fmt::format("/proc/{}/comm", daemon.pid)) == "ark-chunk" &&
        prlimit(daemon.pid, RLIMIT_MEMLOCK, nullptr, &limit) == 0) {
      findings.push_back(JudgeLockedMemory(daemon.name, limit.rlim_cur));
    }
  }
}

void CheckCpuIsolation(const std::vector<Process>& daemons, bool polling, Findings& findings) {
  const auto add = [&](Verdict verdict, std::string summary, std::string advice = "") {
    findings.push_back({"cpu-isolation", "", verdict, std::move(summary), std::move(advice)});
  };
  std::size_t threads = 0;
  const std::vector<unsigned> pinned = PinnedCpus(daemons, threads);
  const std::vector<unsigned> isolated =
      ParseCpus(FirstLine("/sys/devices/system/cpu/isolated")).value_or(std::vector<unsigned>());
  if (threads == 0) return add(Verdict::kSkipped, "no chunk server is running here");
  if (pinned.empty() && polling) {
    return add(Verdict::kWarning, "the server threads poll, on CPUs that others need too",
               "pin them to isolated CPUs (--chunk-cpus), or set --chunk-poll 0");
  }
  if (pinned.empty()) {
    return add(Verdict::kOk,
               fmt::format("{} server threads are not pinned; isolated CPUs: {}", threads,
                           isolated.empty() ? "none" : FormatCpus(isolated)));
  }
  const std::set<unsigned> distinct(pinned.begin(), pinned.end());
  if (distinct.size() < pinned.size()) {
    return add(Verdict::kWarning,
               fmt::format("{} server threads are pinned to only {} CPU{}", pinned.size(),
                           distinct.size(), distinct.size() == 1 ? "" : "s"),
               "give each its own (--cpus of ark-chunk, --chunk-cpus of 'ark up'), or pin none");
  }
  std::vector<unsigned> crowded(distinct.begin(), distinct.end());
  std::erase_if(crowded, [&](unsigned cpu) { return std::ranges::count(isolated, cpu) > 0; });
  if (crowded.empty()) return add(Verdict::kOk, "each pinned server thread has an isolated CPU");
  add(Verdict::kWarning,
      fmt::format("server threads are pinned to CPUs {}, where the scheduler puts other work too",
                  FormatCpus(crowded)),
      fmt::format("boot with isolcpus=managed_irq,domain,{}, or pin none", FormatCpus(crowded)));
}

}  // namespace ark::doctor
