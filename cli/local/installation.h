#pragma once

// Finds Ark's other files relative to the running `ark`, installed or in a build folder, so that
// neither PATH nor the checkout matters and versions are never mixed.

#include <string>

#include "base/result.h"

namespace ark {

// One of Ark's programs, or etcd, nbdkit or qemu-storage-daemon, which come from PATH.
Result<std::string> FindDaemonProgram(const std::string& program);
// A file of lib/ark, such as "ark-qemu.so" or "ark-fio.so".
Result<std::string> FindPreload(const std::string& library);
// A file of share/ark/monitoring.
Result<std::string> FindMonitoringFile(const std::string& file);

}  // namespace ark
