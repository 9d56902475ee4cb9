// ark rebalance, scrub, limit, and cluster set

#include <fmt/core.h>

#include <thread>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

constexpr Duration kScrubPollInterval = 100ms;

Status ReportRebalance(const Invocation& call, const v1::GetRebalanceRequest& request) {
  ARK_ASSIGN(const v1::Rebalance work,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetRebalance, request));
  const bool paused = work.settings().repair_paused();
  std::optional<Duration> eta;
  if (work.bytes_per_second() > 0 && !paused) {
    const std::uint64_t seconds = DivideUp(work.bytes_left(), work.bytes_per_second());
    eta = std::chrono::seconds(std::min<std::uint64_t>(seconds, std::chrono::years(1) / 1s));
  }
  Json devices = Json::Array();
  Table table{{"ID", "DEVICE", "IN", "OUT"}};
  for (const v1::DeviceTraffic& device : work.devices()) {
    devices.Push(Json::Object({{"id", device.device()},
                               {"name", device.name()},
                               {"bytes_in", device.bytes_in()},
                               {"bytes_out", device.bytes_out()}}));
    table.push_back({std::to_string(device.device()), device.name(), FormatSize(device.bytes_in()),
                     FormatSize(device.bytes_out())});
  }
  std::string text = "Nothing has to move.\n";
  if (work.groups_left() > 0) {
    text = fmt::format("{} to move in {} groups, {} of them degraded{}.\n",
                       FormatSize(work.bytes_left()), work.groups_left(), work.groups_degraded(),
                       eta ? fmt::format("; {}, ETA {}", FormatRate(work.bytes_per_second()),
                                         FormatRoughDuration(*eta))
                           : "");
  }
  if (paused) text += "Repair is paused, except for groups with one copy left.\n";
  call.Report(Json::Object({{"bytes_left", work.bytes_left()},
                            {"groups_left", work.groups_left()},
                            {"groups_degraded", work.groups_degraded()},
                            {"bytes_per_second", work.bytes_per_second()},
                            {"eta_seconds", eta},
                            {"paused", paused},
                            {"devices", devices}}),
              text + FormatListing(table));
  return {};
}

Status ShowRebalance(Invocation& call) { return ReportRebalance(call, {}); }

Status PlanRebalance(Invocation& call) {
  v1::GetRebalanceRequest request;
  for (const std::string& device : call.All("--drain")) request.add_drain(device);
  return ReportRebalance(call, request);
}

template <bool kPaused>
Status SetPaused(Invocation& call) {
  v1::ChangeSettingsRequest request;
  request.set_repair_paused(kPaused);
  ARK_TRY(ManagerClient(call.ark_dir()).Call(manager_rpc::kChangeSettings, request));
  return ShowRebalance(call);
}

// The word `zero` stands for no duration.
Result<std::int64_t> NanosecondsOr(Invocation& call, std::string_view option,
                                   std::string_view zero) {
  if (call.Text(option) == zero) return 0;
  ARK_ASSIGN(const Duration interval, call.Interval(option));
  return interval.count();
}

Status ChangeSettings(Invocation& call) {
  v1::ChangeSettingsRequest request;
  if (call.Has("--latency-limit")) {
    ARK_ASSIGN(const std::int64_t limit, NanosecondsOr(call, "--latency-limit", "auto"));
    request.set_latency_limit_ns(limit);
  }
  if (call.Has("--out-after")) {
    ARK_ASSIGN(const Duration after, call.Interval("--out-after"));
    request.set_out_after_ns(after.count());
  }
  if (call.Has("--scrub-every")) {
    ARK_ASSIGN(const std::int64_t interval, NanosecondsOr(call, "--scrub-every", "never"));
    request.set_scrub_interval_ns(interval);
  }
  ARK_ASSIGN(const v1::ClusterSettings settings,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kChangeSettings, request));
  const auto json = [](std::int64_t count) { return count == 0 ? Json() : Json(Duration(count)); };
  const auto text = [](std::int64_t count, const char* zero) {
    return count == 0 ? zero : FormatDuration(Duration(count));
  };
  call.Report(Json::Object({{"latency_limit", json(settings.latency_limit_ns())},
                            {"out_after", Duration(settings.out_after_ns())},
                            {"scrub_every", json(settings.scrub_interval_ns())}}),
              FormatTable({{"latency-limit", text(settings.latency_limit_ns(), "auto")},
                           {"out-after", text(settings.out_after_ns(), "0s")},
                           {"scrub-every", text(settings.scrub_interval_ns(), "never")}}));
  return {};
}

