#pragma once

#include <string>
#include <vector>

#include "proto/control/roles.h"

namespace ark {

// KeepCredential(), and with that credential TLS on a metrics port off loopback, and a metric of
// its expiry. It comes between InitDaemon() and StartMonitoring(). An empty `audit_folder` keeps no
// file.
Status SecureDaemon(const std::string& ark_dir, Role role, const std::vector<std::string>& managers,
                    const std::string& audit_folder = "");

}  // namespace ark
