// ark policy, ark hold

#include <fmt/core.h>

#include <tuple>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/history/cluster_history.h"
#include "proto/history/policy.h"

namespace ark {
namespace {

Status ReportPolicy(const Invocation& call, const v1::VolumeRecord& volume) {
  ARK_ASSIGN(RetentionPolicy policy, ParsePolicy(volume.retention()));
  const Duration lock = std::exchange(policy.lock, {});
  const std::string keep = volume.protect() ? FormatPolicy(policy) : std::string(kNoPolicy);
  std::string text = fmt::format("{} keeps {}", volume.name(), keep);
  if (lock > Duration{})
    text += fmt::format(", and every point is locked for {}", FormatDuration(lock));
  call.Report(Json::Object({{"name", volume.name()}, {"keep", keep}, {"lock_seconds", lock}}),
              text);
  return {};
}

Status ShowPolicy(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  return ReportPolicy(call, found.volume());
}

// The stores enforce a lock whatever the record says; this only keeps the record truthful.
Status PlanPolicy(Invocation& call, const v1::VolumeRecord& volume, v1::VolumeChange& change) {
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
  if (next.lock < old.lock || (off && old.lock > Duration{})) {
    return Error(
        ErrorCode::kDenied,
        fmt::format("the history of '{}' is locked for {}, which nothing can shorten or turn off",
                    volume.name(), FormatDuration(old.lock)));
  }
  if (off && next.lock > Duration{})
    return call.WrongUsage("a lock needs a history; give --keep too");
  change.set_id(volume.id());
  change.set_protect(!off);
  change.set_retention(FormatPolicy(next));
  if (next.lock == old.lock) return {};
  return call.Confirm(fmt::format("a lock of {} on '{}' can never be shortened or removed",
                                  FormatDuration(next.lock), volume.name()));
}

Status SetPolicy(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  if (call.Has("--keep") ? call.Text("--keep").empty() : !call.Has("--lock")) {
    return call.WrongUsage(
        fmt::format("give --keep, such as --keep {}, or --lock", kDefaultPolicy));
  }
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  v1::UpdateVolumesRequest request;
  ARK_TRY(PlanPolicy(call, found.volume(), *request.add_changes()));
  ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
  // A query carries the new record to the stores at once; otherwise they learn it shortly.
  if (const auto history = LocateHistory(manager, name)) {
    std::ignore = history->client.GetTimeline(name, history->live);
  }
  return ShowPolicy(call);
}

Status CreateHold(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  TimelineHold hold;
  ARK_ASSIGN(hold.tag, call.Name("TAG", "hold"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  if (call.Has("--since")) {
    ARK_ASSIGN(const PointName since,
               call.AsUsage(ParsePoint(name + "@" + call.Text("--since"), TimeContext::Current())));
    hold.since = since.time;
    if (since.kind != PointName::Kind::kTime) {
      ARK_ASSIGN(const PointDescriptor point, history.client.Resolve(since, history.live));
      hold.since = point.time;
    }
  }
  ARK_TRY(history.client.CreateHold(name, hold, history.live));
  call.Report(Json::Object({{"name", name}, {"tag", hold.tag}, {"since", hold.since}}),
              fmt::format("The history of {0}{1} is held until 'ark hold release {0} {2}'.", name,
                          hold.since ? " since " + FormatTime(*hold.since) : "", hold.tag));
  return {};
}

Status ReleaseHold(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const std::string tag, call.Name("TAG", "hold"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  ARK_TRY(history.client.ReleaseHold(name, tag));
  call.Report(Json::Object({{"name", name}, {"tag", tag}}),
              fmt::format("Released the hold {} on {}.", tag, name));
  return {};
}

Status ListHolds(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(name, history.live));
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
  const Parameter name = Argument("NAME", "The volume");
  const Parameter tag = Argument("TAG", "Names the hold");
  return std::vector<Command>{
      {"policy set",
       "Choose how long history is kept",
       SetPolicy,
       {name,
        Option("--keep", "TIERS",
               "Such as continuous=12h,hourly=24,daily=3 or continuous=5m,1m=30; or none"),
        Option("--lock", "DURATION", "Keep every point at least this long, irrevocably")}},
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
