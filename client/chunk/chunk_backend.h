#pragma once

#include <memory>

#include "client/block_device.h"
#include "client/chunk/cluster_client.h"

namespace ark {

struct ChunkVolumeOptions {
  VolumeId volume{};
  std::uint64_t size = 0;
  WriterEpoch writer{};     // Zero for a reader.
  bool has_parent = false;  // Absent blocks do not read as zeros.
  // Whether its latency is a guest's, which repair must respect.
  bool guest = true;
  // How long a request may go unserved before it fails with kTimedOut. Zero is for ever, as a guest
  // wants. A change that timed out might still arrive, so every later change fails too.
  Duration stall_limit{};
};

// A volume on the chunk servers. The client's map must be no older than the volume and its writer.
std::unique_ptr<BlockDevice> OpenChunkVolume(ClusterClient& client, ChunkVolumeOptions options);

// Finishes when every group has shut out the writers before `writer` and settled what they had in
// flight. A writer does this before its first read or write.
Task<Status> FenceOlderWriters(ClusterClient& client, VolumeId volume, WriterEpoch writer,
                               Duration limit);

}  // namespace ark
