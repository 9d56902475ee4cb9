#pragma once

#include <string>
#include <vector>

#include "base/result.h"

namespace ark {

// Runs a program from PATH on the user's terminal, and returns its wait status. Its standard output
// goes to stderr, since stdout is for the command's answer. `variables` are NAME=VALUE, and replace
// ours. A caught signal ends the program.
Result<int> RunInForeground(std::vector<std::string> words, std::vector<std::string> variables);

}  // namespace ark
