#pragma once

#include <string>
#include <vector>

#include "base/result.h"
#include "cli/local/daemon.h"

namespace ark {

// Starts those of the daemons that are dead, and returns their names once all have joined and, if
// they are the `whole_cluster`, it serves. If one cannot start, the others are left running. The
// caller holds the folder's lock.
Result<std::vector<std::string>> BringUp(const std::string& ark_dir,
                                         const std::vector<Daemon>& daemons, bool whole_cluster);

// Stops every daemon before those that it uses, and returns the names of those that were alive.
Result<std::vector<std::string>> BringDown(const std::vector<Daemon>& daemons);

}  // namespace ark
