#include "base/uring/uring_disk.h"

#include <fmt/core.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>

namespace ark {
namespace {

// In the form of an io_uring completion.
ssize_t OrErrno(ssize_t result) { return result < 0 ? -errno : result; }

Status Judge(ssize_t result, std::uint64_t wanted, std::string_view doing, std::uint64_t offset) {
  if (result == static_cast<ssize_t>(wanted)) return {};
  const std::string what = fmt::format("{} {} bytes at offset {}", doing, wanted, offset);
  if (result >= 0) return Error(ErrorCode::kIo, fmt::format("{}: it stopped at {}", what, result));
  return Error(ErrorCode::kIo, Error::FromErrno(static_cast<int>(-result), what).message());
}

ssize_t WriteNow(int fd, std::uint64_t offset, std::span<const Buffer> parts) {
  std::array<iovec, IOV_MAX> vectors;
  std::ranges::transform(parts, vectors.begin(),
                         [](const Buffer& part) { return iovec{part.data(), part.size()}; });
  return OrErrno(
      pwritev(fd, vectors.data(), static_cast<int>(parts.size()), static_cast<off_t>(offset)));
}

}  // namespace

std::uint64_t UringDisk::Locate(std::uint64_t offset, std::uint64_t bytes) const {
  ARK_CHECK(offset <= range_.length && bytes <= range_.length - offset);
  return range_.offset + offset;
}

// On tmpfs, io_uring would hand every call to another thread, which costs far more than the copy.

Task<Status> UringDisk::Read(std::uint64_t offset, Buffer into) {
  const std::uint64_t at = Locate(offset, into.size());
  ssize_t result = 0;
  if (file_.in_memory) {
    result = OrErrno(pread(file_.fd.get(), into.data(), into.size(), static_cast<off_t>(at)));
    co_await reactor_.Yield();
  } else {
    result = co_await reactor_.Read(file_.fd.get(), at, into);
  }
  co_return Judge(result, into.size(), "reading", at);
}

Task<Status> UringDisk::Write(std::uint64_t offset, std::span<const Buffer> parts) {
  ARK_CHECK(parts.size() <= IOV_MAX);
  std::uint64_t bytes = 0;
  for (const Buffer& part : parts) bytes += part.size();
  const std::uint64_t at = Locate(offset, bytes);
  ssize_t result = 0;
  if (file_.in_memory) {
    result = WriteNow(file_.fd.get(), at, parts);
    co_await reactor_.Yield();
  } else {
    result = co_await reactor_.Write(file_.fd.get(), at, parts);
  }
  co_return Judge(result, bytes, "writing", at);
}

Task<Status> UringDisk::Sync() {
  if (!file_.needs_flush) co_return Status();
  const int result = co_await reactor_.SyncData(file_.fd.get());
  if (result == 0) co_return Status();
  co_return Error(ErrorCode::kIo, Error::FromErrno(-result, "syncing").message());
}

}  // namespace ark
