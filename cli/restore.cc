// ark restore, revert

#include <fmt/core.h>

#include <thread>

#include "base/tcp.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "client/point/point_device.h"
#include "client/restoring/parent.h"
#include "proto/agent/history_control.h"
#include "proto/agent/socket.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

constexpr Duration kResolveLimit = 15s;
// For the stores to hold the present of a volume that is about to be reverted.
constexpr Duration kSyncLimit = 60s;
constexpr Duration kPollInterval = 50ms;
// A fill that has not moved for this long goes on, but --wait does not.
constexpr Duration kStallLimit = 120s;
// For --dry-run's estimate: a modest disk.
constexpr std::uint64_t kUsualBytesPerSecond = 100 * kMiB;

// A point, and how it is to be restored.
class Restoration {
 public:
  explicit Restoration(Invocation& call) : call_(call) {}

  Status Resolve() {
    ARK_ASSIGN(const PointName name, call_.Point("POINT"));
    if (name.kind == PointName::Kind::kLive) {
      return call_.WrongUsage(
          fmt::format("'{0}' is no point; say when, as in {0}@latest or {0}@14:03:07 "
                      "('ark timeline {0}' shows what there is)",
                      name.volume));
    }
    if (call_.Has("--bwlimit")) {
      ARK_ASSIGN(rate_, call_.Rate("--bwlimit"));
    }
    ARK_ASSIGN(session_, Session::Start(call_.ark_dir()));
    Reactor& reactor = session_->reactor();
    ARK_ASSIGN(const std::string reply,
               RunTask(reactor, AskAgent(reactor, call_.ark_dir(), AgentOp::kOpenPoint,
                                         FormatPoint(name), kResolveLimit)));
    ARK_ASSIGN(point_, DecodePoint(AsBytes(reply)));
    return {};
  }

  ManagerClient& manager() { return session_->manager(); }
  const std::string& volume_name() const { return point_.name; }
  // Pasted into another command, it names the same point.
  std::string spelling() const {
    return fmt::format("{}@{}", point_.name, FormatTime(point_.time));
  }
  Json Describe(const std::string& name) const {
    return Json::Object(
        {{"name", name}, {"size", point_.size}, {"point", spelling()}, {"at", point_.time}});
  }

  Status DryRun(const std::string& name) {
    Reactor& reactor = session_->reactor();
    TcpNetwork network(reactor);
    ARK_ASSIGN(const auto past, RunTask(reactor, OpenPoint(reactor, network, point_)));
    ARK_ASSIGN(const auto spans, RunTask(reactor, FindDataIn(*past, {0, point_.size})));
    std::uint64_t bytes = 0;
    for (const ByteRange& span : spans) bytes += span.length;
    const std::uint64_t rate = rate_ != 0 ? rate_ : kUsualBytesPerSecond;
    const double seconds = static_cast<double>(bytes) / static_cast<double>(rate);
    Json json = Describe(name);
    json.Set("needed", bytes);
    json.Set("eta_seconds", seconds);
    const auto eta = std::chrono::duration_cast<Duration>(std::min(seconds, 1e9) * 1s);
    call_.Report(json, fmt::format("Would restore {} as {}: {}, which needs up to {} on each "
                                   "replica. At {} it would fill in {}.",
                                   spelling(), name, FormatSize(point_.size), FormatSize(bytes),
                                   FormatRate(rate), FormatRoughDuration(eta)));
    return {};
  }

  // Pins the point, and passes `create` the request for a volume that reads from it.
  Status Create(const std::string& name, bool fill,
                const std::function<Status(v1::CreateVolumeRequest)>& create) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager(), ""));
    const std::string pin = NewParentPin(SystemClock().WallNow(), NewRequestId());
    v1::CreateVolumeRequest request;
    request.set_name(name);
    request.set_size(point_.size);
    v1::ParentPoint& parent = *request.mutable_parent();
    parent.set_volume(point_.volume.value);
    parent.set_name(point_.name);
    parent.set_pin(pin);
    parent.set_time_ns(point_.time.time_since_epoch().count());
    parent.set_size(point_.size);
    parent.set_fill(fill);
    parent.set_fill_bytes_per_second(rate_);
    Status made = history.client.PinParent(point_, pin);
    if (made) made = create(std::move(request));
    // Only if the volume certainly does not exist. An agent releases any other orphan later.
    if (made.Is(ErrorCode::kExists) || made.Is(ErrorCode::kBusy) || made.Is(ErrorCode::kNotFound)) {
      (void)history.client.ReleaseParents([&pin](const std::string& any) { return any == pin; });
    }
    return made;
  }

  // Says what has become of the volume's data.
  Result<std::string> Finish(const std::string& name) {
    if (!call_.Has("--wait")) {
      return fmt::format("It is ready to use, and fills in the background ('ark info {}').", name);
    }
    ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager(), name));
    CatchInterrupts();
    if (const Status filled = AwaitFill(found.volume().id()); !filled) {
      return Error(filled.error().code(),
                   fmt::format("volume '{0}' exists but is not yet filled: {1}. Its fill goes on; "
                               "see 'ark info {0}' and 'ark status'",
                               name, filled.error().message()));
    }
    return std::string("It is filled.");
  }

 private:
  Status AwaitFill(std::uint64_t id) {
    ProgressBar bar("Restoring");
    v1::GetVolumeRequest request;
    request.set_id(id);
    std::uint64_t done = 0;
    BootTime moved = SystemClock().Now();
    // One piece of a MiB may take this long.
    const Duration patience = kStallLimit + (rate_ == 0 ? 0s : 1s * static_cast<int>(kMiB / rate_));
    for (std::string obstacle = "no agent is filling it"; !Interrupted();
         std::this_thread::sleep_for(kPollInterval)) {
      const auto found = manager().Call(manager_rpc::kGetVolume, request);
      if (found && found->volume().parent().filled()) return {};
      if (found.Is(ErrorCode::kNotFound)) return found.error();
      if (!found) obstacle = found.error().message();
      const auto status = manager().Call(manager_rpc::kGetStatus, {}).value_or(v1::ClusterStatus());
      for (const v1::RestoreReport& report : status.restores()) {
        if (report.volume() != id) continue;
        if (report.lasting()) return Error(ErrorCode::kIo, report.failure());
        if (!report.failure().empty()) obstacle = report.failure();
        if (report.done_bytes() != done) moved = SystemClock().Now();
        done = report.done_bytes();
        bar.Update(done, report.total_bytes());
      }
      if (SystemClock().Now() - moved > patience) return Error(ErrorCode::kTimedOut, obstacle);
    }
    return Error(ErrorCode::kUnavailable, "interrupted");
  }

  Invocation& call_;
  std::unique_ptr<Session> session_;
  PointDescriptor point_;
  std::uint64_t rate_ = 0;
};

