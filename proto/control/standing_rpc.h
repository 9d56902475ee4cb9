#pragma once

// For the connections to a manager and to etcd, which carry a trickle of small messages for ever.
// They do without gRPC's probing for bandwidth, whose pings cost an idle cluster more than the
// heartbeats themselves.

#include <memory>
#include <string>

#include "proto/control/rpc.h"

namespace ark {

std::shared_ptr<RpcChannel> StandingChannelTo(const std::string& address);
std::unique_ptr<RpcServer> CreateStandingServer();

}  // namespace ark
