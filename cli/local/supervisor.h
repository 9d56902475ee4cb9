#pragma once

#include <string>
#include <vector>

#include "base/result.h"
#include "cli/local/daemon.h"

namespace ark {

// Starts those of the daemons that are dead, and returns their names once the cluster serves. If
// one cannot start, the others are left running. The caller keeps other `ark up` and `down` out.
Result<std::vector<std::string>> BringUp(const std::string& ark_dir,
                                         const std::vector<Daemon>& daemons);

// Stops every daemon before those that it uses, and returns the names of those that were alive.
Result<std::vector<std::string>> BringDown(const std::string& ark_dir,
                                           const std::vector<Daemon>& daemons);

}  // namespace ark
