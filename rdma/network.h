#pragma once

#include <memory>
#include <string>

#include "base/network.h"
#include "base/reactor.h"

namespace ark {

// RDMA through one of this host's network interfaces. What the host lacks for that shows only in
// the failure of each connection, so it may be mended meanwhile. Listen() takes ":PORT", and
// supplies the interface's address.
std::unique_ptr<Network> MakeRdmaNetwork(Reactor& reactor, std::string interface);

// All its connections and listeners fail for this reason.
std::unique_ptr<Network> MakeFailingNetwork(Loop& loop, Error why);

}  // namespace ark
