// ark restore --local, ark flatten

#include "cli/recovery/local_disk.h"

#include <fmt/core.h>
#include <unistd.h>

#include <random>
#include <tuple>

#include "base/text/quantities.h"
#include "cli/recovery/dry_run.h"
#include "cli/recovery/foreground.h"
#include "cli/recovery/instant.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/history/cluster_history.h"
#include "restore/image.h"
#include "restore/overlay.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

// Snapshots named so belong to one local disk each, and go when it is flattened.
constexpr std::string_view kPinPrefix = "local-disk.";

Result<std::uint64_t> GivenLimit(Invocation& call) {
  return call.Has("--bwlimit") ? call.Rate("--bwlimit") : 0;
}

// QEMU's programs take what precedes a colon for a protocol, unless a slash comes first.
std::string PathForQemu(const std::string& path) {
  return path.starts_with('/') ? path : "./" + path;
}

// Returns whether there is a file to replace.
Result<bool> ClaimFile(const Invocation& call, const std::string& path, Destination destination) {
  if (IsWrittenInPlace(destination)) {
    return Error(
        ErrorCode::kInvalid,
        fmt::format("{} is not a regular file; 'ark export' can write to it", Quote(path)));
  }
  if (destination == Destination::kFile && !call.Has("--dry-run")) {
    ARK_TRY(call.Confirm(
        fmt::format("{} exists, and restoring to it destroys what it holds", Quote(path))));
  }
  return destination != Destination::kNothing;
}

Status CopyWhole(Session& session, Volume& past, const std::string& path, Destination destination,
                 std::uint64_t bytes_per_second) {
  DeviceSource source(past);
  ARK_ASSIGN(const auto target, CreateImage(path, destination, ImageFormat::kQcow2, past.size()));
  ProgressBar bar("Restoring");
  const CopyOptions options{bytes_per_second, std::bind_front(&ProgressBar::Update, &bar)};
  ARK_TRY(RunTask(session.reactor(), CopyData(session.reactor(), source, *target, options)));
  return RunTask(session.reactor(), target->Finish());
}

Result<PointName> CreatePinnedOverlay(Session& session, const PointName& wanted,
                                      const std::string& path, bool replace, std::uint64_t size) {
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(session.manager(), wanted.volume));
  std::random_device random;
  PointName pin{.volume = wanted.volume,
                .kind = PointName::Kind::kSnapshot,
                .snapshot = fmt::format("{}{:08x}{:08x}", kPinPrefix, random(), random())};
  ARK_ASSIGN(const PointDescriptor point, history.client.Resolve(wanted, history.live));
  Status made = history.client.PinParent(point, pin.snapshot);
  if (made) made = CreateOverlay(path, replace, pin, size);
  if (made) return pin;
  std::ignore = history.client.RemoveSnapshot(pin.volume, pin.snapshot);
  return made.error();
}

Status FlattenInGuest(const std::string& socket, const PointName& backing, std::uint64_t limit) {
  ARK_ASSIGN(Qmp monitor, Qmp::Connect(socket));
  ProgressBar bar("Flattening");
  return StreamOverlay(monitor, backing, limit, [&bar](std::uint64_t done, std::uint64_t total) {
    bar.Update(done, total);
    return Interrupted() ? Error(ErrorCode::kIo, "interrupted") : Status();
  });
}

Status FlattenUnused(const std::string& path) {
  // Otherwise the header could drop the backing file before the copied data is safely mapped.
  ARK_ASSIGN(const int status, RunInForeground({"/proc/self/exe", "exec", "qemu-img", "rebase",
                                                isatty(STDERR_FILENO) != 0 ? "-p" : "-q", "-t",
                                                "writethrough", "-f", "qcow2", "-b", "", path},
                                               {}));
  if (status == 0) return {};
  return Error(ErrorCode::kIo,
               fmt::format("qemu-img {}. If a guest is using the file, add --qmp with its monitor",
                           DescribeExit(status)));
}

Status Unpin(const std::string& ark_dir, const PointName& pin) {
  ManagerClient manager(ark_dir);
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, pin.volume));
  return history.client.RemoveSnapshot(pin.volume, pin.snapshot);
}

