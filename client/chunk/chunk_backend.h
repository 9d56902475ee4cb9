#pragma once

#include <memory>

#include "client/backend.h"
#include "client/chunk/cluster_client.h"

namespace ark {

// A volume on the chunk servers. The client's map must be no older than the volume and its writer.
std::unique_ptr<BlockDevice> OpenChunkVolume(ClusterClient& client, BackendOptions options);

// Finishes when every group has shut out the writers before `writer` and settled what they had in
// flight. A writer does this before its first read or write.
Task<Status> FenceOlderWriters(ClusterClient& client, VolumeId volume, WriterEpoch writer,
                               Duration limit);

}  // namespace ark
