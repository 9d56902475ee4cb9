// ark create, ls, info, resize, rm

#include <fmt/core.h>

#include "base/tcp.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "client/backends/backends.h"
#include "proto/agent/history_control.h"
#include "proto/history/history.h"

namespace ark {
namespace {

// `ark info` still answers, without this figure, when some of the chunk servers do not.
constexpr Duration kAllocationLimit = 4s;

WallTime CreationTime(const v1::VolumeRecord& volume) {
  return std::chrono::ceil<std::chrono::microseconds>(WallTime(Duration(volume.created_ns())));
}

std::string RoughCreationTime(const v1::VolumeRecord& volume) {
  return FormatTime(std::chrono::floor<std::chrono::seconds>(CreationTime(volume)));
}

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json Describe(const v1::VolumeRecord& volume) {
  return Json::Object({{"name", volume.name()},
                       {"id", fmt::format("{:016x}", volume.id())},
                       {"size", volume.size()},
                       {"pool", volume.pool()},
                       {"created", CreationTime(volume)},
                       {"group", TextOrNull(volume.group())},
                       {"writer", TextOrNull(volume.holder().agent())}});
}

Status Create(Invocation& call) {
  v1::CreateVolumeRequest request;
  ARK_ASSIGN(*request.mutable_name(), call.Name("NAME"));
  ARK_ASSIGN(const std::uint64_t size, call.VolumeSize("SIZE"));
  request.set_size(size);
  request.set_pool(call.Text("--pool"));
  ARK_ASSIGN(const v1::VolumeRecord volume,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kCreateVolume, request));
  call.Report(Describe(volume), fmt::format("Created {0} ({1}). In QEMU it is ark://{0}",
                                            volume.name(), FormatSize(size)));
  return {};
}

Status ListVolumes(Invocation& call) {
  v1::ListVolumesRequest request;
  request.set_include_removed(call.Has("--all"));
  ARK_ASSIGN(const v1::VolumeList list,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kListVolumes, request));
  Json json = Json::Array();
  Table table{{"NAME", "SIZE", "POOL", "STATE", "CREATED"}};
  for (const v1::VolumeRecord& volume : list.volumes()) {
    Json entry = Describe(volume);
    std::string state = volume.has_holder() ? "in use" : "idle";
    if (volume.removed_ns() != 0) {
      entry.Set("removed", WallTime(Duration(volume.removed_ns())));
      state = "removed";
    }
    json.Push(entry);
    table.push_back({volume.name(), FormatSize(volume.size()), volume.pool(), state,
                     RoughCreationTime(volume)});
  }
  call.Report(json, FormatListing(table));
  return {};
}

// Straight from the pool, so that it works without the agent.
Result<std::uint64_t> MeasureAllocation(const v1::VolumeAndMap& found) {
  ARK_ASSIGN(ClusterMap map, DecodeMap(found.map()));
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  TcpNetwork network(*reactor);
  ClusterClient cluster(*reactor, network, std::move(map));
  const VolumeId id(found.volume().id());
  const auto device = BackendOf(*reactor, cluster, PoolOf(id))
                          ->Open({.volume = id, .size = found.volume().size(), .guest = false});
  return RunTask(*reactor, device->AllocatedBytes(), kAllocationLimit);
}

// While a volume is filled from its parent, whoever does the filling reports to the manager.
std::optional<double> RestoreProgress(ManagerClient& manager, const v1::VolumeRecord& volume) {
  if (!volume.has_parent() || !volume.parent().fill() || volume.parent().filled())
    return std::nullopt;
  if (const auto status = manager.Call(manager_rpc::kGetStatus, {})) {
    for (const v1::RestoreReport& report : status->restores()) {
      if (report.volume() != volume.id() || report.total_bytes() == 0) continue;
      return static_cast<double>(report.done_bytes()) / static_cast<double>(report.total_bytes());
    }
  }
  return 0;
}

// From the stores that are up, so that a dead one costs no wait.
Result<Timeline> MeasureHistory(const v1::VolumeAndMap& found) {
  std::vector<std::string> addresses;
  for (const v1::StoreRecord& store : found.stores()) {
    if (store.up()) addresses.push_back(store.rpc_address());
  }
  return HistoryClient::Connect(addresses).GetTimeline(found.volume().name(), std::nullopt);
}

