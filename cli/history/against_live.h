#pragma once

#include <string>

#include "cli/command.h"

namespace ark {

// `ark verify --against-live`: compares the newest point of `name`, or of every protected volume if
// that is empty, with the disk. The guest may go on writing.
Status VerifyAgainstLive(Invocation& call, const std::string& name);

}  // namespace ark
