// ark snapshot, ark group

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "cli/command.h"
#include "cli/history/groups.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/agent/history_control.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

using Names = std::vector<std::string>;

Result<PointName> GivenSnapshot(Invocation& call) {
  const std::string& text = call.Text("NAME@SNAP");
  const std::size_t at = text.find('@');
  if (at == std::string::npos)
    return call.WrongUsage(fmt::format("name the snapshot too, as in {}@before-upgrade", text));
  ARK_TRY(call.AsUsage(CheckSnapshotName(text.substr(at + 1))));
  return call.Point("NAME@SNAP");
}

struct Moment {
  WallTime time{};
  int reading = 0;  // See HistoryClient::CreateSnapshot().
  bool present = true;
};

Status SnapshotDisk(const std::string& ark_dir, ManagerClient& manager, const std::string& disk,
                    const std::string& snapshot, const Moment& moment, BootTime deadline) {
  const auto left = [deadline] { return std::max<Duration>(deadline - SystemClock().Now(), 1s); };
  if (moment.present) {
    ARK_TRY(SyncVolume(ark_dir, disk, left()));
  } else {
    std::ignore = QueryProtection(ark_dir, disk);
  }
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
  HistoryClient::Live facts = history.live;
  if (!facts) {
    // Only an adopted store knows it.
    ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(disk, {}));
    facts = timeline.facts;
  }
  return history.client.CreateSnapshot(*facts, snapshot, moment.time, left(), moment.reading);
}

bool HasSnapshot(ManagerClient& manager, const std::string& disk, const std::string& snapshot) {
  const auto history = LocateHistory(manager, disk);
  const PointName point{.volume = disk, .kind = PointName::Kind::kSnapshot, .snapshot = snapshot};
  return history && history->client.Resolve(point, history->live);
}

Result<Moment> ChooseMoment(Invocation& call, const Names& disks, Duration limit) {
  if (call.Has("--at")) {
    ARK_ASSIGN(const WallTime time, call.Time("--at"));
    ARK_ASSIGN(const std::uint64_t reading, call.Number("--reading", 1, 1000));
    // One disk's second reading need not be another's.
    if (call.Has("--reading") && disks.size() > 1) {
      return call.WrongUsage("--reading takes one volume, not a group");
    }
    if (!call.Has("--reading")) {
      ManagerClient manager(call.ark_dir());
      for (const std::string& disk : disks) {
        std::ignore = QueryProtection(call.ark_dir(), disk);
        ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
        ARK_TRY(history.client.Resolve(
            {.volume = disk, .kind = PointName::Kind::kTime, .time = time}, history.live));
      }
    }
    return Moment{time, static_cast<int>(reading), false};
  }
  if (call.Has("--reading")) return call.WrongUsage("--reading needs --at");
  // A disk that is healing has no point at this moment, but will have later ones.
  for (const std::string& disk : disks) ARK_TRY(SyncVolume(call.ark_dir(), disk, limit));
  return Moment{std::chrono::floor<std::chrono::microseconds>(SystemClock().WallNow())};
}

Status RemoveFromDisk(ManagerClient& manager, const std::string& disk,
                      const std::string& snapshot) {
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
  return history.client.RemoveSnapshot(disk, snapshot);
}

// Every instant is a point already, so a snapshot only names one, and keeps it.
Status CreateSnapshot(Invocation& call) {
  ARK_ASSIGN(const PointName point, GivenSnapshot(call));
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  const BootTime deadline = SystemClock().Now() + limit;
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const Names disks, DisksOf(manager, point.volume));
  const Result<Moment> moment = ChooseMoment(call, disks, limit);
  if (!moment) return moment.error().While("cannot create " + FormatPoint(point));
  const WallTime time = moment->time;
  Names fresh;
  for (const std::string& disk : disks) {
    // Naming a past moment again succeeds, and a failure must not take what was there before.
    const bool existed = !moment->present && HasSnapshot(manager, disk, point.snapshot);
    const Status made =
        SnapshotDisk(call.ark_dir(), manager, disk, point.snapshot, *moment, deadline);
    if (made && !existed) fresh.push_back(disk);
    if (made) continue;
    for (const std::string& done : fresh) {
      if (const Status undone = RemoveFromDisk(manager, done, point.snapshot); !undone) {
        Note(fmt::format("One disk keeps the snapshot ({}). Run: ark snapshot rm {}@{}",
                         undone.error().message(), done, point.snapshot));
      }
    }
    return made.error().While("cannot create " + FormatPoint(point));
  }
  call.Report(Json::Object({{"name", point.snapshot}, {"at", time}, {"volumes", disks}}),
              fmt::format("Created {} at {}", FormatPoint(point), FormatTime(time)));
  return {};
}

