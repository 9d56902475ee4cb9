#include "restore/appliance.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <guestfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <span>

#include "base/text/quantities.h"
#include "restore/boot_watchdog.h"
#include "restore/overlay.h"
#include "restore/subprocess.h"

// The library's function of that name, with the type that its header declares.
#define GUESTFS(name) Find<decltype(&guestfs_##name)>("guestfs_" #name)

namespace ark {
namespace {

using Strings = std::vector<std::string>;

// With KVM the machine is up in a few seconds. Inside another virtual machine, KVM may open and yet
// run nothing, and libguestfs would wait for 20 minutes.
constexpr Duration kKvmBootLimit = 20s;
constexpr std::string_view kDone = "@done";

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

  // kTimedOut if it is worth another try with `emulate`.
  Status Start(const std::vector<ApplianceDisk>& disks, bool emulate) {
    if (emulate) GUESTFS(set_backend_setting)(handle_, "force_tcg", "1");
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
      if (pairs[i + 1] == "ntfs" &&
          (options.filesystem.empty() || options.filesystem == pairs[i])) {
        ReplayNtfsLog(pairs[i], options);
      }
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
    std::optional<BootWatchdog> watchdog;
    const Owned<char> emulated(GUESTFS(get_backend_setting)(handle_, "force_tcg"));
    if (emulated == nullptr && access("/dev/kvm", R_OK | W_OK) == 0) {
      const std::string pid_file = scratch + "/qemu.pid";
      ARK_TRY(Check(GUESTFS(config)(handle_, "-pidfile", pid_file.c_str()), "setting up QEMU"));
      watchdog.emplace(pid_file, kKvmBootLimit);
    }
    const int launched = GUESTFS(launch)(handle_);
    if (watchdog && watchdog->fired()) return Error(ErrorCode::kTimedOut, "KVM does not work");
    return Check(launched,
                 "libguestfs's virtual machine does not start (LIBGUESTFS_DEBUG=1 shows why)");
  }

  // What a program in the machine prints. The library has no better way to run one there.
  Result<std::string> RunScript(const std::string& script) {
    Strings words{script};
    const Owned<char> output(GUESTFS(debug)(handle_, "sh", NullTerminated(words).data()));
    if (output == nullptr) return Failed("running ntfsrecover");
    return std::string(output.get());
  }

  // ntfs-3g mounts a filesystem without looking at its log, and has a program of its own for that.
  Result<std::string> RunNtfsrecover(const std::string& filesystem) {
    // The machine's own name for a device may differ from the library's.
    const Owned<char> uuid(GUESTFS(vfs_uuid)(handle_, filesystem.c_str()));
    const std::string_view serial = uuid != nullptr ? uuid.get() : "";
    if (serial.empty() || serial.find_first_not_of("0123456789ABCDEFabcdef") != serial.npos) {
      return Error(ErrorCode::kCorrupt, "the filesystem has no serial number");
    }
    // A replay that stops halfway is worse than none, so a trial comes first. Since version 8,
    // Windows leaves every mounted filesystem as if for a fast restart.
    return RunScript(fmt::format(
        "for device in $(blkid -c /dev/null -o device -t UUID={}); do "
        "ntfsrecover --kill-fast-restart --sync --no-action $device 2>&1 && "
        "ntfsrecover --kill-fast-restart --sync $device 2>&1 && echo {}; done | tail -n 20",
        serial, kDone));
  }

  void ReplayNtfsLog(const std::string& filesystem, const ApplianceOptions& options) {
    const Result<std::string> said = RunNtfsrecover(filesystem);
    const auto mentions = [&said](std::string_view words) {
      return said && said->find(words) != std::string::npos;
    };
    // Linux, which logs nothing, had it last.
    if (mentions("The log file has been wiped out")) return;
    if (!mentions(kDone)) {
      options.note(fmt::format(
          "The NTFS log of {} cannot be replayed ({}), so its newest changes may be missing or "
          "partial; try a nearby moment, or let Windows mount a restored copy.",
          Quote(filesystem),
          said ? Quote(said->substr(0, said->find('\n'))) : said.error().message()));
    } else if (mentions("Syncing successful")) {
      options.note(fmt::format("Replayed the NTFS log of {}.", Quote(filesystem)));
    }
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

Result<std::unique_ptr<Appliance>> Boot(const std::vector<ApplianceDisk>& disks, bool emulate) {
  guestfs_h* handle = GUESTFS(create)();
  if (handle == nullptr) return Error::FromErrno(errno, "setting up libguestfs");
  auto appliance = std::make_unique<Appliance>(handle);
  ARK_TRY(appliance->Start(disks, emulate));
  return appliance;
}

}  // namespace

Result<std::unique_ptr<GuestFiles>> OpenInAppliance(const ApplianceOptions& options) {
  if (Library() == nullptr) {
    return Error(ErrorCode::kUnsupported,
                 "libguestfs is missing; install the packages libguestfs0 and libguestfs-xfs");
  }
  Result<std::unique_ptr<Appliance>> booted = Boot(options.disks, /*emulate=*/false);
  if (booted.Is(ErrorCode::kTimedOut)) {
    options.note(
        "The machine does not start under KVM, so it is emulated. "
        "LIBGUESTFS_BACKEND_SETTINGS=force_tcg saves this wait.");
    booted = Boot(options.disks, /*emulate=*/true);
  }
  ARK_ASSIGN(std::unique_ptr<Appliance> appliance, std::move(booted));
  ARK_TRY(appliance->Mount(options));
  return std::unique_ptr<GuestFiles>(std::move(appliance));
}

}  // namespace ark
