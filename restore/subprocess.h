#pragma once

#include <string>
#include <vector>

#include "base/result.h"

namespace ark {

struct ProgramOutput {
  int wait_status = 0;
  std::string out{};
  std::string err{};

  bool ExitedWith(int code) const;
  // What it wrote to stderr, cut to a few lines, or else how it ended.
  std::string Complaint() const;
};

// Runs a program from PATH, with no shell and no input, and waits for it. It is an error only if
// the program cannot be started.
Result<ProgramOutput> RunProgram(std::vector<std::string> words);

// "exited with status 1", or "died of SIGKILL".
std::string DescribeExit(int wait_status);

// For exec. The pointers are into `words`.
std::vector<char*> NullTerminated(std::vector<std::string>& words);

}  // namespace ark