// `unchecked` is set if some replicas were away meanwhile.
Result<v1::ScrubRecord> AwaitScrub(ManagerClient& manager, std::uint64_t number,
                                   std::string& unchecked) {
  ProgressBar bar("Scrubbing");
  while (true) {
    ARK_ASSIGN(const v1::Topology topology, manager.Call(manager_rpc::kGetTopology, {}));
    ARK_ASSIGN(const v1::ClusterStatus status, manager.Call(manager_rpc::kGetStatus, {}));
    for (const v1::ClusterProblem& problem : status.problems()) {
      if (problem.kind() == "groups-degraded") unchecked = problem.summary();
      if (problem.kind() == "groups-unavailable" || problem.kind() == "data-lost") {
        return Error(ErrorCode::kUnavailable, fmt::format("the scrub cannot finish: {}; {}",
                                                          problem.summary(), problem.advice()));
      }
    }
    if (topology.scrub().finished() >= number) return topology.scrub();
    ARK_ASSIGN(const v1::ClusterSettings settings, manager.Call(manager_rpc::kChangeSettings, {}));
    if (settings.repair_paused()) {
      return Error(ErrorCode::kBusy,
                   "the scrub waits while repair is paused; run 'ark rebalance resume'");
    }
    std::uint64_t stored = 0;
    for (const v1::PoolInfo& pool : topology.pools()) stored += pool.stored_bytes();
    bar.Update(stored / std::max(topology.groups(), 1U) * topology.scrubbed_groups(), stored);
    std::this_thread::sleep_for(kScrubPollInterval);
  }
}

Status Scrub(Invocation& call) {
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::ScrubRecord started, manager.Call(manager_rpc::kStartScrub, {}));
  if (!call.Has("--wait")) {
    call.Report(Json::Object({{"finished", false}, {"repaired", 0}, {"lost", 0}}),
                "A scrub has started; 'ark status' follows it.");
    return {};
  }
  std::string unchecked;
  ARK_ASSIGN(const v1::ScrubRecord scrub, AwaitScrub(manager, started.started(), unchecked));
  call.Report(Json::Object({{"finished", true},
                            {"repaired", scrub.repaired_blocks()},
                            {"lost", scrub.lost_blocks()}}),
              fmt::format("The scrub has finished: {} blocks repaired, {} lost.",
                          scrub.repaired_blocks(), scrub.lost_blocks()));
  if (scrub.lost_blocks() == 0 && unchecked.empty()) return {};
  if (scrub.lost_blocks() == 0) {
    return Error(
        ErrorCode::kUnavailable,
        fmt::format(
            "some replicas were not checked: {}; see 'ark status', and scrub again when it is ok",
            unchecked));
  }
  return Error(
      ErrorCode::kCorrupt,
      fmt::format(
          "{} blocks have no intact copy; restore the volumes whose reads fail with 'ark restore'",
          scrub.lost_blocks()));
}

Status Limit(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  v1::UpdateVolumesRequest request;
  v1::VolumeChange& change = *request.add_changes();
  change.set_name(name);
  if (call.Has("--iops")) {
    ARK_ASSIGN(const std::uint64_t iops, call.Number("--iops", 0, UINT32_MAX));
    change.set_iops_limit(iops);
  }
  if (call.Has("--bandwidth")) {
    ARK_ASSIGN(const std::uint64_t rate, call.Rate("--bandwidth"));
    change.set_bytes_per_second_limit(rate);
  }
  ManagerClient manager(call.ark_dir());
  if (call.Has("--iops") || call.Has("--bandwidth"))
    ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  const std::uint64_t iops = found.volume().iops_limit();
  const std::uint64_t rate = found.volume().bytes_per_second_limit();
  call.Report(Json::Object({{"name", name}, {"iops", iops}, {"bandwidth", rate}}),
              fmt::format("{}: {} IOPS, {}", name, iops == 0 ? "unlimited" : std::to_string(iops),
                          rate == 0 ? "unlimited bandwidth" : FormatRate(rate)));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"rebalance status", "Show the data that is moving, with an ETA", ShowRebalance},
      {"rebalance plan",
       "Show what would move, changing nothing",
       PlanRebalance,
       {RepeatedOption("--drain", "DEVICE", "As if this device were draining")}},
      {"rebalance pause", "Stop moving data, unless only one copy is left", SetPaused<true>},
      {"rebalance resume", "Go on moving data", SetPaused<false>},
      {"scrub",
       "Check every replica, and mend from the others",
       Scrub,
       {Flag("--wait", "Until it has finished, and report what it found")}},
      {"limit",
       "Show or change a volume's IO limits, live",
       Limit,
       {Argument("NAME", "The volume"),
        Option("--iops", "N", "Requests per second; 0 for no limit"),
        Option("--bandwidth", "RATE", "Bytes per second; 0 for no limit")}},
      {"cluster set",
       "Show or change the cluster's settings",
       ChangeSettings,
       {Option("--latency-limit", "DURATION",
               "The p99 that guests may see during repair, such as 2ms; or auto"),
        Option("--out-after", "DURATION",
               "How long a device may be down before it is rebuilt elsewhere"),
        Option("--scrub-every", "DURATION", "Such as 7d; or never")}}};
});

}  // namespace
}  // namespace ark
