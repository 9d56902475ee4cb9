#pragma once

#include "cli/command.h"

namespace ark {

// `ark restore POINT --local FILE`. Reads the parameters --local, --wait and --bwlimit.
Status RestoreToLocalDisk(Invocation& call, const PointName& point);

}  // namespace ark
