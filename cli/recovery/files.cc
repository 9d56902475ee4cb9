// ark files

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/text/quantities.h"
#include "cli/local/installation.h"
#include "cli/recovery/instant.h"
#include "cli/terminal.h"
#include "restore/appliance.h"

namespace ark {
namespace {

// Keeps a guest's figure within what a WallTime can hold.
constexpr std::int64_t kUnixSecondsMax = 9'000'000'000;

void SetVariable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): no other thread exists yet.
}

// For the programs that libguestfs starts.
Status PrepareEnvironment(const Invocation& call) {
  ARK_ASSIGN(const std::filesystem::path driver, FindPreload("ark-qemu.so"));
  // In two parts, since the dynamic linker would split a preloaded path at its spaces.
  SetVariable("LD_LIBRARY_PATH", driver.parent_path());
  SetVariable("LD_PRELOAD", driver.filename());
  SetVariable("ARK_DIR", call.ark_dir());
  if (access("/lib/modules", F_OK) != 0) {
    return Error(ErrorCode::kNotFound,
                 "libguestfs needs the folder /lib/modules, even if it is empty; create it");
  }
  // Otherwise it takes the host's kernel, which a container lacks.
  const Result<std::string> kernel = FindPreload("kernel/vmlinuz");
  if (kernel && secure_getenv("SUPERMIN_KERNEL") == nullptr) {
    SetVariable("SUPERMIN_KERNEL", *kernel);
    SetVariable("SUPERMIN_MODULES", std::filesystem::path(*kernel).replace_filename("modules"));
  }
  return {};
}

struct OpenedPoint {
  std::unique_ptr<GuestFiles> files;
  std::string path;
  std::string spelling;
  WallTime time;
};

Result<OpenedPoint> Open(Invocation& call) {
  ARK_ASSIGN(const PointName wanted, GivenPastPoint(call));
  ARK_TRY(PrepareEnvironment(call));
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  ARK_ASSIGN(const Instant instant, ResolveInstant(call, *session, wanted));
  const std::string& path = call.Text("PATH");
  OpenedPoint opened{.path = path.starts_with('/') ? path : "/" + path,
                     .time = instant.disks[0].time};
  opened.spelling = fmt::format("{}@{}", wanted.volume, FormatTime(opened.time));

  ProgressBar bar("Opening");
  ApplianceOptions options{.filesystem = call.Text("--filesystem"),
                           .note = [&bar](const std::string& text) {
                             bar.Erase();
                             Note(text);
                           }};
  for (const PointDescriptor& disk : instant.disks) {
    PointName point{.volume = disk.name, .kind = PointName::Kind::kTime, .time = disk.time};
    if (wanted.kind == PointName::Kind::kSnapshot) {
      point = {.volume = disk.name, .kind = wanted.kind, .snapshot = wanted.snapshot};
    }
    options.disks.push_back({point, disk.size});
  }
  Note(fmt::format("Reading {}.", opened.spelling));
  bar.Say("starting a small virtual machine");
  CatchInterrupts();
  auto files = OpenInAppliance(options);
  if (Interrupted()) return Error(ErrorCode::kUnavailable, "interrupted");
  if (!files) return files.error().While("cannot read " + opened.spelling);
  opened.files = std::move(*files);
  return opened;
}

Result<GuestFile> Examine(const OpenedPoint& point) {
  auto file = point.files->Examine(point.path);
  if (file) return file;
  return Error(file.error().code(), fmt::format("{} in {}; look for it with 'ark files ls'",
                                                file.error().message(), point.spelling));
}

const char* TypeOf(const GuestFile& file) {
  if (S_ISREG(file.mode)) return "file";
  if (S_ISDIR(file.mode)) return "directory";
  return S_ISLNK(file.mode) ? "link" : "other";
}

// A guest's file name must not steer the terminal.
std::string Printable(const std::string& name) {
  const bool plain =
      std::ranges::none_of(name, [](unsigned char c) { return c < ' ' || c == 0x7f; });
  return plain ? name : Quote(name);
}

