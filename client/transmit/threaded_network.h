#pragma once

#include <memory>
#include <span>

#include "base/network.h"
#include "base/reactor.h"

namespace ark {

// A TCP network whose sockets are served by `threads` threads of its own, pinned to `cpus` in turn
// if there are any. It cannot listen, and outlives its streams.
//
// Only the system calls move. Numbering, ordering and retrying writes, and the tee, stay on the
// reactor's thread, and so does every Buffer. A connection has one thread for life, and a server
// has one connection, so the servers see exactly what they would without threads.
Result<std::unique_ptr<Network>> StartThreadedNetwork(Reactor& reactor, unsigned threads,
                                                      std::span<const unsigned> cpus);

}  // namespace ark
