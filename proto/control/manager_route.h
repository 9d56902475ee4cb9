#pragma once

#include <functional>
#include <memory>
#include <string>

#include "proto/control/rpc.h"

namespace ark {

// From now on, each ManagerClient that would read cluster.json makes its calls over the channel
// that `open` gives at the first of them. `how` is a clause for errors. Call it before any thread.
void RouteManagerCalls(std::string how, std::function<Result<std::shared_ptr<RpcChannel>>()> open);

}  // namespace ark
