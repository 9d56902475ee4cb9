// ark restore, revert

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <thread>

#include "base/tcp.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/recovery/dry_run.h"
#include "cli/recovery/instant.h"
#include "cli/recovery/jobs.h"
#include "cli/recovery/local_disk.h"
#include "cli/session.h"
#include "client/point/point_device.h"
#include "client/restoring/parent.h"
#include "proto/agent/history_control.h"
#include "proto/control/admin_client.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

// For the stores to hold the present of a volume that is about to be reverted.
constexpr Duration kSyncLimit = 60s;
// For the manager to hear that a writer has let go.
constexpr Duration kReleaseLimit = 15s;

using Creations = std::vector<v1::CreateVolumeRequest>;

// One instant of a volume or of a group's disks, and the volumes that are to hold it.
class Restoration {
 public:
  struct Disk {
    PointDescriptor point;
    std::string name;
  };

  explicit Restoration(Invocation& call) : call_(call) {}

  // Without a `new_name`, each disk keeps its own.
  Status Resolve(const PointName& wanted, const std::string& new_name) {
    if (call_.Has("--bwlimit")) {
      ARK_ASSIGN(rate_, call_.Rate("--bwlimit"));
    }
    ARK_ASSIGN(session_, Session::Start(call_.ark_dir()));
    source_ = wanted.volume;
    name_ = new_name.empty() ? source_ : new_name;
    ARK_ASSIGN(Instant instant, ResolveInstant(call_, *session_, wanted));
    group_ = instant.group;
    for (PointDescriptor& point : instant.disks) {
      // A revert replaces volumes, and this disk has none.
      if (new_name.empty() && instant.removed.contains(point.name)) {
        Note(fmt::format(
            "warning: the group's removed disk '{0}' is left out; bring it back with: "
            "ark restore {0}@{1} {0}",
            point.name,
            wanted.kind == PointName::Kind::kSnapshot ? wanted.snapshot : FormatTime(point.time)));
        continue;
      }
      std::string name = group_ ? point.name : name_;
      if (group_ && name_ != source_) name = fmt::format("{}-{}", new_name, point.name);
      ARK_TRY(CheckName(name));
      disks_.push_back({std::move(point), std::move(name)});
    }
    return {};
  }

  Session& session() { return *session_; }
  ManagerClient& manager() { return session_->manager(); }
  const std::vector<Disk>& disks() const { return disks_; }
  bool group() const { return group_; }
  // Pasted into another command, it names the same point.
  std::string spelling() const { return fmt::format("{}@{}", source_, FormatTime(time())); }
  std::string target() const {
    return group_ ? fmt::format("the group {} ({})", name_, fmt::join(names(), ", ")) : name_;
  }
  Json Describe() const {
    return Json::Object({{"name", name_},
                         {"size", size()},
                         {"point", spelling()},
                         {"at", time()},
                         {"volumes", names()}});
  }

  Status Estimate(std::string deed, std::string place) {
    Reactor& reactor = session_->reactor();
    TcpNetwork network(reactor);
    std::uint64_t bytes = 0;
    for (const auto& [point, name] : disks_) {
      ARK_ASSIGN(const auto past, RunTask(reactor, OpenPoint(reactor, network, point)));
      ARK_ASSIGN(const auto spans, RunTask(reactor, FindDataIn(*past, {0, point.size})));
      for (const ByteRange& span : spans) bytes += span.length;
    }
    ReportDryRun(call_, {Describe(), std::move(deed), std::move(place), size(), bytes, rate_});
    return {};
  }

