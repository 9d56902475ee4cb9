#pragma once

// Volumes in a pool of a Ceph cluster; see docs/ceph.md.

#include <memory>
#include <string>

#include "base/reactor.h"
#include "client/backend.h"
#include "client/rados/format.h"

namespace ark {

// Without `ask`, it uses the host's key.
Result<std::unique_ptr<Backend>> OpenRadosBackend(Reactor& reactor, ClusterId cluster,
                                                  ceph::Locator locator, std::uint64_t shard_bytes,
                                                  AskAccess ask);

// Completes a locator that has only the names, and checks that the pool will do.
Task<Result<ceph::Locator>> FindCephPool(Reactor& reactor, ceph::Locator named, Duration limit);

}  // namespace ark
