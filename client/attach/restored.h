#pragma once

#include <memory>
#include <string>

#include "client/volume.h"
#include "proto/agent/messages.h"

namespace ark {

// Lays `own` over the volume's parent, if it has one, which it learns about from the host's agent.
std::unique_ptr<BlockDevice> OverParent(std::unique_ptr<BlockDevice> own, Reactor& reactor,
                                        const std::string& ark_dir, const VolumeInfo& info,
                                        Duration stall_limit);

}  // namespace ark
