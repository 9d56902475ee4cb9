#pragma once

// The one place that knows which kinds of pool there are.

#include <memory>

#include "base/reactor.h"
#include "client/backend.h"
#include "client/chunk/cluster_client.h"

namespace ark {

// It is cheap. If this program cannot use the pool, everything that is asked of the backend and of
// its devices fails, and says why. `cluster` outlives them. Without `ask`, they use the host's
// credentials.
std::unique_ptr<Backend> BackendOf(Reactor& reactor, ClusterClient& cluster, PoolId pool,
                                   AskAccess ask = {});

}  // namespace ark
