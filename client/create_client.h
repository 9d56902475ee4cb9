#pragma once

#include "base/network.h"
#include "client/volume.h"

namespace ark {

// Like Client::Create(), but volumes and points reach their servers through `network`.
std::unique_ptr<Client> CreateClient(Reactor& reactor, const std::string& ark_dir,
                                     std::unique_ptr<Network> network);

}  // namespace ark