  // Pins the points, and passes `create` the requests for volumes that read from them.
  Status Create(bool fill, const std::function<Status(Creations)>& create) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager(), ""));
    Creations requests;
    std::set<std::string> pins;
    Status pinned;
    for (const Disk& disk : disks_) {
      const std::string& pin = requests.emplace_back(RequestFor(disk, fill)).parent().pin();
      pins.insert(pin);
      if (pinned) pinned = history.client.PinParent(disk.point, pin);
    }
    Status made = pinned ? create(std::move(requests)) : pinned;
    // Only if the volumes certainly do not exist. An agent releases any other orphan later.
    if (!pinned || made.Is(ErrorCode::kExists) || made.Is(ErrorCode::kBusy) ||
        made.Is(ErrorCode::kNotFound)) {
      (void)history.client.ReleaseParents(
          [&](const std::string& pin) { return pins.contains(pin); });
    }
    return made;
  }

  // Says what has become of the data.
  Result<std::string> Finish() {
    if (!call_.Has("--wait"))
      return "It is ready to use, and fills in the background ('ark job ls').";
    for (const Disk& disk : disks_) ARK_TRY(AwaitFill(call_.ark_dir(), manager(), disk.name));
    return "It is filled.";
  }

 private:
  v1::CreateVolumeRequest RequestFor(const Disk& disk, bool fill) const {
    const PointDescriptor& point = disk.point;
    v1::CreateVolumeRequest request;
    request.set_name(disk.name);
    request.set_size(point.size);
    if (group_) request.set_group(name_);
    v1::ParentPoint& parent = *request.mutable_parent();
    parent.set_volume(point.volume.value);
    parent.set_name(point.name);
    parent.set_pin(NewParentPin(SystemClock().WallNow(), NewRequestId()));
    parent.set_time_ns(point.time.time_since_epoch().count());
    parent.set_size(point.size);
    parent.set_fill(fill);
    parent.set_fill_bytes_per_second(rate_);
    // Never 1: to a store that lacks the point, that epoch would seem to follow the empty disk.
    WriterEpoch newest(1);
    for (const PointLane& lane : point.lanes) newest = std::max(newest, lane.stamp.epoch);
    parent.set_first_epoch(newest.Next().value);
    return request;
  }

  WallTime time() const { return disks_.front().point.time; }
  std::uint64_t size() const {
    std::uint64_t bytes = 0;
    for (const Disk& disk : disks_) bytes += disk.point.size;
    return bytes;
  }
  std::vector<std::string> names() const {
    std::vector<std::string> names(disks_.size());
    std::ranges::transform(disks_, names.begin(), &Disk::name);
    return names;
  }

  Invocation& call_;
  std::unique_ptr<Session> session_;
  std::string source_;
  std::string name_;
  bool group_ = false;
  std::vector<Disk> disks_;
  std::uint64_t rate_ = 0;
};

// The manager checks the volumes' names again, in the step that creates them.
Status CheckNamesAreFree(Restoration& restoration, const std::string& name) {
  ARK_ASSIGN(const v1::VolumeList list, restoration.manager().Call(manager_rpc::kListVolumes, {}));
  for (const v1::VolumeRecord& volume : list.volumes()) {
    const auto& disks = restoration.disks();
    const bool taken = std::ranges::count(disks, volume.name(), &Restoration::Disk::name) > 0;
    if (!taken && volume.name() != name && volume.group() != name) continue;
    return Error(ErrorCode::kExists,
                 fmt::format("a volume or group '{}' already exists; choose another name, or roll "
                             "it back with 'ark revert'",
                             taken ? volume.name() : name));
  }
  return {};
}

// Without a name, a volume goes to the first pool.
Result<v1::PoolInfo> FindPool(ManagerClient& manager, const std::string& name) {
  ARK_ASSIGN(const v1::Topology topology, manager.Call(manager_rpc::kGetTopology, {}));
  for (const v1::PoolInfo& pool : topology.pools()) {
    if (name.empty() || pool.record().name() == name) return pool;
  }
  return Error(ErrorCode::kNotFound, fmt::format("there is no pool{}; see 'ark pool ls'",
                                                 name.empty() ? "" : " " + Quote(name)));
}

