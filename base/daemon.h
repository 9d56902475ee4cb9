#pragma once

#include <string>

#include "base/metrics/metrics.h"
#include "base/result.h"

namespace ark {

// First in every daemon's main(), before any thread: logs to stderr (ARK_LOG=debug for more),
// ignores SIGPIPE, raises the descriptor limit, and holds SIGTERM and SIGINT back for
// WaitForTermination().
void InitDaemon(const std::string& name);
void WaitForTermination();

struct Monitoring {
  MetricsOptions metrics{};
  std::string log_format{};  // "text" or "json". If empty, $ARK_LOG_FORMAT or else text.
};

// Next, still before any thread. `name` is what the cluster calls this daemon, if anything.
Status StartMonitoring(const Monitoring& monitoring, const std::string& program, std::string name);

}  // namespace ark
