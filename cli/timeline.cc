// ark sync, ark timeline

#include <fmt/core.h>
#include <unistd.h>

#include <tuple>

#include "cli/command.h"
#include "cli/history/groups.h"
#include "cli/terminal.h"
#include "cli/timeline_view.h"
#include "proto/agent/history_control.h"
#include "proto/control/manager_client.h"
#include "proto/history/cluster_history.h"
#include "proto/history/group_timeline.h"

namespace ark {
namespace {

// The second round brings every disk past the latest moment of the first.
Result<WallTime> SyncGroup(const std::string& ark_dir, const std::vector<std::string>& disks,
                           Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  WallTime first_common;
  for (int round = 0; round < 2; ++round) {
    for (const std::string& disk : disks) {
      const Duration left = std::max<Duration>(deadline - SystemClock().Now(), 1s);
      ARK_ASSIGN(const WallTime time, SyncVolume(ark_dir, disk, left));
      if (round == 0) first_common = std::max(first_common, time);
    }
  }
  return first_common;
}

Result<WallTime> SyncName(const std::string& ark_dir, const std::string& name, Duration limit) {
  // A volume comes first, as that works without the manager.
  Result<WallTime> time = SyncVolume(ark_dir, name, limit);
  if (!time.Is(ErrorCode::kNotFound)) return time;
  ManagerClient manager(ark_dir);
  const auto groups = ListGroups(manager);
  return groups && groups->contains(name) ? SyncGroup(ark_dir, groups->at(name), limit) : time;
}

Status Sync(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  ARK_ASSIGN(const WallTime time, SyncName(call.ark_dir(), name, limit));
  const std::string point = fmt::format("{}@{}", name, FormatTime(time));
  call.Report(Json::Object({{"name", name}, {"point", point}, {"at", time}}),
              fmt::format("The stores hold every write up to {}", point));
  return {};
}

Status ShowTimeline(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  std::vector<Timeline> timelines;
  for (const std::string& disk : disks) {
    // Brings an idle volume's history up to now. Without an agent, the stores' word is as true.
    std::ignore = QueryProtection(call.ark_dir(), disk);
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
    ARK_ASSIGN(timelines.emplace_back(), history.client.GetTimeline(disk, history.live));
  }
  const Timeline timeline =
      disks.front() == name ? timelines.front() : GroupTimeline(name, timelines);
  call.Report(TimelineAsJson(timeline), TimelineAsText(timeline, TerminalColumns(STDOUT_FILENO)));
  return {};
}

const CommandFamily kFamily(Section::kHistory, [] {
  return std::vector<Command>{
      {"sync",
       "Wait until the stores hold every write acknowledged so far",
       Sync,
       {Argument("NAME", "A volume or group"),
        Option("--timeout", "SECONDS", "Fail after this long").Default("600")}},
      {"timeline",
       "Show which moments can be restored",
       ShowTimeline,
       {Argument("NAME", "A group, or a volume, which may have been removed")}}};
});

}  // namespace
}  // namespace ark