Status Restore(Invocation& call) {
  ARK_ASSIGN(const PointName point, GivenPastPoint(call));
  if (call.Has("--local") == call.Has("NEWNAME")) {
    return call.WrongUsage("give either NEWNAME for a new volume, or --local FILE");
  }
  if (call.Has("--local")) {
    for (const char* option : {"--no-fill", "--pool"}) {
      if (call.Has(option)) return call.WrongUsage(fmt::format("--local takes no {}", option));
    }
    if (call.Has("--bwlimit") && !call.Has("--wait") && !call.Has("--dry-run")) {
      return call.WrongUsage("--local copies nothing without --wait; limit 'ark flatten' instead");
    }
    return RestoreToLocalDisk(call, point);
  }
  ARK_ASSIGN(const std::string name, call.Name("NEWNAME"));
  const bool fill = !call.Has("--no-fill");
  if (!fill && (call.Has("--wait") || call.Has("--bwlimit"))) {
    return call.WrongUsage("with --no-fill there is no fill to wait for or to limit");
  }
  Restoration restoration(call);
  ARK_TRY(restoration.Resolve(point, name));
  ARK_TRY(CheckNamesAreFree(restoration, name));
  if (call.Has("--dry-run")) {
    ARK_ASSIGN(const v1::PoolInfo pool, FindPool(restoration.manager(), call.Text("--pool")));
    return restoration.Estimate(
        fmt::format("restore {} as {}", restoration.spelling(), restoration.target()),
        fmt::format("on each replica, where {} is free", FormatSize(pool.available_bytes())));
  }
  ARK_TRY(restoration.Create(fill, [&](Creations requests) -> Status {
    for (v1::CreateVolumeRequest& request : requests) request.set_pool(call.Text("--pool"));
    v1::CreateVolumeRequest all = requests.back();
    all.mutable_others()->Add(requests.begin(), requests.end() - 1);
    ARK_TRY(restoration.manager().Call(manager_rpc::kCreateVolume, std::move(all)));
    return {};
  }));
  std::string state = "It is a thin clone, which reads from the stores whatever it lacks.";
  if (fill) {
    ARK_ASSIGN(state, restoration.Finish());
  }
  call.Report(restoration.Describe(), fmt::format("Restored {} as {}. {}", restoration.spelling(),
                                                  restoration.target(), state));
  return {};
}

// The volumes that a revert replaces, and the snapshot that keeps them as they are now.
class Present {
 public:
  Present(const Invocation& call, Session& session)
      : call_(call), session_(session), manager_(session.manager()) {}

  Status Add(const std::string& name) {
    const Result<v1::VolumeRecord> found = FindIdle(name);
    if (found.Is(ErrorCode::kNotFound)) {
      return Error(ErrorCode::kNotFound,
                   fmt::format("volume '{}' was removed; bring it back with 'ark restore'", name));
    }
    ARK_TRY(found);
    volumes_.push_back(*found);
    if (!found->protect()) {
      return call_.Confirm(
          fmt::format("volume '{}' keeps no history now, so reverting destroys its present", name));
    }
    // The very burst of writes that is to be undone may have filled the stores.
    ARK_ASSIGN(const ProtectionReport report, QueryProtection(call_.ark_dir(), name));
    if (report.state == Protection::kStalled) {
      return call_.Confirm(fmt::format(
          "the stores lack the newest writes of volume '{}' ({}), so reverting destroys those",
          name, report.reason));
    }
    keepable_.push_back(name);
    return {};
  }

  Status Pin() {
    for (const std::string& name : keepable_)
      ARK_TRY(SyncVolume(call_.ark_dir(), name, kSyncLimit));
    const auto time = std::chrono::floor<std::chrono::microseconds>(SystemClock().WallNow());
    snapshot_ = fmt::format("before-revert-{}", time.time_since_epoch() / 1ms);
    for (const std::string& name : keepable_) {
      ARK_TRY(SyncVolume(call_.ark_dir(), name, kSyncLimit));
      ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager_, name));
      if (!history.live) return Error(ErrorCode::kNotFound, "the volume has gone");
      ARK_TRY(history.client.CreateSnapshot(*history.live, snapshot_, time, kSyncLimit));
      pinned_.push_back(name);
    }
    return {};
  }

  void Unpin() {
    for (const std::string& name : pinned_) {
      const auto history = LocateHistory(manager_, name);
      if (history) (void)history->client.RemoveSnapshot(name, snapshot_);
    }
  }

  // All or nothing. The successors are in the order of Add().
  Status Replace(Creations successors) {
    v1::RemoveVolumeRequest all;
    for (std::size_t i = 0; i < volumes_.size(); ++i) {
      ARK_TRY(CheckUntouched(volumes_[i]));
      v1::RemoveVolumeRequest& one = i == 0 ? all : *all.add_others();
      one.set_id(volumes_[i].id());
      *one.mutable_successor() = std::move(successors[i]);
    }
    ARK_TRY(manager_.Call(manager_rpc::kRemoveVolume, std::move(all)));
    return {};
  }

  // The snapshot, if every disk has it.
  std::optional<std::string> snapshot() const {
    return pinned_.size() == volumes_.size() ? std::optional(snapshot_) : std::nullopt;
  }

 private:
  // The manager refuses only a writer that is there at the very swap. One that left just before it
  // may have written after the snapshot, so there must be none from here on.
  Result<v1::VolumeRecord> FindIdle(const std::string& name) {
    ARK_ASSIGN(v1::VolumeAndMap found, FindVolume(manager_, name));
    if (!found.volume().has_holder()) return found.volume();
    // Taking the volume shows whether its holder is alive.
    ARK_TRY(session_.Change(name, [](Volume& /*volume*/) { return Status(); }));
    for (const BootTime end = SystemClock().Now() + kReleaseLimit; SystemClock().Now() < end;
         std::this_thread::sleep_for(20ms)) {
      ARK_ASSIGN(found, FindVolume(manager_, name));
      if (!found.volume().has_holder()) return found.volume();
    }
    return OpenedMeanwhile(name);
  }

  Status CheckUntouched(const v1::VolumeRecord& then) {
    ARK_ASSIGN(const v1::VolumeAndMap now, FindVolume(manager_, then.name()));
    if (now.volume().id() == then.id() && now.volume().writer_epoch() == then.writer_epoch()) {
      return {};
    }
    return OpenedMeanwhile(then.name());
  }

  static Error OpenedMeanwhile(const std::string& name) {
    return {
        ErrorCode::kBusy,
        fmt::format("volume '{}' was opened for writing meanwhile; stop its guest, and try again",
                    name)};
  }

  const Invocation& call_;
  Session& session_;
  ManagerClient& manager_;
  std::vector<v1::VolumeRecord> volumes_;
  std::vector<std::string> keepable_;  // Those whose present the stores can take.
  std::string snapshot_;
  std::vector<std::string> pinned_;
};

