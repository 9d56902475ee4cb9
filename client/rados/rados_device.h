#pragma once

#include <memory>

#include "client/backend.h"
#include "client/rados/space.h"

namespace ark::ceph {

// A volume in its namespace. If it has a writer, that has enrolled.
WritableDevice OpenDevice(std::unique_ptr<Space> space, std::uint64_t shard_bytes,
                          const BackendOptions& options);

}  // namespace ark::ceph
