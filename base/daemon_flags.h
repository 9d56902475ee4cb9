#pragma once

#include <CLI/CLI.hpp>

#include "base/daemon.h"

namespace ark {

// The options that every daemon has, for StartMonitoring().
inline void AddMonitoringFlags(CLI::App& app, Monitoring& monitoring) {
  app.add_option("--metrics-listen", monitoring.metrics.listen,
                 "Serve Prometheus metrics here, to anyone who can connect; port 0 picks one")
      ->type_name("HOST:PORT");
  app.add_option("--metrics-target-file", monitoring.metrics.target_file,
                 "Write that address to this file, for Prometheus's file_sd_configs")
      ->type_name("FILE");
  app.add_option("--log-format", monitoring.log_format, "Lines of text, or of JSON")
      ->check(CLI::IsMember({"text", "json"}));
}

}  // namespace ark
