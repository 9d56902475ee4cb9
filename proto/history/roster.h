#pragma once

// Which disks a group's name stands for, worked out from the volumes that there are and were.

#include <memory>
#include <string>
#include <vector>

#include "proto/history/store_api.h"

namespace ark {

struct Survey;

struct Roster {
  // By name. Those that were removed count only if all were. None if the name is no group's, or if
  // a volume has had it since.
  std::vector<std::string> disks{};
  // The other disks that were removed from it, each `created` before its first revert.
  std::vector<VolumeFacts> former{};
  // One of `disks` whose name has since gone to a volume outside the group.
  std::string reused{};
};

// `volumes` has the older cluster first, and of one name the older volume.
Roster RosterOf(const std::string& group, const std::vector<VolumeFacts>& volumes);

// Commands reach a group's disks by name, so they must not go on if one is `reused`.
Status CheckNotReused(const std::string& group, const Roster& roster);

// Every volume that these stores know, oldest first.
std::vector<VolumeFacts> FactsIn(const Survey& survey);
Result<std::vector<VolumeFacts>> StoredVolumes(
    const std::vector<std::shared_ptr<StoreApi>>& stores);

}  // namespace ark
