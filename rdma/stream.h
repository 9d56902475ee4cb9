#pragma once

// A byte stream over one reliable RDMA connection.
//
// Invariant: a message with data is sent only for a credit, and a credit is returned only once the
// receiver has taken that message's bytes. So a reader that pauses stops its peer, and the device
// never finds the other end without a slot.

#include <sys/socket.h>

#include <memory>

#include "base/network.h"
#include "rdma/events.h"

namespace ark::rdma {

// It connects from `local`, which picks the device.
std::unique_ptr<Stream> ConnectStream(std::shared_ptr<Events> events, sockaddr_storage local,
                                      sockaddr_storage remote);
// Answers a request, and tells the caller why if it cannot. The stream keeps `place` while it
// lives.
Result<std::unique_ptr<Stream>> AcceptStream(std::shared_ptr<Events> events,
                                             const Events::Event& request,
                                             Result<std::shared_ptr<const void>> place);

}  // namespace ark::rdma
