#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/history/history.h"

namespace ark {

class ManagerClient;

// Each group's disks.
Result<std::map<std::string, std::vector<std::string>>> ListGroups(ManagerClient& manager);
// A group's disks, or else the name itself, which may be that of a removed volume.
Result<std::vector<std::string>> DisksOf(ManagerClient& manager, const std::string& name);

}  // namespace ark
