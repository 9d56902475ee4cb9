#pragma once

#include <string>
#include <vector>

#include "cli/local/daemon.h"

namespace ark {

// Gives a one-machine cluster the credentials that it lacks, and makes this process use them.
// Requires the folder's lock.
Status EnsureOwnAuthority(const std::string& ark_dir, const std::vector<Daemon>& daemons);

}  // namespace ark
