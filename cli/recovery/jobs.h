#pragma once

#include <string>

#include "proto/control/manager_client.h"

namespace ark {

// Shows the progress of a volume's fill, and returns when it is over. It fails when the fill cannot
// go on or at Ctrl-C, neither of which ends the fill.
Status AwaitFill(const std::string& ark_dir, ManagerClient& manager, const std::string& name);

}  // namespace ark
