#pragma once

#include "base/daemon.h"
#include "base/flags/daemon_flags.h"

namespace ark {

inline void AddMetricsFlags(CLI::App& app, MetricsOptions& metrics) {
  AddAddress(app, "--metrics-listen", metrics.listen,
             "Serve Prometheus metrics here, with TLS unless on loopback; port 0 picks one");
  app.add_option("--metrics-target-file", metrics.target_file,
                 "Write that address to this file, for Prometheus's file_sd_configs")
      ->type_name("FILE");
}

// The options that every daemon has, for StartMonitoring().
inline void AddMonitoringFlags(CLI::App& app, Monitoring& monitoring) {
  AddMetricsFlags(app, monitoring.metrics);
  app.add_option("--log-format", monitoring.log_format, "Lines of text, or of JSON")
      ->check(CLI::IsMember({"text", "json"}));
}

}  // namespace ark
