#pragma once

#include <functional>
#include <memory>

#include "client/volume.h"
#include "proto/agent/preview.h"

namespace ark {

using VolumeOpener = std::function<Task<Result<std::unique_ptr<Volume>>>(OpenOptions)>;

// A disk that libvirt is plugging in, and that has not been granted yet. Requests wait until `open`
// succeeds. If that takes too long they fail, and the next one tries again.
std::unique_ptr<Volume> AwaitGrant(Loop& loop, const Preview& preview, OpenOptions options,
                                   Error refusal, VolumeOpener open);

}  // namespace ark
