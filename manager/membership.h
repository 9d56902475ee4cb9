#pragma once

// Who is in each group: the rules that replication relies on, as pure functions.

#include <map>
#include <vector>

#include "base/clock.h"
#include "proto/cluster_map.h"

namespace ark {

// Bounds the copies that one server sends or receives at once.
inline constexpr int kJoinsPerServerMax = 8;

struct ServerView {
  bool up = false;
  bool settled = false;  // By the last report of its current incarnation.
  bool out = false;      // Nobody waits for it: down for long, or removed.
  bool lost = false;     // Not expected back: failed, overwritten or removed.
  BootTime heard{};      // When that report came.
  BootTime down_since{};
  bool gone =
      false;  // Overwritten or removed. A device that merely failed may yet come back whole.
  bool resting = false;  // Its host is in maintenance.
};

struct Evidence {
  std::map<ServerId, ServerView> servers{};  // Every server of the map.
  // From each group's primary, about the group's current epoch.
  std::map<GroupKey, std::vector<ServerId>> caught_up{};
};

// Moves each group as far towards its target as is safe, and raises the epochs of those that
// change, once.
void AdvanceMembership(ClusterMap& map, const Evidence& evidence);

// Raises the epoch of every group that has one of these servers as a member.
void NoteRestart(ClusterMap& map, const std::vector<ServerId>& servers);

// Doubles the pool's groups. No pair of index and epoch is ever used twice.
void Split(Pool& pool);

}  // namespace ark
