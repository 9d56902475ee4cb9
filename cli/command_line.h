#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/flags/manual.h"
#include "cli/command.h"

namespace ark {

using CommandList = std::vector<std::pair<Section, Command>>;

struct CommandLine {
  // Null when the user asked only for `help`, which is also how the version is answered.
  const Command* command = nullptr;
  Invocation::Values values{};
  std::string help{};
};

// `words` leaves out the program's name. Every failure is wrong usage.
Result<CommandLine> ParseCommandLine(const CommandList& commands, std::vector<std::string> words);

// For the manual page and the shells.
Manual DescribeCommands(const CommandList& commands);

}  // namespace ark
