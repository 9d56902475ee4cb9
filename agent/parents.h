#pragma once

// What libark and the history's catch-up need to read a restored volume. Used on the agent's loop.

#include "agent/host.h"
#include "proto/history/point.h"

namespace ark {

// Where the stores keep the point that the volume was restored from.
Task<Result<PointDescriptor>> FindParent(Host& host, VolumeId volume);
// False if the manager cannot say.
Task<bool> IsFilled(Host& host, VolumeId volume);

// `own`, laid over the volume's parent if it has one.
std::unique_ptr<BlockDevice> OverParent(std::unique_ptr<BlockDevice> own, Host& host,
                                        const v1::VolumeRecord& record, Duration stall_limit);

}  // namespace ark
