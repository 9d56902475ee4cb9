#pragma once

#include <string>

namespace ark {

// First in every daemon's main(), before any thread: logs to stderr (ARK_LOG=debug for more),
// ignores SIGPIPE, raises the descriptor limit, and holds SIGTERM and SIGINT back for
// WaitForTermination().
void InitDaemon(const std::string& name);
void WaitForTermination();

}  // namespace ark