Status Restore(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NEWNAME"));
  const bool fill = !call.Has("--no-fill");
  if (!fill && (call.Has("--wait") || call.Has("--bwlimit"))) {
    return call.WrongUsage("with --no-fill there is no fill to wait for or to limit");
  }
  Restoration restoration(call);
  ARK_TRY(restoration.Resolve());
  if (call.Has("--dry-run")) return restoration.DryRun(name);
  ARK_TRY(restoration.Create(name, fill, [&](v1::CreateVolumeRequest request) -> Status {
    request.set_pool(call.Text("--pool"));
    ARK_TRY(restoration.manager().Call(manager_rpc::kCreateVolume, std::move(request)));
    return {};
  }));
  std::string state =
      "It is a thin clone, which reads from the stores whatever it has not written.";
  if (fill) {
    ARK_ASSIGN(state, restoration.Finish(name));
  }
  call.Report(restoration.Describe(name),
              fmt::format("Restored {} as {}. {}", restoration.spelling(), name, state));
  return {};
}

// Returns the name of a snapshot of the volume as it is now.
Result<std::string> PinPresent(Invocation& call, ManagerClient& manager, const std::string& name) {
  ARK_ASSIGN(const WallTime synced, SyncVolume(call.ark_dir(), name, kSyncLimit));
  const auto time = std::chrono::floor<std::chrono::microseconds>(synced);
  const std::string snapshot = fmt::format("before-revert-{}", time.time_since_epoch() / 1ms);
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  if (!history.live) return Error(ErrorCode::kNotFound, "the volume has gone");
  ARK_TRY(history.client.CreateSnapshot(*history.live, snapshot, time, kSyncLimit));
  return snapshot;
}

Status Revert(Invocation& call) {
  Restoration restoration(call);
  ARK_TRY(restoration.Resolve());
  const std::string name = restoration.volume_name();
  if (call.Has("--dry-run")) return restoration.DryRun(name);
  ManagerClient& manager = restoration.manager();
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  const std::string doing = fmt::format("cannot revert volume '{}'", name);

  std::string snapshot;
  if (!found.volume().protect()) {
    ARK_TRY(call.Confirm(
        fmt::format("volume '{}' keeps no history now, so reverting destroys its present", name)));
  }
  const Status swapped = restoration.Create(name, true, [&](auto successor) -> Status {
    // After the point's own pin, so that waiting for this cannot let the point expire.
    if (found.volume().protect()) {
      ARK_ASSIGN(snapshot, PinPresent(call, manager, name));
    }
    v1::RemoveVolumeRequest request;
    request.set_id(found.volume().id());
    *request.mutable_successor() = std::move(successor);
    ARK_TRY(manager.Call(manager_rpc::kRemoveVolume, std::move(request)));
    return {};
  });
  if (swapped.Is(ErrorCode::kBusy) && !snapshot.empty()) {
    if (const auto history = LocateHistory(manager, name)) {
      (void)history->client.RemoveSnapshot(name, snapshot);
    }
  }
  if (!swapped) return swapped.error().While(doing);

  ARK_ASSIGN(std::string state, restoration.Finish(name));
  Json json = restoration.Describe(name);
  json.Set("undo", snapshot.empty() ? Json() : Json(name + "@" + snapshot));
  if (!snapshot.empty()) state += fmt::format("\nTo undo: ark revert {}@{}", name, snapshot);
  call.Report(json, fmt::format("Reverted {} to {}. {}", name, restoration.spelling(), state));
  return {};
}

const CommandFamily kFamily(Section::kImages, [] {
  const Parameter point =
      Argument("POINT", "VOLUME@WHEN, such as db@latest, db@14:03:07 or db@-5m");
  const Parameter wait = Flag("--wait", "Return only when the volume is filled");
  const Parameter limit = Option("--bwlimit", "RATE", "Of the fill, such as 50M; 0 for no limit");
  const Parameter dry_run =
      Flag("--dry-run", "Show the point, the space and the time it would take");
  return std::vector<Command>{
      {"restore",
       "Make a new volume from a point, ready at once",
       Restore,
       {point, Argument("NEWNAME", "The new volume"), wait, limit, dry_run,
        Flag("--no-fill", "Make a thin clone, which keeps reading from the stores"),
        Option("--pool", "POOL", "Where the new volume lives")}},
      {"revert",
       "Roll a volume back to a point, keeping its present as a snapshot",
       Revert,
       {point, wait, limit, dry_run}}};
});

}  // namespace
}  // namespace ark
