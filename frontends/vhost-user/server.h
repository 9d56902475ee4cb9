#pragma once

// Serves one volume or point to one guest at a time; see docs/vhost-user.md.
//
// A guest that reconnects believes that the volume is as it left it. So a claim with its tenure is
// durable before it hears from a daemon, and later daemons for that process take the volume only if
// nobody else has had it since.

#include <sys/types.h>

#include <optional>
#include <string>

#include "frontends/vhost-user/backend.h"

namespace ark::vhost {

// Until SIGTERM or SIGINT, which every thread must be holding back.
Status Serve(const Export& served);

// The process that serves the name, if any.
Result<std::optional<pid_t>> FindServer(const std::string& ark_dir, const std::string& name);

}  // namespace ark::vhost
