// ark policy, ark hold

#include <fmt/core.h>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/history/groups.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/history/cluster_history.h"
#include "proto/history/policy.h"

namespace ark {
namespace {

// A group's disks may have been given different policies. Its JSON is that of the first.
Status ShowPolicy(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  std::optional<Json> json;
  std::string text;
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, disk));
    ARK_ASSIGN(RetentionPolicy policy, ParsePolicy(found.volume().retention()));
    const Duration lock = std::exchange(policy.lock, {});
    const std::string keep =
        found.volume().protect() ? FormatPolicy(policy) : std::string(kNoPolicy);
    text += fmt::format("{}{} keeps {}", json ? "\n" : "", disk, keep);
    if (lock > Duration{}) {
      text += fmt::format(", and every point is locked for {}", FormatDuration(lock));
    }
    if (!json) json = Json::Object({{"name", name}, {"keep", keep}, {"lock_seconds", lock}});
  }
  call.Report(*json, text);
  return {};
}

// Less than `recorded` only after the stores' own administrator has shortened it.
Duration LockInStores(ManagerClient& manager, const v1::VolumeRecord& volume, Duration recorded) {
  const auto history = LocateHistory(manager, volume.name());
  if (!history) return recorded;
  const auto timeline = history->client.GetTimeline(volume.name(), history->live);
  return timeline && timeline->warnings.empty() ? timeline->lock : recorded;
}

// The stores enforce a lock whatever the record says; this only keeps the record truthful.
Status PlanPolicy(Invocation& call, ManagerClient& manager, const v1::VolumeRecord& volume,
                  v1::VolumeChange& change) {
  ARK_ASSIGN(const RetentionPolicy old, ParsePolicy(volume.retention()));
  const bool off = call.Has("--keep") ? call.Text("--keep") == kNoPolicy : !volume.protect();
  RetentionPolicy next = old;
  if (call.Has("--keep") && !off) {
    ARK_ASSIGN(next, call.AsUsage(ParsePolicy(call.Text("--keep"))));
    if (next.lock == Duration{}) next.lock = old.lock;
  }
  if (call.Has("--lock")) {
    ARK_ASSIGN(next.lock, call.Interval("--lock"));
    ARK_TRY(call.AsUsage(ParsePolicy(FormatPolicy(next))));
  }
  if ((next.lock < old.lock && LockInStores(manager, volume, old.lock) > next.lock) ||
      (off && old.lock > Duration{})) {
    return Error(
        ErrorCode::kDenied,
        fmt::format("the history of '{}' is locked for {}, which nothing can shorten or turn off "
                    "without the stores' own administrator",
                    volume.name(), FormatDuration(old.lock)));
  }
  if (off && next.lock > Duration{})
    return call.WrongUsage("a lock needs a history; give --keep too");
  change.set_id(volume.id());
  change.set_protect(!off);
  change.set_retention(FormatPolicy(next));
  if (next.lock <= old.lock) return {};
  return call.Confirm(
      fmt::format("a lock of {} on '{}' can never be shortened or removed from here",
                  FormatDuration(next.lock), volume.name()));
}

// The manager's record of a removed volume is final, so the stores are told directly.
Status SetPolicyOfRemoved(Invocation& call, ManagerClient& manager, const std::string& name) {
  v1::ListVolumesRequest request;
  request.set_name(name);
  request.set_include_removed(true);
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, request));
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  std::vector<VolumeFacts> removed;
  for (const v1::VolumeRecord& volume : list.volumes()) {
    if (volume.removed_ns() == 0 || !history.live) continue;
    removed.push_back(FactsOf(volume, history.live->cluster, {}));
  }
  if (removed.empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("a removed volume '{}' does not exist; see 'ark ls --all'", name));
  }
  if (!call.Has("--keep") || call.Has("--lock")) {
    return call.WrongUsage("a removed volume takes only --keep, such as --keep continuous=1s");
  }
  ARK_ASSIGN(const RetentionPolicy policy, call.AsUsage(ParsePolicy(call.Text("--keep"))));
  ARK_TRY(call.Confirm(fmt::format("the history of the removed '{}' may expire sooner", name)));
  for (VolumeFacts& facts : removed) {
    facts.policy = FormatPolicy(policy);
    facts.revision = static_cast<std::uint64_t>(SystemClock().WallNow().time_since_epoch().count());
    ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(name, facts));
    for (const std::string& warning : timeline.warnings) Note("warning: " + warning);
  }
  call.Report(Json::Object({{"name", name}, {"keep", FormatPolicy(policy)}}),
              fmt::format("The removed {} keeps {}, and whatever is locked, held or a snapshot.",
                          name, FormatPolicy(policy)));
  return {};
}

