#include "cli/recovery/instant.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/codec.h"
#include "proto/agent/socket.h"
#include "proto/history/cluster_history.h"

namespace ark {
namespace {

constexpr Duration kResolveLimit = 15s;

Result<PointDescriptor> Ask(const Invocation& call, Reactor& reactor, const PointName& point) {
  ARK_ASSIGN(const std::string reply,
             RunTask(reactor, AskAgent(reactor, call.ark_dir(), AgentOp::kOpenPoint,
                                       FormatPoint(point), kResolveLimit)));
  return DecodePoint(AsBytes(reply));
}

}  // namespace

Result<std::set<std::string>> MembersOf(ManagerClient& manager, const std::string& name) {
  std::set<std::string> live;
  std::set<std::string> removed;
  const auto found = FindVolume(manager, name);
  if (found) return live;
  if (!found.Is(ErrorCode::kNotFound)) return found.error();
  v1::ListVolumesRequest request;
  request.set_include_removed(true);
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, request));
  for (const v1::VolumeRecord& volume : list.volumes()) {
    if (volume.group() == name) (volume.removed_ns() == 0 ? live : removed).insert(volume.name());
  }
  if (live.empty() && removed.empty()) {
    // An adopted store may know it. If none answers, whatever is asked next says so.
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, ""));
    const auto stored = history.client.MembersOf(name);
    if (stored) removed.insert(stored->begin(), stored->end());
  }
  return live.empty() ? removed : live;
}

Error ExplainIfGroup(ManagerClient& manager, const std::string& name, const Error& failure) {
  if (failure.code() != ErrorCode::kNotFound) return failure;
  const auto members = MembersOf(manager, name);
  if (!members || members->empty()) return failure;
  return {ErrorCode::kInvalid,
          fmt::format("'{}' is a group, and a file holds one disk; name each of {} with the same "
                      "time or snapshot",
                      name, fmt::join(*members, ", "))};
}

Result<PointName> GivenPastPoint(Invocation& call) {
  ARK_ASSIGN(PointName name, call.Point("POINT"));
  if (name.kind != PointName::Kind::kLive) return name;
  return call.WrongUsage(
      fmt::format("'{0}' is no point; say when, as in {0}@latest or {0}@14:03:07 "
                  "('ark timeline {0}' shows what there is)",
                  name.volume));
}

Result<Instant> ResolveInstant(const Invocation& call, Session& session, const PointName& wanted) {
  ARK_ASSIGN(std::set<std::string> members, MembersOf(session.manager(), wanted.volume));
  Instant instant{.group = !members.empty()};
  if (!instant.group) members.insert(wanted.volume);
  WallTime earliest = WallTime::max();
  for (const std::string& member : members) {
    PointName point = wanted;
    point.volume = member;
    ARK_ASSIGN(instant.disks.emplace_back(), Ask(call, session.reactor(), point));
    earliest = std::min(earliest, instant.disks.back().time);
  }
  // Each disk has a latest point of its own, and the group's is the earliest of them.
  for (PointDescriptor& disk : instant.disks) {
    if (disk.time == earliest || wanted.kind == PointName::Kind::kTime) continue;
    if (wanted.kind == PointName::Kind::kSnapshot) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("the disks of '{0}' each have a snapshot '{1}', but of different "
                               "moments; see 'ark snapshot ls {0}'",
                               wanted.volume, wanted.snapshot));
    }
    const PointName point{.volume = disk.name, .kind = PointName::Kind::kTime, .time = earliest};
    ARK_ASSIGN(disk, Ask(call, session.reactor(), point));
  }
  return instant;
}

}  // namespace ark
