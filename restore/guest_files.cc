#include "restore/guest_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "base/fd.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

// A damaged filesystem may hold a loop of folders.
constexpr int kDepthMax = 256;
constexpr std::uint32_t kKeptModeBits = 0777;

bool IsPlainName(const std::string& name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

Result<Fd> OpenFolder(int parent, const std::string& name, int flags) {
  Fd folder(openat(parent, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags));
  if (!folder.valid()) return Error::FromErrno(errno, "cannot open the folder " + Quote(name));
  return folder;
}

// Everything is made by a plain name, relative to a folder that is held open.
class Extractor {
 public:
  Extractor(GuestFiles& guest, const std::function<Status(const Extraction&)>& progress)
      : guest_(guest), progress_(progress) {}

  Result<Extraction> Finish(const Status& outcome) {
    ARK_TRY(stopped_);
    ARK_TRY(outcome);
    return std::move(done_);
  }

  // NOLINTNEXTLINE(misc-no-recursion): kDepthMax bounds it.
  Status Copy(const std::string& path, const GuestFile& file, int into, int depth) {
    if (!IsPlainName(file.name)) return Error(ErrorCode::kInvalid, "its name is not a file's");
    if (S_ISREG(file.mode)) return CopyFile(path, file, into);
    if (S_ISLNK(file.mode)) return CopyLink(path, file, into);
    if (file.mode == 0) return Error(ErrorCode::kIo, "it cannot be examined");
    if (!S_ISDIR(file.mode)) {
      done_.skipped.push_back(path);
      return {};
    }
    if (depth > kDepthMax) return Error(ErrorCode::kInvalid, "it is nested too deeply");
    if (mkdirat(into, file.name.c_str(), S_IRWXU) != 0) return CannotCreate(file);
    ARK_ASSIGN(const Fd folder, OpenFolder(into, file.name, O_NOFOLLOW));
    ARK_TRY(CopyContents(path, folder.get(), depth + 1));
    return SetAttributes(folder, file, S_IRWXU);
  }

  // NOLINTNEXTLINE(misc-no-recursion): as above.
  Status CopyContents(const std::string& folder, int into, int depth) {
    ARK_ASSIGN(const std::vector<GuestFile> files, guest_.List(folder));
    for (const GuestFile& file : files) {
      if (stopped_) stopped_ = progress_(done_);
      if (!stopped_) break;
      const std::string path = JoinGuestPath(folder, file.name);
      if (const Status copied = Copy(path, file, into, depth); !copied) {
        done_.failed.push_back(fmt::format("{}: {}", Quote(path), copied.error().message()));
      }
    }
    return {};
  }

 private:
  static Error CannotCreate(const GuestFile& file) {
    const int number = errno;
    return Error::FromErrno(number, "cannot create " + Quote(file.name));
  }

  static Status SetAttributes(const Fd& made, const GuestFile& file, mode_t least) {
    const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {file.modified_seconds, 0}}};
    if (fchmod(made.get(), (file.mode & kKeptModeBits) | least) != 0 ||
        futimens(made.get(), times.data()) != 0) {
      return Error::FromErrno(errno, "cannot set the copy's mode and time");
    }
    return {};
  }

  Status CopyFile(const std::string& path, const GuestFile& file, int into) {
    const char* name = file.name.c_str();
    const Fd copy(openat(into, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!copy.valid()) return CannotCreate(file);
    if (Status written = guest_.Download(path, copy.get()); !written) {
      unlinkat(into, name, 0);
      return written;
    }
    ++done_.files;
    done_.bytes += file.size;
    return SetAttributes(copy, file, S_IRUSR);
  }

  Status CopyLink(const std::string& path, const GuestFile& file, int into) {
    ARK_ASSIGN(const std::string target, guest_.ReadLink(path));
    if (symlinkat(target.c_str(), into, file.name.c_str()) != 0) return CannotCreate(file);
    ++done_.files;
    return {};
  }

  GuestFiles& guest_;
  const std::function<Status(const Extraction&)>& progress_;
  Status stopped_;
  Extraction done_;
};

}  // namespace

std::string JoinGuestPath(const std::string& folder, const std::string& name) {
  return folder.ends_with('/') ? folder + name : folder + "/" + name;
}

Result<Extraction> Extract(GuestFiles& guest, const std::string& path,
                           const std::string& destination,
                           const std::function<Status(const Extraction&)>& progress) {
  ARK_ASSIGN(GuestFile file, guest.Examine(path));
  std::string folder = destination;
  std::error_code ignored;
  if (!std::filesystem::is_directory(destination, ignored)) {
    std::filesystem::path wanted = std::filesystem::path(".") / destination;
    if (!wanted.has_filename() && S_ISDIR(file.mode)) wanted = wanted.parent_path();
    folder = wanted.parent_path();
    file.name = wanted.filename();
  }
  ARK_ASSIGN(const Fd into, OpenFolder(AT_FDCWD, folder, 0));
  Extractor extractor(guest, progress);
  // The root has no name of its own.
  return extractor.Finish(S_ISDIR(file.mode) && file.name.empty()
                              ? extractor.CopyContents(path, into.get(), 0)
                              : extractor.Copy(path, file, into.get(), 0));
}

}  // namespace ark