Status SetPolicy(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  if (call.Has("--keep") ? call.Text("--keep").empty() : !call.Has("--lock")) {
    return call.WrongUsage(
        fmt::format("give --keep, such as --keep {}, or --lock", kDefaultPolicy));
  }
  ManagerClient manager(call.ark_dir());
  if (call.Has("--removed")) return SetPolicyOfRemoved(call, manager, name);
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  v1::UpdateVolumesRequest request;
  for (const std::string& disk : disks) {
    const auto found = FindVolume(manager, disk);
    if (found.Is(ErrorCode::kNotFound)) {
      const Status removed = SetPolicyOfRemoved(call, manager, name);
      if (!removed.Is(ErrorCode::kNotFound)) return removed;
    }
    ARK_TRY(found);
    ARK_TRY(PlanPolicy(call, manager, found->volume(), *request.add_changes()));
  }
  ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
  TellStores(manager, disks);
  return ShowPolicy(call);
}

Status CreateHold(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  TimelineHold hold;
  ARK_ASSIGN(hold.tag, call.Name("TAG", "hold"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  if (call.Has("--since")) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disks.front()));
    ARK_ASSIGN(const PointName since,
               call.AsUsage(
                   ParsePoint(disks.front() + "@" + call.Text("--since"), TimeContext::Current())));
    hold.since = since.time;
    if (since.kind != PointName::Kind::kTime) {
      ARK_ASSIGN(const PointDescriptor point, history.client.Resolve(since, history.live));
      hold.since = point.time;
    }
  }
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
    ARK_TRY(history.client.CreateHold(disk, hold, history.live));
  }
  call.Report(Json::Object({{"name", name}, {"tag", hold.tag}, {"since", hold.since}}),
              fmt::format("The history of {0}{1} is held until 'ark hold release {0} {2}'.", name,
                          hold.since ? " since " + FormatTime(*hold.since) : "", hold.tag));
  return {};
}

Status ReleaseHold(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const std::string tag, call.Name("TAG", "hold"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  Status outcome;
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
    if (Status released = history.client.ReleaseHold(disk, tag); outcome)
      outcome = std::move(released);
  }
  ARK_TRY(outcome);
  call.Report(Json::Object({{"name", name}, {"tag", tag}}),
              fmt::format("Released the hold {} on {}.", tag, name));
  return {};
}

Status ListHolds(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const std::vector<std::string> disks, DisksOf(manager, name));
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disks.front()));
  ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(disks.front(), history.live));
  for (const std::string& warning : timeline.warnings) Note("warning: " + warning);
  Json json = Json::Array();
  Table table{{"TAG", "SINCE"}};
  for (const TimelineHold& hold : timeline.holds) {
    json.Push(Json::Object({{"tag", hold.tag}, {"since", hold.since}}));
    table.push_back({hold.tag, hold.since ? FormatTime(*hold.since) : "the beginning"});
  }
  call.Report(json, FormatListing(table));
  return {};
}

const CommandFamily kFamily(Section::kHistory, [] {
  const Parameter name = Argument("NAME", "A volume or group");
  const Parameter tag = Argument("TAG", "Names the hold");
  return std::vector<Command>{
      {"policy set",
       "Choose how long history is kept",
       SetPolicy,
       {name,
        Option("--keep", "TIERS",
               "Such as continuous=12h,hourly=24,daily=3 or continuous=5m,1m=30; or none"),
        Option("--lock", "DURATION", "Keep every point at least this long, irrevocably"),
        Flag("--removed", "For the removed or reverted volumes that had the name")}},
      {"policy show", "Show how long history is kept", ShowPolicy, {name}},
      {"hold create",
       "Stop a volume's history from merging and expiring",
       CreateHold,
       {name, tag, Option("--since", "WHEN", "Only the history from then on")}},
      {"hold release", "End a hold", ReleaseHold, {name, tag}},
      {"hold ls", "List a volume's holds", ListHolds, {name}}};
});

}  // namespace
}  // namespace ark
