#pragma once

#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace ark {

// The socket behind TcpNetwork::Connect(): non-blocking, and perhaps still connecting.
Result<Fd> DialTcp(const std::string& address);

}  // namespace ark