Status ListFiles(Invocation& call) {
  ARK_ASSIGN(const OpenedPoint point, Open(call));
  ARK_ASSIGN(const GuestFile named, Examine(point));
  std::vector<GuestFile> files{named};
  if (S_ISDIR(named.mode)) {
    ARK_ASSIGN(files, point.files->List(point.path));
  }
  Json json = Json::Array();
  Table table{{"TYPE", "MODE", "OWNER", "SIZE", "MODIFIED", "NAME"}};
  for (const GuestFile& file : files) {
    const WallTime modified(std::clamp<std::int64_t>(file.modified_seconds, 0, kUnixSecondsMax) *
                            1s);
    const std::string mode = fmt::format("{:04o}", file.mode & ALLPERMS);
    std::optional<std::string> target;
    if (S_ISLNK(file.mode)) {
      target = point.files->ReadLink(JoinGuestPath(point.path, file.name)).value_or("");
    }
    json.Push(Json::Object({{"name", file.name},
                            {"type", TypeOf(file)},
                            {"size", file.size},
                            {"mode", mode},
                            {"uid", file.uid},
                            {"gid", file.gid},
                            {"modified", modified},
                            {"target", target}}));
    table.push_back({TypeOf(file), mode, fmt::format("{}:{}", file.uid, file.gid),
                     std::to_string(file.size), FormatTime(modified),
                     Printable(file.name) + (target ? " -> " + Printable(*target) : "")});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Status PrintFile(Invocation& call) {
  ARK_ASSIGN(const OpenedPoint point, Open(call));
  ARK_ASSIGN(const GuestFile file, Examine(point));
  if (S_ISREG(file.mode)) return point.files->Download(point.path, STDOUT_FILENO);
  return Error(ErrorCode::kInvalid,
               fmt::format("{} is not a regular file; try 'ark files ls' or 'ark files get'",
                           Quote(point.path)));
}

Status GetFiles(Invocation& call) {
  const std::string& destination = call.Text("DESTINATION");
  std::error_code ignored;
  if (std::filesystem::exists(destination, ignored) &&
      !std::filesystem::is_directory(destination, ignored)) {
    return Error(ErrorCode::kExists,
                 fmt::format("{} exists; name a folder or a new file", Quote(destination)));
  }
  ARK_ASSIGN(const OpenedPoint point, Open(call));
  ARK_TRY(Examine(point));
  ProgressBar bar("Copying");
  const auto summary = [](const Extraction& done) {
    return fmt::format("{} file{} ({})", done.files, done.files == 1 ? "" : "s",
                       FormatSize(done.bytes));
  };
  ARK_ASSIGN(const Extraction done,
             Extract(*point.files, point.path, destination, [&](const Extraction& so_far) {
               bar.Say(summary(so_far));
               return Interrupted() ? Error(ErrorCode::kUnavailable, "interrupted") : Status();
             }));
  bar.Erase();
  std::string text = fmt::format("Copied {} to {}.", summary(done), destination);
  for (const std::string& path : done.skipped) text += "\nSkipped the special file " + Quote(path);
  for (const std::string& failure : done.failed) text += "\nNot copied: " + failure;
  call.Report(Json::Object({{"point", point.spelling},
                            {"at", point.time},
                            {"files", done.files},
                            {"bytes", done.bytes},
                            {"skipped", done.skipped},
                            {"failed", done.failed}}),
              text);
  if (done.failed.empty()) return {};
  return Error(ErrorCode::kIo,
               fmt::format("{} could not be copied, as listed", done.failed.size()));
}

const CommandFamily kFamily(Section::kImages, [] {
  const Parameter point = Argument("POINT", "A volume or group and a time, such as web@14:03:07");
  const Parameter path = Argument("PATH", "In the guest");
  const Parameter filesystem =
      Option("--filesystem", "DEVICE", "Read only this one, such as /dev/sda2 or /dev/VG/LV");
  return std::vector<Command>{
      {"files ls",
       "List a folder of a guest's filesystem at a point",
       ListFiles,
       {point, path.Optional().Default("/"), filesystem}},
      {"files cat", "Print one of its files", PrintFile, {point, path, filesystem}},
      {"files get",
       "Copy a file or folder out of it",
       GetFiles,
       {point, path,
        Argument("DESTINATION", "A folder to copy into, or a new name").Optional().Default("."),
        filesystem}}};
});

}  // namespace
}  // namespace ark
