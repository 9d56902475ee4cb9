#include "restore/file_io.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "base/clock.h"

namespace ark {

Status ReadFully(int fd, std::uint64_t offset, MutableBytes into, std::string_view name) {
  while (!into.empty()) {
    const ssize_t count = pread(fd, into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0)
      return Error::FromErrno(errno, fmt::format("reading {} at offset {}", name, offset));
    if (count == 0) {
      return Error(ErrorCode::kCorrupt, fmt::format("{} is truncated at offset {}", name, offset));
    }
    into = into.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
  return {};
}

Status WriteFully(int fd, std::optional<std::uint64_t> offset, Bytes bytes, std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t count = offset
                              ? pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(*offset))
                              : write(fd, bytes.data(), bytes.size());
    if (count <= 0)
      return Error::FromErrno(count < 0 ? errno : ENOSPC, fmt::format("writing {}", name));
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    if (offset) *offset += static_cast<std::uint64_t>(count);
  }
  return {};
}

Result<std::unique_ptr<PendingFile>> PendingFile::Create(const std::string& path, bool replace) {
  namespace fs = std::filesystem;
  std::error_code failure;
  fs::path target = fs::absolute(path, failure);
  if (!failure && replace) target = fs::weakly_canonical(target, failure);
  if (failure) return Error::FromErrno(failure.value(), "cannot create " + path);

  std::unique_ptr<PendingFile> pending(new PendingFile);
  pending->path_ = target;
  pending->folder_ = target.parent_path();
  pending->hidden_path_ = fmt::format("{}/.ark-{}-{}.part", pending->folder_, getpid(),
                                      SystemClock().WallNow().time_since_epoch().count());
  pending->replace_ = replace;
  constexpr mode_t kMode = S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH;
  pending->file_ = Fd(open(pending->folder_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kMode));
  if (!pending->file_.valid() && errno == EOPNOTSUPP) {
    pending->file_ =
        Fd(open(pending->hidden_path_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kMode));
    pending->hidden_exists_ = pending->file_.valid();
  }
  if (!pending->file_.valid()) return Error::FromErrno(errno, "cannot create " + path);
  return pending;
}

PendingFile::~PendingFile() {
  if (hidden_exists_) unlink(hidden_path_.c_str());
}

std::string PendingFile::PathForOthers() const {
  return hidden_exists_ ? hidden_path_ : fmt::format("/proc/{}/fd/{}", getpid(), fd());
}

Status PendingFile::Publish() {
  const auto failed = [this] { return Error::FromErrno(errno, "cannot finish " + path_); };
  if (struct stat old{}; replace_ && stat(path_.c_str(), &old) == 0) {
    // Only root can give a file away.
    [[maybe_unused]] const int given = fchown(fd(), old.st_uid, old.st_gid);
    fchmod(fd(), old.st_mode & ACCESSPERMS);
  }
  if (fsync(fd()) != 0) return failed();
  if (!hidden_exists_) {
    // A link never replaces anything.
    const std::string& name = replace_ ? hidden_path_ : path_;
    const std::string self = fmt::format("/proc/self/fd/{}", fd());
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0)
      return failed();
    hidden_exists_ = replace_;
  } else if (!replace_ && access(path_.c_str(), F_OK) == 0) {
    return Error::FromErrno(EEXIST, "cannot finish " + path_);
  }
  if (hidden_exists_ && std::rename(hidden_path_.c_str(), path_.c_str()) != 0) return failed();
  hidden_exists_ = false;
  const Fd folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid() && fsync(folder.get()) != 0 && errno != EINVAL) return failed();
  return {};
}

}  // namespace ark
