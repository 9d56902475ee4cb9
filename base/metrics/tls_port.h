#pragma once

// A metrics port off loopback: HTTP under mutual TLS, for the cluster's members.

#include <functional>
#include <string>

#include "base/result.h"

namespace ark {

// Before ServeMetrics(). The file is read for each connection, so renewals and revocations count at
// once.
void SetMetricsCredential(std::string path);

// Serves `page` at /metrics until the process ends. Returns the address, with the chosen port.
Result<std::string> ServeOverTls(const std::string& address, std::function<std::string()> page);

}  // namespace ark