Status Info(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  const v1::VolumeRecord& volume = found.volume();
  const Result<std::uint64_t> allocated = MeasureAllocation(found);
  ProtectionReport protection{.state = Protection::kOff};
  if (volume.protect()) {
    auto asked = QueryProtection(call.ark_dir(), name);
    protection = asked ? *asked : ProtectionReport{.reason = asked.error().message()};
  }
  const std::optional<double> restore_progress = RestoreProgress(manager, volume);
  const Result<Timeline> history = MeasureHistory(found);
  if (protection.state == Protection::kStalled && protection.lag_seconds == 0) {
    // The agent has not said. Without the stores either, no point is known since the creation.
    const WallTime newest = history ? history->newest : WallTime(Duration(volume.created_ns()));
    protection.lag_seconds =
        std::max(0.0, std::chrono::duration<double>(SystemClock().WallNow() - newest).count());
  }

  Json json = Describe(volume);
  json.Set("allocated", allocated ? Json(*allocated) : Json());
  json.Set("protection", NameOf(protection.state));
  json.Set("protection_reason", TextOrNull(protection.reason));
  json.Set("lag_seconds", protection.lag_seconds);
  json.Set("restore_progress", restore_progress);
  json.Set("history_bytes", history ? Json(history->stored_bytes) : Json());
  json.Set("stores_full_in_seconds", history ? Json(history->full_in) : Json());

  std::string state(NameOf(protection.state));
  if (protection.lag_seconds > 0) state += fmt::format(", {:.1f} s behind", protection.lag_seconds);
  if (!protection.reason.empty()) state += fmt::format(" ({})", protection.reason);
  Table table{{"Name:", name},
              {"Size:", fmt::format("{} ({} bytes)", FormatSize(volume.size()), volume.size())},
              {"Allocated:",
               allocated ? FormatSize(*allocated) : "unknown: " + allocated.error().message()},
              {"Pool:", volume.pool()},
              {"Created:", RoughCreationTime(volume)},
              {"Writer:", volume.has_holder() ? "through " + volume.holder().agent() : "none"},
              {"Protection:", state}};
  if (history) {
    std::string space = FormatSize(history->stored_bytes) + " in each copy";
    if (history->full_in) {
      space += "; at this rate a store is full in " + FormatRoughDuration(*history->full_in);
    }
    table.push_back({"History:", space});
  }
  if (!volume.group().empty()) table.push_back({"Group:", volume.group()});
  if (restore_progress)
    table.push_back({"Restored:", fmt::format("{:.0f}%", *restore_progress * 100)});
  call.Report(json, FormatTable(table));
  return {};
}

Status Resize(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const std::uint64_t size, call.VolumeSize("SIZE"));
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(session->manager(), name));
  const std::uint64_t old_size = found.volume().size();
  if (size < old_size) {
    ARK_TRY(call.Confirm(fmt::format("shrinking volume '{}' from {} to {} destroys its last {}",
                                     name, FormatSize(old_size), FormatSize(size),
                                     FormatSize(old_size - size))));
  }
  const Status resized = session->Change(name, [&](Volume& volume) -> Status {
    if (volume.size() > std::max(size, old_size)) {
      return Error(ErrorCode::kStale, "it has just grown; look at 'ark info' and try again");
    }
    return RunTask(session->reactor(), volume.Resize(size));
  });
  if (resized.Is(ErrorCode::kBusy)) {
    return Error(
        ErrorCode::kBusy,
        fmt::format("cannot resize: {}. A running guest's disk is resized through QEMU, with "
                    "'virsh blockresize' or block_resize",
                    resized.error().message()));
  }
  if (!resized) return resized.error().While(fmt::format("cannot resize volume '{}'", name));
  call.Report(
      Json::Object({{"name", name}, {"size", size}, {"old_size", old_size}}),
      fmt::format("Resized {} from {} to {}.", name, FormatSize(old_size), FormatSize(size)));
  return {};
}

Status Remove(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(manager, name));
  const v1::VolumeRecord& volume = found.volume();
  ARK_TRY(call.Confirm(fmt::format("removing volume '{}' ({}) destroys its live data{}", name,
                                   FormatSize(volume.size()),
                                   volume.protect() ? "" : ", and its protection is off")));
  // By id: the name may have passed to another volume while the user was thinking.
  v1::RemoveVolumeRequest request;
  request.set_id(volume.id());
  ARK_TRY(manager.Call(manager_rpc::kRemoveVolume, request));
  call.Report(
      Json::Object({{"name", name}, {"removed", true}}),
      fmt::format(
          fmt::runtime(
              volume.protect()
                  ? "Removed {0}. Its history stays until it expires: see 'ark timeline {0}'."
                  : "Removed {0}."),
          name));
  return {};
}

const CommandFamily kFamily(Section::kVolumes, [] {
  const Parameter name = Argument("NAME", "The volume");
  const Parameter size =
      Argument("SIZE", "Such as 10G or 1.5T: a multiple of 512 bytes, up to 64T");
  return std::vector<Command>{
      {"create",
       "Create a thin volume",
       Create,
       {name, size, Option("--pool", "POOL", "Where it lives; by default the oldest pool")}},
      {"ls", "List the volumes", ListVolumes, {Flag("--all", "Removed ones too")}},
      {"info", "Show a volume's size, allocation and protection", Info, {name}},
      {"resize", "Grow or shrink a volume that is not in use", Resize, {name, size}},
      {"rm", "Remove a volume; its history stays until it expires", Remove, {name}}};
});

}  // namespace
}  // namespace ark
