// What `ark doctor` finds out about a device, without writing to it.

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <iterator>
#include <sstream>

#include "base/buffer.h"
#include "base/fd.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "cli/operations/doctor/checks.h"

namespace ark::doctor {
namespace {

constexpr std::size_t kSamples = 31;
constexpr Duration kSamplingLimit = 1s;
// Every write waits for one. Drives that protect their cache take a tenth of this or less.
constexpr Duration kFlushSlow = 1ms;
// The kernel counts their time in milliseconds.
constexpr std::uint64_t kCountedFlushesMin = 1000;

// Of the whole disk, if this is a partition.
std::string SysfsFolder(dev_t device) {
  const std::string own = fmt::format("/sys/dev/block/{}:{}/", major(device), minor(device));
  return FirstLine(own + "partition").empty() ? own : own + "../";
}

template <typename Step>
Result<Duration> MedianTime(Step step) {
  std::vector<Duration> times;
  for (const BootTime end = SystemClock().Now() + kSamplingLimit;
       times.empty() || (times.size() < kSamples && SystemClock().Now() < end);) {
    const BootTime began = SystemClock().Now();
    if (!step()) return Error::FromErrno(errno, "flushing");
    times.push_back(SystemClock().Now() - began);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// Writes to a nameless file beside it, which vanishes even if this process is killed.
Result<Duration> TimeFlushBeside(const std::string& file) {
  std::error_code ignored;
  const std::string folder = std::filesystem::canonical(file, ignored).parent_path();
  const Fd scratch(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!scratch.valid()) return Error::FromErrno(errno, "making a scratch file in " + folder);
  fcntl(scratch.get(), F_SETFL, O_DIRECT);
  const Buffer block = Buffer::Allocate(kBlockBytes);
  std::ranges::fill(block.bytes(), std::byte{0xa5});
  const auto write = [&] {
    return pwrite(scratch.get(), block.data(), block.size(), 0) >= 0 &&
           fdatasync(scratch.get()) == 0;
  };
  // The first also allocates the block.
  if (!write()) return Error::FromErrno(errno, "writing a scratch file in " + folder);
  return MedianTime(write);
}

// A flush needs no right to write.
Result<Duration> TimeBareFlush(const std::string& path) {
  const Fd device(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!device.valid()) return Error::FromErrno(errno, "opening it");
  return MedianTime([&] { return fdatasync(device.get()) == 0; });
}

// The mean of those since boot, which had real writes behind them; or zero.
Duration CountedFlushTime(const std::string& sysfs) {
  std::istringstream line(FirstLine(sysfs + "stat"));
  const std::vector<std::uint64_t> fields{std::istream_iterator<std::uint64_t>(line), {}};
  if (fields.size() < 17 || fields[15] < kCountedFlushesMin) return {};
  return std::chrono::microseconds(fields[16] * 1000 / fields[15]);
}

Finding JudgeCache(const std::string& path, const struct stat& status, const std::string& sysfs) {
  Finding finding{"write-cache", path};
  const bool regular = S_ISREG(status.st_mode);
  const std::string mode = FirstLine(sysfs + "queue/write_cache");
  struct statfs filesystem{};
  if (regular && statfs(path.c_str(), &filesystem) == 0 &&
      (filesystem.f_type == TMPFS_MAGIC || filesystem.f_type == RAMFS_MAGIC)) {
    finding.verdict = Verdict::kWarning;
    finding.summary = "it is in memory, so a power cut or a reboot loses all of it";
    finding.advice = "put it on a disk, unless this is a trial";
  } else if (mode == "write through") {
    finding.summary = regular ? "the disk under it reports no volatile cache"
                              : "it reports no volatile cache, so Ark sends it no flush";
    // The kernel takes the word of whoever writes to that file, whatever the drive does.
    finding.advice = "that is safe only if nobody has overridden queue/write_cache in sysfs";
  } else if (mode.empty()) {
    finding.summary = "its filesystem names no single disk; Ark flushes before it acknowledges";
  } else {
    finding.summary = "it has a volatile cache, which Ark flushes before it acknowledges";
  }
  return finding;
}

Finding JudgeFlush(const std::string& path, bool regular, const std::string& sysfs) {
  const Result<Duration> measured = regular ? TimeFlushBeside(path) : TimeBareFlush(path);
  if (measured.Is(ErrorCode::kDenied) || (regular && !measured)) {
    return {"flush-latency", path, Verdict::kSkipped, measured.error().message()};
  }
  if (!measured) {
    return {"flush-latency", path, Verdict::kFailed, measured.error().message(),
            "see the kernel's log, and replace the device"};
  }
  const auto shown = [](Duration time) {
    return fmt::format("{:.2f} ms", std::chrono::duration<double, std::milli>(time).count());
  };
  Finding finding{"flush-latency", path, Verdict::kOk,
                  fmt::format("{} takes {}",
                              regular ? "a flushed 4 KiB write beside it" : "a flush with no write",
                              shown(*measured))};
  const Duration counted = regular ? Duration() : CountedFlushTime(sysfs);
  if (counted != Duration()) finding.summary += ", and those since boot took " + shown(counted);
  if (std::max(*measured, counted) > kFlushSlow) {
    finding.verdict = Verdict::kWarning;
    finding.advice = "every write waits for that; use an NVMe drive with power-loss protection";
  }
  return finding;
}

}  // namespace

void CheckDevice(const std::string& path, Findings& findings) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    const Error error = Error::FromErrno(errno, "looking at it");
    findings.push_back(
        {"device", path, error.code() == ErrorCode::kDenied ? Verdict::kSkipped : Verdict::kFailed,
         error.message(), "check the path, and run this as the chunk server's user"});
    return;
  }
  const bool regular = S_ISREG(status.st_mode);
  if (!regular && !S_ISBLK(status.st_mode)) {
    findings.push_back({"device", path, Verdict::kFailed,
                        "it is neither a block device nor a regular file", "name one of those"});
    return;
  }
  const std::string sysfs = SysfsFolder(regular ? status.st_dev : status.st_rdev);
  findings.push_back(JudgeCache(path, status, sysfs));
  findings.push_back(JudgeFlush(path, regular, sysfs));
}

}  // namespace ark::doctor