Status Revert(Invocation& call) {
  ARK_ASSIGN(const PointName point, GivenPastPoint(call));
  Restoration restoration(call);
  ARK_TRY(restoration.Resolve(point, ""));
  if (call.Has("--dry-run")) {
    return restoration.Estimate(
        fmt::format("revert {} to {}", restoration.target(), restoration.spelling()),
        "on each replica");
  }
  const std::string refusal = fmt::format("cannot revert '{}'", point.volume);
  Present present(call, restoration.session());
  for (const auto& disk : restoration.disks()) {
    if (const Status added = present.Add(disk.name); !added) return added.error().While(refusal);
  }
  const Status swapped = restoration.Create(true, [&](Creations successors) {
    // After the point's own pin, so that waiting for this cannot let the point expire.
    const Status pinned = present.Pin();
    Status replaced = pinned ? present.Replace(std::move(successors)) : pinned;
    if (!pinned || replaced.Is(ErrorCode::kBusy)) present.Unpin();
    return replaced;
  });
  if (!swapped) return swapped.error().While(refusal);

  ARK_ASSIGN(std::string state, restoration.Finish());
  std::optional<std::string> undo = present.snapshot();
  if (undo) {
    undo = point.volume + "@" + *undo;
    state += fmt::format("\nTo undo it:  ark revert {0}\nTo free it:  ark snapshot rm {0}", *undo);
  }
  Json json = restoration.Describe();
  json.Set("undo", undo);
  call.Report(json, fmt::format("Reverted {} to {}. {}", restoration.target(),
                                restoration.spelling(), state));
  return {};
}

const CommandFamily kFamily(Section::kImages, [] {
  const Parameter point =
      Argument("POINT", "A volume or group and a time, such as db@latest, db@14:03:07 or db@-5m");
  const Parameter wait = Flag("--wait", "Return only when all the data is copied");
  const Parameter limit = Option("--bwlimit", "RATE", "Of the fill, such as 50M; 0 for no limit");
  const Parameter dry_run =
      Flag("--dry-run", "Show the point, the space and the time it would take");
  return std::vector<Command>{
      {"restore",
       "Make a new volume from a point, ready at once",
       Restore,
       {point,
        Argument("NEWNAME", "The new volume; a group's disks become NEWNAME-DISK").Optional(), wait,
        limit, dry_run, Flag("--no-fill", "Make a thin clone, which keeps reading from the stores"),
        Option("--pool", "POOL", "Where the new volume lives"),
        Option("--local", "FILE", "Make a qcow2 file on this host instead of a volume")}},
      {"revert",
       "Roll a volume or group back to a point, keeping its present as a snapshot",
       Revert,
       {point, wait, limit, dry_run}}};
});

}  // namespace
}  // namespace ark
