#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/history/history.h"
#include "proto/history/roster.h"

namespace ark {

class ManagerClient;

// Each group's disks.
Result<std::map<std::string, std::vector<std::string>>> ListGroups(ManagerClient& manager);
// From the manager's records and the stores', so it may have been removed or lost. It has no disks
// if `name` is no group. Fails if the name of one of its disks has gone to another volume.
Result<Roster> FindGroup(ManagerClient& manager, const std::string& name);
// A group's disks, or else the name itself, which may be that of a removed volume. A group that the
// manager does not have may still be in the stores.
Result<std::vector<std::string>> DisksOf(ManagerClient& manager, const std::string& name);
Result<std::vector<std::string>> DisksOf(const HistoryClient& stores, const std::string& name);
// A query carries the volumes' new records to the stores at once; otherwise they learn shortly.
void TellStores(ManagerClient& manager, const std::vector<std::string>& disks);

}  // namespace ark
