#pragma once

#include <set>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/session.h"
#include "proto/history/point.h"

namespace ark {

// The disks of a group, even if all have been removed. None if `name` is no group.
Result<std::set<std::string>> MembersOf(ManagerClient& manager, const std::string& name);

// For a command that takes one disk: `failure`, unless its cause is that `name` is a group.
Error ExplainIfGroup(ManagerClient& manager, const std::string& name, const Error& failure);

// The parameter POINT, which must say when.
Result<PointName> GivenPastPoint(Invocation& call);

// One moment of a volume, or of all disks of a group.
struct Instant {
  bool group = false;
  std::vector<PointDescriptor> disks{};  // At least one, by name.
  std::set<std::string> removed{};       // Those of them that the group has lost since.
};

Result<Instant> ResolveInstant(const Invocation& call, Session& session, const PointName& wanted);

}  // namespace ark
