#pragma once

#include <functional>
#include <memory>

#include "base/loop.h"
#include "base/network.h"
#include "client/block_device.h"
#include "proto/history/point.h"

namespace ark {

// Says where the stores keep a volume's parent now.
using LocateParentTask = std::function<Task<Result<PointDescriptor>>()>;

// The parent as a device that follows its stores when they move. Its reads give up on stores that
// are away after a few seconds, and the caller decides whether to wait longer.
Task<Result<std::shared_ptr<BlockDevice>>> OpenStoredParent(Loop& loop, Network& network,
                                                            LocateParentTask locate);

}  // namespace ark
