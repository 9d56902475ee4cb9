#include "restore/appliance.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <guestfs.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <span>

#include "base/text/quantities.h"
#include "restore/overlay.h"
#include "restore/subprocess.h"

// The library's function of that name, with the type that its header declares.
#define GUESTFS(name) Find<decltype(&guestfs_##name)>("guestfs_" #name)

namespace ark {
namespace {

using Strings = std::vector<std::string>;

void* Library() {
  static void* const library = dlopen("libguestfs.so.0", RTLD_NOW | RTLD_LOCAL);
  return library;
}

// Every function that is used here is as old as version 1.28.
template <typename Function>
Function Find(const char* name) {
  void* found = dlsym(Library(), name);
  ARK_CHECK(found != nullptr);
  return reinterpret_cast<Function>(found);
}

// The library's results are ours to free.
struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
template <typename T>
using Owned = std::unique_ptr<T, Free>;

GuestFile FileOf(std::string name, const struct guestfs_statns& facts) {
  if (facts.st_ino == -1) return {std::move(name)};
  return {.name = std::move(name),
          .mode = static_cast<std::uint32_t>(facts.st_mode),
          .size = static_cast<std::uint64_t>(facts.st_size),
          .modified_seconds = facts.st_mtime_sec,
          .uid = facts.st_uid,
          .gid = facts.st_gid};
}

class Appliance final : public GuestFiles {
 public:
  explicit Appliance(guestfs_h* handle) : handle_(handle) {
    GUESTFS(set_error_handler)(handle_, nullptr, nullptr);
  }
  Appliance(const Appliance&) = delete;
  Appliance& operator=(const Appliance&) = delete;
  ~Appliance() override { GUESTFS(close)(handle_); }

  Status Start(const std::vector<ApplianceDisk>& disks) {
    std::error_code failure;
    std::string scratch = std::filesystem::temp_directory_path(failure) / "ark-files.XXXXXX";
    if (mkdtemp(scratch.data()) == nullptr) return Error::FromErrno(errno, "creating " + scratch);
    Status started = Launch(disks, scratch);
    // QEMU has the overlays open by now.
    std::filesystem::remove_all(scratch, failure);
    return started;
  }

  Status Mount(const ApplianceOptions& options) {
    ARK_ASSIGN(const Strings pairs,
               Take(GUESTFS(list_filesystems)(handle_), "finding filesystems"));
    Strings found;
    for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) {
      if (pairs[i + 1] != "swap" && pairs[i + 1] != "unknown") found.push_back(pairs[i]);
    }
    if (found.empty()) {
      return Error(ErrorCode::kNotFound,
                   "it holds no filesystem that can be read; see 'ark timeline' for other moments");
    }
    if (!options.filesystem.empty()) {
      if (std::ranges::count(found, options.filesystem) > 0)
        return MountAt(options.filesystem, "/");
      return Error(ErrorCode::kNotFound,
                   fmt::format("it has no filesystem {}, only {}", Quote(options.filesystem),
                               fmt::join(found, ", ")));
    }
    if (found.size() == 1) return MountAt(found[0], "/");
    const Strings systems = Take(GUESTFS(inspect_os)(handle_), "").value_or(Strings());
    if (systems.size() == 1) return MountSystem(systems[0], options);
    return MountSideBySide(found, options);
  }

  Result<GuestFile> Examine(const std::string& path) override {
    const Owned<struct guestfs_statns> facts(GUESTFS(statns)(handle_, path.c_str()));
    if (facts == nullptr) return Failed(Quote(path));
    std::filesystem::path plain = std::filesystem::path(path).lexically_normal();
    if (!plain.has_filename()) plain = plain.parent_path();
    return FileOf(plain.filename(), *facts);
  }

  Result<std::vector<GuestFile>> List(const std::string& folder) override {
    const std::string doing = "listing " + Quote(folder);
    ARK_ASSIGN(Strings names, Take(GUESTFS(ls)(handle_, folder.c_str()), doing));
    std::vector<GuestFile> files;
    if (names.empty()) return files;
    const std::unique_ptr<guestfs_statns_list, void (*)(guestfs_statns_list*)> facts(
        GUESTFS(lstatnslist)(handle_, folder.c_str(), NullTerminated(names).data()),
        GUESTFS(free_statns_list));
    if (facts == nullptr || facts->len != names.size()) return Failed(doing);
    for (std::size_t i = 0; i < names.size(); ++i) files.push_back(FileOf(names[i], facts->val[i]));
    return files;
  }

  Result<std::string> ReadLink(const std::string& path) override {
    const Owned<char> target(GUESTFS(readlink)(handle_, path.c_str()));
    if (target == nullptr) return Failed("reading " + Quote(path));
    return std::string(target.get());
  }

  Status Download(const std::string& path, int fd) override {
    // The library takes this for the descriptor itself.
    const std::string name = fmt::format("/dev/fd/{}", fd);
    return Check(GUESTFS(download)(handle_, path.c_str(), name.c_str()), "copying " + Quote(path));
  }

