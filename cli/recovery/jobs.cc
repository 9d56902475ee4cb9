// ark job

#include "cli/recovery/jobs.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/agent/messages.h"
#include "proto/agent/socket.h"

namespace ark {
namespace {

// As often as agents report their progress.
constexpr Duration kProgressPeriod = 1s;
constexpr Duration kPeriodWithoutAgent = 250ms;
// A fill that has not moved for this long goes on, but the wait for it does not.
constexpr Duration kStallLimit = 120s;

v1::RestoreReport ReportOf(const v1::ClusterStatus& status, std::uint64_t volume) {
  const auto found = std::ranges::find(status.restores(), volume, &v1::RestoreReport::volume);
  return found != status.restores().end() ? *found : v1::RestoreReport();
}

// Returns once this host's agent hears that the volume is filled, or else after a while.
Task<Status> AwaitNews(Reactor& reactor, std::string ark_dir, VolumeId volume) {
  const BootTime asked = reactor.Now();
  const std::int64_t wait_ns = kProgressPeriod.count();
  const Result<std::string> reply =
      co_await AskAgent(reactor, ark_dir, AgentOp::kFilled, EncodeBody(volume, EncodeBody(wait_ns)),
                        2 * kProgressPeriod);
  if (!reply) co_await reactor.Sleep(asked + kPeriodWithoutAgent - reactor.Now());
  co_return Status();
}

Status FollowFill(const std::string& ark_dir, ManagerClient& manager, std::uint64_t id) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  ProgressBar bar("Restoring");
  v1::GetVolumeRequest request;
  request.set_id(id);
  std::uint64_t done = 0;
  std::uint64_t rate = 0;
  BootTime moved = SystemClock().Now();
  for (std::string obstacle = "no agent is filling it";;) {
    if (const auto found = manager.Call(manager_rpc::kGetVolume, request)) {
      const v1::ParentPoint& parent = found->volume().parent();
      if (parent.filled()) return {};
      if (parent.paused() || !parent.fill()) {
        return Error(ErrorCode::kBusy, "its fill waits for 'ark job resume'");
      }
      rate = parent.fill_bytes_per_second();
    } else if (found.Is(ErrorCode::kNotFound)) {
      return found.error();
    } else {
      obstacle = found.error().message();
    }
    const v1::RestoreReport report =
        ReportOf(manager.Call(manager_rpc::kGetStatus, {}).value_or(v1::ClusterStatus()), id);
    if (report.lasting()) return Error(ErrorCode::kIo, report.failure());
    if (!report.failure().empty()) obstacle = report.failure();
    if (report.done_bytes() != done) moved = SystemClock().Now();
    done = report.done_bytes();
    bar.Update(done, report.total_bytes());
    const Duration one_piece = 1s * static_cast<int>(rate == 0 ? 0 : kMiB / rate);
    if (SystemClock().Now() - moved > kStallLimit + one_piece) {
      return Error(ErrorCode::kTimedOut, obstacle);
    }
    ARK_TRY(RunTask(*reactor, AwaitNews(*reactor, ark_dir, VolumeId(id))));
  }
}

const char* StateOf(const v1::ParentPoint& parent, const v1::RestoreReport& report) {
  if (!parent.fill()) return "thin";
  if (parent.paused()) return "paused";
  if (!report.failure().empty()) return report.lasting() ? "failed" : "stalled";
  return "running";
}

Status ListJobs(Invocation& call) {
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  ARK_ASSIGN(const v1::ClusterStatus status, manager.Call(manager_rpc::kGetStatus, {}));
  Json json = Json::Array();
  Table table{{"VOLUME", "FROM", "STATE", "DONE", "LIMIT", "PROBLEM"}};
  for (const v1::VolumeRecord& volume : list.volumes()) {
    const v1::ParentPoint& parent = volume.parent();
    if (!volume.has_parent() || parent.filled()) continue;
    const v1::RestoreReport report = ReportOf(status, volume.id());
    const std::string point =
        fmt::format("{}@{}", parent.name(), FormatTime(WallTime(Duration(parent.time_ns()))));
    const std::uint64_t limit = parent.fill_bytes_per_second();
    json.Push(
        Json::Object({{"name", volume.name()},
                      {"point", point},
                      {"state", StateOf(parent, report)},
                      {"done", report.done_bytes()},
                      {"total", report.total_bytes()},
                      {"bwlimit", limit},
                      {"problem", report.failure().empty() ? Json() : Json(report.failure())}}));
    table.push_back({volume.name(), point, StateOf(parent, report),
                     report.total_bytes() == 0 ? "-"
                                               : FormatSize(report.done_bytes()) + " of " +
                                                     FormatSize(report.total_bytes()),
                     limit == 0 ? "-" : FormatRate(limit), report.failure()});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Result<v1::VolumeRecord> FindRestored(ManagerClient& manager, const std::string& name) {
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  if (found.volume().has_parent()) return found.volume();
  return Error(
      ErrorCode::kNotFound,
      fmt::format("volume '{}' was not restored, so it has no job; see 'ark job ls'", name));
}

Status WatchJob(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_TRY(AwaitFill(call.ark_dir(), manager, name));
  call.Report(Json::Object({{"name", name}, {"state", "done"}}), name + " is filled.");
  return {};
}

Status SetPaused(Invocation& call, bool paused) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  v1::UpdateVolumesRequest request;
  v1::VolumeChange& change = *request.add_changes();
  change.set_fill_paused(paused);
  if (!paused && call.Has("--bwlimit")) {
    ARK_ASSIGN(const std::uint64_t rate, call.Rate("--bwlimit"));
    change.set_fill_bytes_per_second(rate);
  }
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeRecord volume, FindRestored(manager, name));
  change.set_id(volume.id());
  const char* state = "done";
  if (!volume.parent().filled()) {
    ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
    state = paused ? "paused" : "running";
  }
  call.Report(Json::Object({{"name", name}, {"state", state}}),
              fmt::format("The fill of {} is {}.", name, state));
  return {};
}

const CommandFamily kFamily(Section::kImages, [] {
  const Parameter name = Argument("NAME", "The restored volume");
  return std::vector<Command>{
      {"job ls", "List the restored volumes that are not yet filled", ListJobs},
      {"job watch", "Show a fill's progress until it ends", WatchJob, {name}},
      {"job pause",
       "Stop a fill; the volume stays usable",
       [](Invocation& call) { return SetPaused(call, true); },
       {name}},
      {"job resume",
       "Continue a fill, change its limit, or fill a thin clone",
       [](Invocation& call) { return SetPaused(call, false); },
       {name, Option("--bwlimit", "RATE", "Such as 50M; 0 for no limit")}}};
});

}  // namespace

Status AwaitFill(const std::string& ark_dir, ManagerClient& manager, const std::string& name) {
  ARK_ASSIGN(const v1::VolumeRecord volume, FindRestored(manager, name));
  CatchInterrupts();
  Status filled = FollowFill(ark_dir, manager, volume.id());
  if (filled || filled.Is(ErrorCode::kNotFound)) return filled;
  return Error(filled.error().code(),
               fmt::format("volume '{}' exists but is not yet filled: {}. Its job stays; see "
                           "'ark job ls' and 'ark status'",
                           name, filled.error().message()));
}

}  // namespace ark
