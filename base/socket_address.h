#pragma once

#include <sys/socket.h>

#include <string>

#include "base/result.h"

namespace ark {

// Of an address as Network takes them.
Result<sockaddr_storage> ParseSocketAddress(const std::string& address);

}  // namespace ark
