#pragma once

#include <string_view>
#include <vector>

#include "cli/command.h"
#include "cli/session.h"
#include "proto/history/point.h"

namespace ark {

// The parameter POINT, which must say when.
Result<PointName> GivenPastPoint(Invocation& call);

// One moment of a volume, or of all disks of a group.
struct Instant {
  bool group = false;
  std::vector<PointDescriptor> disks{};  // At least one, by name.
};

// A group whose disks have all been removed still counts.
Result<Instant> ResolveInstant(const Invocation& call, Session& session, const PointName& wanted);

}  // namespace ark
