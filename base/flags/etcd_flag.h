#pragma once

#include "base/flags/daemon_flags.h"

namespace ark {

// --etcd. Its addresses may begin with https://, which stays.
CLI::Option* AddEtcdAddresses(CLI::App& app, std::vector<std::string>& target);

}  // namespace ark
