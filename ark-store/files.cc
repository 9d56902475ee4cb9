#include "ark-store/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cerrno>
#include <filesystem>

#include "base/fd.h"

namespace ark {
namespace {

class PosixFile final : public File {
 public:
  PosixFile(Fd fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  Result<std::uint64_t> Size() override {
    struct stat status{};
    if (fstat(fd_.get(), &status) != 0) return Failed("examining ");
    return static_cast<std::uint64_t>(status.st_size);
  }

  Status Read(std::uint64_t position, MutableBytes into) override {
    while (!into.empty()) {
      const ssize_t done = pread(fd_.get(), into.data(), into.size(), static_cast<off_t>(position));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0) return Failed("reading ");
      if (done == 0) return Error(ErrorCode::kCorrupt, path_ + " is cut short");
      into = into.subspan(static_cast<std::size_t>(done));
      position += static_cast<std::uint64_t>(done);
    }
    return {};
  }

  Status Write(std::uint64_t position, Bytes bytes) override {
    while (!bytes.empty()) {
      const ssize_t done =
          pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(position));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0) return Failed("writing ");
      bytes = bytes.subspan(static_cast<std::size_t>(done));
      position += static_cast<std::uint64_t>(done);
    }
    return {};
  }

  Status Truncate(std::uint64_t size) override {
    if (ftruncate(fd_.get(), static_cast<off_t>(size)) != 0) return Failed("truncating ");
    return {};
  }

  Status Sync() override {
    if (fdatasync(fd_.get()) != 0) return Failed("syncing ");
    return {};
  }

 private:
  Error Failed(const char* doing) const {
    const int number = errno;
    return Error::FromErrno(number, doing + path_);
  }

  Fd fd_;
  std::string path_;
};

class PosixFolder final : public Folder {
 public:
  PosixFolder(Fd fd, std::string path, FolderAccess access)
      : fd_(std::move(fd)),
        path_(std::move(path)),
        flags_(O_CLOEXEC | (access == FolderAccess::kOwn ? O_RDWR : O_RDONLY)) {}

  std::string PathOf(const std::string& name) const override {
    return name.empty() ? path_ : path_ + "/" + name;
  }

  Result<std::vector<std::string>> List() override {
    std::vector<std::string> names;
    std::error_code failure;
    for (std::filesystem::directory_iterator entry(path_, failure), end; !failure && entry != end;
         entry.increment(failure)) {
      names.push_back(entry->path().filename());
    }
    if (failure) return Error::FromErrno(failure.value(), "listing " + path_);
    return names;
  }

  Result<std::shared_ptr<File>> Open(const std::string& name) override {
    return OpenWith(name, flags_);
  }

  Result<std::shared_ptr<File>> Create(const std::string& name) override {
    if (auto existing = Open(name); !existing.Is(ErrorCode::kNotFound)) return existing;
    ARK_ASSIGN(auto file, OpenWith(name, flags_ | O_CREAT));
    if (fsync(fd_.get()) == 0) return file;
    const Error failure = Failed("syncing ", "");
    unlinkat(fd_.get(), name.c_str(), 0);
    return failure;
  }

  Status Link(const std::vector<NewName>& names) override {
    for (const auto& [existing, added] : names) {
      if (linkat(fd_.get(), existing.c_str(), fd_.get(), added.c_str(), 0) != 0) {
        return Failed("linking ", existing);
      }
    }
    return names.empty() || fsync(fd_.get()) == 0 ? Status() : Failed("syncing ", "");
  }

  Status Remove(const std::string& name) override {
    if (unlinkat(fd_.get(), name.c_str(), 0) != 0 && errno != ENOENT) {
      return Failed("removing ", name);
    }
    return {};
  }

  Status Sync() override { return fsync(fd_.get()) == 0 ? Status() : Failed("syncing ", ""); }

  Result<FolderSpace> Space() override {
    struct statvfs status{};
    if (fstatvfs(fd_.get(), &status) != 0) return Failed("examining ", "");
    return FolderSpace{status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize};
  }

 private:
  Result<std::shared_ptr<File>> OpenWith(const std::string& name, int flags) const {
    Fd fd(openat(fd_.get(), name.c_str(), flags, S_IRUSR | S_IWUSR));
    if (!fd.valid()) return Failed("opening ", name);
    return std::make_shared<PosixFile>(std::move(fd), PathOf(name));
  }
  Error Failed(const char* doing, const std::string& name) const {
    const int number = errno;
    return Error::FromErrno(number, doing + PathOf(name));
  }

  Fd fd_;
  std::string path_;
  int flags_;
};

}  // namespace

Result<std::shared_ptr<Folder>> OpenFolder(const std::string& path, FolderAccess access) {
  std::error_code failure;
  const bool made =
      access == FolderAccess::kOwn && std::filesystem::create_directories(path, failure);
  if (failure) return Error::FromErrno(failure.value(), "making the store folder " + path);
  const std::string opening = "opening the store folder " + path;
  Fd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid()) return Error::FromErrno(errno, opening);
  if (made) {
    const Fd parent(openat(fd.get(), "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (parent.valid() && fsync(parent.get()) != 0) return Error::FromErrno(errno, opening);
  }
  if (access == FolderAccess::kOwn && flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return Error::FromErrno(errno, opening);
    return Error(ErrorCode::kBusy,
                 "the store folder " + path + " is in use by a running ark-store");
  }
  return std::make_shared<PosixFolder>(std::move(fd), path, access);
}

Result<std::string> ReadString(File& file, std::uint64_t position, std::size_t length) {
  std::string bytes(length, '\0');
  ARK_TRY(file.Read(position, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

}  // namespace ark