Status Flatten(Invocation& call) {
  const std::string& file = call.Text("FILE");
  const std::string path = PathForQemu(file);
  ARK_ASSIGN(const std::uint64_t limit, GivenLimit(call));
  if (limit != 0 && !call.Has("--qmp")) return call.WrongUsage("--bwlimit needs --qmp");
  ARK_ASSIGN(const std::optional<PointName> backing, BackingPointOf(path));
  std::optional<std::string> released;
  if (backing) {
    CatchInterrupts();
    const Status copied = call.Has("--qmp") ? FlattenInGuest(call.Text("--qmp"), *backing, limit)
                                            : FlattenUnused(path);
    if (!copied) return copied.error().While("cannot flatten " + Quote(file));
    ARK_ASSIGN(const std::optional<PointName> still, BackingPointOf(path));
    if (still) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("QEMU flattened a copy of {0}, and not {0} itself", Quote(file)));
    }
    if (backing->snapshot.starts_with(kPinPrefix)) {
      released = FormatPoint(*backing);
      if (const Status unpinned = Unpin(call.ark_dir(), *backing); !unpinned) {
        return unpinned.error().While(fmt::format(
            "{} stands alone, but 'ark snapshot rm {}' is left to do", Quote(file), *released));
      }
    }
  }
  call.Report(Json::Object({{"file", file}, {"released", released}}),
              fmt::format("{} does not depend on Ark.", file));
  return {};
}

const CommandFamily kFamily(Section::kImages, [] {
  return std::vector<Command>{
      {"flatten",
       "Make a disk from 'restore --local' independent of Ark",
       Flatten,
       {Argument("FILE", "The qcow2 file"),
        Option("--qmp", "SOCKET", "The monitor of the QEMU that is using it, which then copies"),
        Option("--bwlimit", "RATE", "With --qmp: bytes per second, such as 50M")}}};
});

}  // namespace

Status RestoreToLocalDisk(Invocation& call, const PointName& point) {
  const std::string& path = call.Text("--local");
  ARK_ASSIGN(const std::uint64_t limit, GivenLimit(call));
  ARK_ASSIGN(const Destination destination, InspectDestination(path));
  ARK_ASSIGN(const bool replace, ClaimFile(call, path, destination));
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  const Result<std::unique_ptr<Volume>> opened = session->OpenForReading(point);
  if (!opened) return ExplainIfGroup(session->manager(), point.volume, opened.error());
  const std::unique_ptr<Volume>& past = *opened;
  const WallTime time = past->point_time().value_or(point.time);
  const std::string resolved = fmt::format("{}@{}", point.volume, FormatTime(time));
  Json json =
      Json::Object({{"file", path}, {"size", past->size()}, {"point", resolved}, {"at", time}});
  if (call.Has("--dry-run")) {
    DeviceSource source(*past);
    ARK_ASSIGN(const std::uint64_t bytes,
               RunTask(session->reactor(), CountData(session->reactor(), source)));
    ReportDryRun(call, {json, fmt::format("restore {} to {}", resolved, path), "in that file",
                        past->size(), bytes, limit});
    return {};
  }
  std::string text = fmt::format("Restored {} to {} (qcow2).", resolved, path);
  std::optional<std::string> pinned;

  CatchInterrupts();
  if (call.Has("--wait")) {
    ARK_TRY(CopyWhole(*session, *past, path, destination, limit));
  } else {
    const PointName fixed =
        point.kind == PointName::Kind::kLatest
            ? PointName{.volume = point.volume, .kind = PointName::Kind::kTime, .time = time}
            : point;
    ARK_ASSIGN(const PointName pin,
               CreatePinnedOverlay(*session, fixed, path, replace, past->size()));
    pinned = FormatPoint(pin);
    text += fmt::format(
        " It reads from the snapshot {1} until it is flattened.\n"
        "Boot it:    ark exec qemu-system-x86_64 -drive file={0},format=qcow2,copy-on-read=on "
        "-qmp unix:qmp.sock,server=on,wait=off ...\n"
        "Flatten it: ark flatten {0} --qmp qmp.sock    (without --qmp if no guest is using it)",
        path, *pinned);
  }
  json.Set("snapshot", pinned);
  call.Report(json, text);
  return {};
}

}  // namespace ark
