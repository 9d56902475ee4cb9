#pragma once

#include <string>
#include <vector>

#include "cli/command.h"

namespace ark {

// `ark verify --against-live`: compares the newest point of each volume with its disk, whose guest
// may go on writing. The empty name stands for every protected volume.
Status VerifyAgainstLive(Invocation& call, std::vector<std::string> names);

}  // namespace ark