 private:
  Error Failed(const std::string& doing) const {
    const int number = GUESTFS(last_errno)(handle_);
    if (number == ENOENT || number == ENOTDIR) return Error::FromErrno(number, doing);
    // It may quote the guest.
    const char* text = GUESTFS(last_error)(handle_);
    return Error(ErrorCode::kIo, Quote(text != nullptr ? text : "no answer")).While(doing);
  }
  Status Check(int result, const std::string& doing) const {
    return result < 0 ? Failed(doing) : Status();
  }
  Result<Strings> Take(char** result, const std::string& doing) const {
    const Owned<char*> list(result);
    if (list == nullptr) return Failed(doing);
    Strings strings;
    for (char** one = result; *one != nullptr; ++one) strings.emplace_back(Owned<char>(*one).get());
    return strings;
  }

  Status Launch(const std::vector<ApplianceDisk>& disks, const std::string& scratch) {
    // Under libvirt, QEMU would not get our environment.
    ARK_TRY(Check(GUESTFS(set_backend)(handle_, "direct"), "setting up libguestfs"));
    // Both save seconds without KVM. What the machine writes is thrown away.
    GUESTFS(set_autosync)(handle_, 0);
    GUESTFS(set_append)(handle_, "cryptomgr.notests");
    for (std::size_t i = 0; i < disks.size(); ++i) {
      const std::string overlay = fmt::format("{}/{}.qcow2", scratch, i);
      ARK_TRY(CreateOverlay(overlay, false, disks[i].point, disks[i].size));
      const struct guestfs_add_drive_opts_argv drive{
          .bitmask =
              GUESTFS_ADD_DRIVE_OPTS_FORMAT_BITMASK | GUESTFS_ADD_DRIVE_OPTS_CACHEMODE_BITMASK,
          .format = "qcow2",
          .cachemode = "unsafe"};
      ARK_TRY(
          Check(GUESTFS(add_drive_opts_argv)(handle_, overlay.c_str(), &drive), "adding a disk"));
    }
    return Check(GUESTFS(launch)(handle_),
                 "libguestfs's virtual machine does not start (LIBGUESTFS_DEBUG=1 shows why)");
  }

  // The kernel replays a journal even for a read-only mount.
  Status MountAt(const std::string& filesystem, const std::string& place) {
    return Check(GUESTFS(mount_ro)(handle_, filesystem.c_str(), place.c_str()),
                 "mounting " + Quote(filesystem));
  }

  Status MountSystem(const std::string& root, const ApplianceOptions& options) {
    ARK_ASSIGN(const Strings pairs, Take(GUESTFS(inspect_get_mountpoints)(handle_, root.c_str()),
                                         "reading the system's mount table"));
    std::vector<std::pair<std::string, std::string>> mounts;
    for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) {
      if (pairs[i] != "/") mounts.emplace_back(pairs[i], pairs[i + 1]);
    }
    // A folder sorts before whatever lies in it.
    std::ranges::sort(mounts);
    ARK_TRY(MountAt(root, "/"));
    for (const auto& [place, filesystem] : mounts) {
      const Status mounted = MountAt(filesystem, place);
      if (!mounted) options.note(Quote(place) + " is left out: " + mounted.error().message());
    }
    return {};
  }

  Status MountSideBySide(const Strings& filesystems, const ApplianceOptions& options) {
    Strings places;
    for (const std::string& filesystem : filesystems) {
      std::string name = filesystem.substr(filesystem.find("/dev/") + std::string("/dev/").size());
      std::ranges::replace(name, '/', '-');
      const std::string place = "/" + name;
      ARK_TRY(Check(GUESTFS(mkmountpoint)(handle_, place.c_str()), "creating " + Quote(place)));
      if (const Status mounted = MountAt(filesystem, place)) {
        places.push_back(Quote(place));
      } else {
        options.note(Quote(place) + " is left out: " + mounted.error().message());
        GUESTFS(rmmountpoint)(handle_, place.c_str());
      }
    }
    if (places.empty()) return Error(ErrorCode::kCorrupt, "none of its filesystems can be mounted");
    options.note(fmt::format("Its filesystems are shown as {}.", fmt::join(places, ", ")));
    return {};
  }

  guestfs_h* handle_;
};

}  // namespace

Result<std::unique_ptr<GuestFiles>> OpenInAppliance(const ApplianceOptions& options) {
  if (Library() == nullptr) {
    return Error(ErrorCode::kUnsupported,
                 "libguestfs is missing; install the packages libguestfs0 and libguestfs-xfs");
  }
  guestfs_h* handle = GUESTFS(create)();
  if (handle == nullptr) return Error::FromErrno(errno, "setting up libguestfs");
  auto appliance = std::make_unique<Appliance>(handle);
  ARK_TRY(appliance->Start(options.disks));
  ARK_TRY(appliance->Mount(options));
  return std::unique_ptr<GuestFiles>(std::move(appliance));
}

}  // namespace ark
