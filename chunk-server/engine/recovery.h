#pragma once

#include "base/disk.h"
#include "chunk-server/engine/engine.h"
#include "chunk-server/engine/layout.h"
#include "chunk-server/engine/shard_index.h"

namespace ark::engine {

struct Recovered {
  Superblock superblock;  // Durable in both places, and of a new generation.
  CheckpointState checkpoint;
};

// The newer of the two copies.
Task<Result<Superblock>> ReadSuperblock(Disk& disk, Geometry geometry);
// One copy after the other, durably.
Task<Status> WriteSuperblock(Disk& disk, Geometry geometry, Superblock superblock);

// Replays the log into an empty index, drops a torn tail, and leaves what it kept durable in both
// copies. A crash in the middle does no harm, nor does stopping with kNoSpace when the index
// outgrows `memory_max`.
Task<Result<Recovered>> Recover(Disk& disk, Geometry geometry, ShardIndex& index,
                                std::uint64_t memory_max, EngineCounts& counts);

}  // namespace ark::engine
