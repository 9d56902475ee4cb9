#include "cli/recovery/instant.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/codec.h"
#include "cli/history/groups.h"
#include "proto/agent/socket.h"

namespace ark {
namespace {

constexpr Duration kResolveLimit = 15s;

Result<PointDescriptor> Ask(const Invocation& call, Reactor& reactor, const PointName& point) {
  ARK_ASSIGN(const std::string reply,
             RunTask(reactor, AskAgent(reactor, call.ark_dir(), AgentOp::kOpenPoint,
                                       FormatPoint(point), kResolveLimit)));
  return DecodePoint(AsBytes(reply));
}

// Adds the disks that the group had at the instant, and that have been removed since. One that no
// longer has the point must not bar the way to the others.
Status AddFormerDisks(const Invocation& call, Reactor& reactor, const Roster& roster,
                      PointName point, Instant& instant) {
  const WallTime time = instant.disks.front().time;
  if (point.kind != PointName::Kind::kSnapshot)
    point = {.kind = PointName::Kind::kTime, .time = time};
  for (const VolumeFacts& disk : roster.former) {
    if (time < disk.created || time > disk.removed || instant.removed.contains(disk.name)) continue;
    point.volume = disk.name;
    Result<PointDescriptor> found = Ask(call, reactor, point);
    if (!found && !found.Is(ErrorCode::kNotFound) && !found.Is(ErrorCode::kOutOfRange)) {
      return found.error();
    }
    if (found && found->time == time) {
      instant.disks.push_back(std::move(*found));
      instant.removed.insert(disk.name);
    } else {
      Note(fmt::format("warning: the group's removed disk '{}' is left out: {}", disk.name,
                       found ? "its snapshot is of another moment" : found.error().message()));
    }
  }
  std::ranges::sort(instant.disks, {}, &PointDescriptor::name);
  return {};
}

}  // namespace

Result<std::set<std::string>> MembersOf(ManagerClient& manager, const std::string& name) {
  ARK_ASSIGN(const Roster roster, FindGroup(manager, name));
  return std::set<std::string>(roster.disks.begin(), roster.disks.end());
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
  ARK_ASSIGN(Roster roster, FindGroup(session.manager(), wanted.volume));
  Instant instant{.group = !roster.disks.empty()};
  if (!instant.group) roster.disks.push_back(wanted.volume);
  for (const std::string& member : roster.disks) {
    PointName point = wanted;
    point.volume = member;
    ARK_ASSIGN(instant.disks.emplace_back(), Ask(call, session.reactor(), point));
  }
  const auto [first, last] = std::ranges::minmax_element(instant.disks, {}, &PointDescriptor::time);
  const WallTime earliest = first->time;
  if (earliest != last->time && wanted.kind != PointName::Kind::kTime) {
    if (wanted.kind == PointName::Kind::kSnapshot) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("the disks of '{0}' each have a snapshot '{1}', but of different "
                               "moments; see 'ark snapshot ls {0}'",
                               wanted.volume, wanted.snapshot));
    }
    // Each disk has a latest point of its own, and the group's is the earliest of them. That disk
    // is asked again too: it may be the only one to know that the clock showed the time twice.
    for (PointDescriptor& disk : instant.disks) {
      const PointName point{.volume = disk.name, .kind = PointName::Kind::kTime, .time = earliest};
      ARK_ASSIGN(disk, Ask(call, session.reactor(), point));
    }
  }
  ARK_TRY(AddFormerDisks(call, session.reactor(), roster, wanted, instant));
  return instant;
}

}  // namespace ark