Status RemoveSnapshot(Invocation& call) {
  ARK_ASSIGN(const PointName point, GivenSnapshot(call));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const Names disks, DisksOf(manager, point.volume));
  ARK_TRY(call.Confirm(
      fmt::format("removing the snapshot {} lets that point expire", FormatPoint(point))));
  // A removal that was cut short can be repeated.
  Names removed;
  Status missing;
  for (const std::string& disk : disks) {
    const Status outcome = RemoveFromDisk(manager, disk, point.snapshot);
    if (outcome) {
      removed.push_back(disk);
    } else if (outcome.Is(ErrorCode::kNotFound)) {
      missing = outcome;
    } else {
      return outcome;
    }
  }
  if (removed.empty()) return missing;
  call.Report(Json::Object({{"name", point.snapshot}, {"volumes", removed}}),
              "Removed " + FormatPoint(point));
  return {};
}

// A group's snapshots are those that all of its disks have at one instant.
Status ListSnapshots(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const Names disks, DisksOf(manager, name));
  std::map<std::pair<WallTime, std::string>, std::size_t> counts;
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
    ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(disk, history.live));
    for (const std::string& warning : timeline.warnings) Note("warning: " + warning);
    for (const TimelinePoint& point : timeline.points) {
      if (!point.snapshot.empty()) ++counts[{point.at, point.snapshot}];
    }
  }
  Json json = Json::Array();
  Table table{{"NAME", "AT"}};
  for (const auto& [key, count] : counts) {
    if (count < disks.size()) continue;
    json.Push(Json::Object({{"name", key.second}, {"at", key.first}}));
    table.push_back({key.second, FormatTime(key.first)});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Status SetGroup(ManagerClient& manager, const Names& disks, const std::string& group) {
  v1::UpdateVolumesRequest request;
  for (const std::string& disk : disks) {
    v1::VolumeChange& change = *request.add_changes();
    change.set_name(disk);
    change.set_group(group);
  }
  ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
  TellStores(manager, disks);
  return {};
}

Status CreateGroup(Invocation& call) {
  ARK_ASSIGN(const std::string group, call.Name("GROUP", "group"));
  const Names& disks = call.All("NAME");
  for (const std::string& disk : disks) {
    ARK_TRY(call.AsUsage(CheckName(disk)));
    if (std::ranges::count(disks, disk) > 1)
      return call.WrongUsage(fmt::format("volume '{}' is named twice", disk));
  }
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  for (const v1::VolumeRecord& volume : list.volumes()) {
    if (volume.name() == group || volume.group() == group) {
      return Error(
          ErrorCode::kExists,
          fmt::format("a volume or group '{}' already exists; choose another name", group));
    }
    if (!volume.group().empty() && std::ranges::count(disks, volume.name()) > 0) {
      return Error(ErrorCode::kExists,
                   fmt::format("volume '{0}' is in the group '{1}'; run 'ark group rm {1}' first",
                               volume.name(), volume.group()));
    }
  }
  ARK_TRY(SetGroup(manager, disks, group));
  call.Report(Json::Object({{"name", group}, {"volumes", disks}}),
              fmt::format("Created the group {} of {}.", group, fmt::join(disks, ", ")));
  return {};
}

Status RemoveGroup(Invocation& call) {
  ARK_ASSIGN(const std::string group, call.Name("GROUP", "group"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(auto groups, ListGroups(manager));
  if (!groups.contains(group)) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("group '{}' does not exist; see 'ark group ls'", group));
  }
  ARK_TRY(SetGroup(manager, groups[group], ""));
  call.Report(Json::Object({{"name", group}, {"volumes", groups[group]}}),
              fmt::format("Removed the group {}. Its volumes and their snapshots stay.", group));
  return {};
}

Status ShowGroups(Invocation& call) {
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const auto live, ListGroups(manager));
  auto groups = live;
  if (call.Has("--all")) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, ""));
    ARK_ASSIGN(auto stored, history.client.Groups());
    groups.merge(stored);
  }
  Json json = Json::Array();
  Table table{{"NAME", "VOLUMES"}};
  for (const auto& [group, disks] : groups) {
    json.Push(Json::Object({{"name", group}, {"volumes", disks}}));
    table.push_back({group, fmt::format("{}{}", fmt::join(disks, ", "),
                                        live.contains(group) ? "" : " (history only)")});
  }
  call.Report(json, FormatListing(table));
  return {};
}

const CommandFamily kFamily(Section::kHistory, [] {
  const Parameter snapshot = Argument("NAME@SNAP", "A volume or group, and the snapshot's name");
  const Parameter group = Argument("GROUP", "The group");
  return std::vector<Command>{
      {"snapshot create",
       "Name the present moment, and keep it until removed",
       CreateSnapshot,
       {snapshot, Option("--timeout", "SECONDS", "Fail if the stores take longer").Default("30"),
        Option("--at", "WHEN", "Name this past moment instead"),
        Option("--reading", "N", "Of a time that the clock showed more than once").Default("1")}},
      {"snapshot rm", "Remove a snapshot", RemoveSnapshot, {snapshot}},
      {"snapshot ls", "List snapshots", ListSnapshots, {Argument("NAME", "A volume or group")}},
      {"group create",
       "Tie together the disks of one guest",
       CreateGroup,
       {group, Arguments("NAME", "Its volumes")}},
      {"group rm", "Dissolve a group", RemoveGroup, {group}},
      {"group ls",
       "List the groups",
       ShowGroups,
       {Flag("--all", "Also those that are only in the stores")}}};
});

}  // namespace
}  // namespace ark
