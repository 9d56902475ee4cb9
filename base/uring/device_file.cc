#include "base/uring/device_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>

namespace ark {
namespace {

bool ReportsNoVolatileCache(dev_t device) {
  // A partition's queue is its parent's.
  for (const char* queue : {"queue", "../queue"}) {
    const std::string path =
        fmt::format("/sys/dev/block/{}:{}/{}/write_cache", major(device), minor(device), queue);
    const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::array<char, 32> text{};
    if (file.valid() && read(file.get(), text.data(), text.size() - 1) > 0) {
      return std::string_view(text.data()).starts_with("write through");
    }
  }
  return false;
}

Status CheckWhole(ssize_t result, std::size_t wanted, std::string_view doing) {
  if (result == static_cast<ssize_t>(wanted)) return {};
  return Error::FromErrno(result < 0 ? errno : EIO, doing);
}

}  // namespace

Result<DeviceFile> DeviceFile::Open(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return Error::FromErrno(errno, "opening it");
  DeviceFile file;
  file.regular = S_ISREG(status.st_mode);
  if (!file.regular && !S_ISBLK(status.st_mode)) {
    return Error(ErrorCode::kInvalid, "it is neither a block device nor a regular file");
  }
  file.fd = Fd(open(path.c_str(), O_RDWR | O_CLOEXEC | (file.regular ? 0 : O_EXCL)));
  if (!file.fd.valid() && errno == EBUSY) {
    return Error(ErrorCode::kBusy, "it is mounted, or in use by another process");
  }
  const off_t end = file.fd.valid() ? lseek(file.fd.get(), 0, SEEK_END) : -1;
  struct statfs filesystem{};
  if (end < 0 || fstatfs(file.fd.get(), &filesystem) != 0) {
    return Error::FromErrno(errno, "opening it");
  }
  file.size = RoundDown(static_cast<std::uint64_t>(end), kBlockBytes);
  file.in_memory = file.regular && filesystem.f_type == TMPFS_MAGIC;
  file.needs_flush = !file.in_memory;
  const bool direct = !file.in_memory && fcntl(file.fd.get(), F_SETFL, O_DIRECT) == 0;
  if (direct && !file.regular) file.needs_flush = !ReportsNoVolatileCache(status.st_rdev);
  // After a failed sync the page cache may show writes that the device never got.
  if (!file.in_memory) posix_fadvise(file.fd.get(), 0, 0, POSIX_FADV_DONTNEED);
  // Otherwise a read may have to wait for the filesystem's journal. Only the owner may ask.
  fcntl(file.fd.get(), F_SETFL, (direct ? O_DIRECT : 0) | O_NOATIME);
  return file;
}

Result<Buffer> DeviceFile::Read(ByteRange range) const {
  Buffer data = Buffer::Allocate(range.length);
  const ssize_t got = pread(fd.get(), data.data(), data.size(), static_cast<off_t>(range.offset));
  ARK_TRY(CheckWhole(got, data.size(), "reading"));
  return data;
}

Status DeviceFile::Write(std::uint64_t offset, const Buffer& data) const {
  const ssize_t put = pwrite(fd.get(), data.data(), data.size(), static_cast<off_t>(offset));
  return CheckWhole(put, data.size(), "writing");
}

Status DeviceFile::WriteZeros(ByteRange range) const {
  const Buffer zeros = Buffer::Zeroed(std::min(range.length, 4 * kMiB));
  for (std::uint64_t at = range.offset; at < range.end(); at += zeros.size()) {
    ARK_TRY(Write(at, zeros.Slice(0, std::min(zeros.size(), range.end() - at))));
  }
  return {};
}

Status DeviceFile::Sync() const { return CheckWhole(fdatasync(fd.get()), 0, "syncing"); }

std::vector<ByteRange> DeviceFile::Unwritten(ByteRange range) const {
  std::vector<ByteRange> holes;
  const auto end = static_cast<off_t>(range.end());
  for (auto at = static_cast<off_t>(range.offset); regular && at < end;) {
    const off_t hole = lseek(fd.get(), at, SEEK_HOLE);
    if (hole < 0 || hole >= end) break;
    at = lseek(fd.get(), hole, SEEK_DATA);
    if (at < 0 && errno != ENXIO) break;
    if (at < 0 || at > end) at = end;
    holes.push_back({static_cast<std::uint64_t>(hole), static_cast<std::uint64_t>(at - hole)});
  }
  return holes;
}

}  // namespace ark
