// ark sync, ark timeline

#include <fmt/core.h>
#include <unistd.h>

#include <tuple>

#include "cli/command.h"
#include "cli/terminal.h"
#include "cli/timeline_view.h"
#include "proto/agent/history_control.h"
#include "proto/control/manager_client.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

Status Sync(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  ARK_ASSIGN(const WallTime time, SyncVolume(call.ark_dir(), name, limit));
  const std::string point = fmt::format("{}@{}", name, FormatTime(time));
  call.Report(Json::Object({{"name", name}, {"point", point}, {"at", time}}),
              fmt::format("The stores hold every write up to {}", point));
  return {};
}

Status ShowTimeline(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  // Brings an idle volume's history up to now. Without an agent, the stores' word is as true.
  std::ignore = QueryProtection(call.ark_dir(), name);
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(name, history.live));
  call.Report(TimelineAsJson(timeline), TimelineAsText(timeline, TerminalColumns(STDOUT_FILENO)));
  return {};
}

const CommandFamily kFamily(Section::kHistory, [] {
  return std::vector<Command>{
      {"sync",
       "Wait until the stores hold every write acknowledged so far",
       Sync,
       {Argument("NAME", "The volume"),
        Option("--timeout", "SECONDS", "Fail after this long").Default("600")}},
      {"timeline",
       "Show which moments can be restored",
       ShowTimeline,
       {Argument("NAME", "The volume, which may have been removed")}}};
});

}  // namespace
}  // namespace ark
