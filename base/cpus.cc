#include "base/cpus.h"

#include <fmt/core.h>
#include <sched.h>

#include <cerrno>
#include <charconv>
#include <optional>

#include "base/text/ascii.h"

namespace ark {
namespace {

std::optional<unsigned> TakeCpu(std::string_view& text) {
  const std::string_view digits = TakeWhile(text, IsDigit);
  unsigned cpu = 0;
  if (std::from_chars(digits.begin(), digits.end(), cpu).ec != std::errc()) return std::nullopt;
  return cpu < CPU_SETSIZE ? std::optional(cpu) : std::nullopt;
}

}  // namespace

Result<std::vector<unsigned>> ParseCpus(std::string_view text) {
  const Error malformed(
      ErrorCode::kInvalid,
      fmt::format("'{}' is not a list of CPUs from 0 to {}; write it as 2,3 or 2,4-7", text,
                  CPU_SETSIZE - 1));
  std::vector<unsigned> cpus;
  do {
    const std::optional<unsigned> first = TakeCpu(text);
    const std::optional<unsigned> last = TakePrefix(text, "-") ? TakeCpu(text) : first;
    if (!first || !last || *last < *first) return malformed;
    for (unsigned cpu = *first; cpu <= *last; ++cpu) cpus.push_back(cpu);
  } while (TakePrefix(text, ","));
  if (!text.empty()) return malformed;
  return cpus;
}

std::string FormatCpus(std::span<const unsigned> cpus) {
  std::string text;
  for (const unsigned cpu : cpus) text += fmt::format("{}{}", text.empty() ? "" : ",", cpu);
  return text;
}

Status PinThisThread(unsigned cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) == 0) return {};
  if (errno == EPERM) {
    // A thread needs no privilege to move itself, so this is a seccomp filter or the like.
    return Error(ErrorCode::kDenied,
                 fmt::format("a sandbox forbids pinning to CPU {}, as QEMU's resourcecontrol=deny "
                             "does under libvirt; give no CPUs, and pin the threads from outside "
                             "with 'taskset -pc'",
                             cpu));
  }
  if (errno != EINVAL) return Error::FromErrno(errno, fmt::format("pinning to CPU {}", cpu));
  return Error(ErrorCode::kInvalid,
               fmt::format("CPU {} does not exist, is offline, or is outside this process's "
                           "cpuset; see 'lscpu --extended'",
                           cpu));
}

Status CheckCpus(std::span<const unsigned> cpus) {
  if (cpus.empty()) return {};
  cpu_set_t before;
  if (sched_getaffinity(0, sizeof before, &before) != 0) {
    return Error::FromErrno(errno, "reading this thread's CPUs");
  }
  Status outcome;
  for (const unsigned cpu : cpus) {
    if (outcome) outcome = PinThisThread(cpu);
  }
  sched_setaffinity(0, sizeof before, &before);
  return outcome;
}

}  // namespace ark
