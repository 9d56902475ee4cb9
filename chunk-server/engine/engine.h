#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/disk.h"
#include "base/loop.h"
#include "proto/blocks.h"
#include "proto/cluster_map.h"
#include "proto/wire.h"

namespace ark {

inline constexpr std::uint32_t kShardBlocksMax = 32 * kMiB / kBlockBytes;

// One atomic change to one shard, which is created if need be.
struct Mutation {
  ShardKey key{};
  Version version{};  // Replaces the shard's, whether higher or not.
  Stamp stamp{};      // Likewise.
  std::uint32_t first_block = 0;
  std::uint32_t block_count = 0;  // May be zero. At most 256 if `blocks` is given.
  // The new contents, or if empty, every block of the range becomes `fill` (kAbsent or kZero).
  // Checksums are stored as given, matching or not.
  Blocks blocks{};
  BlockState fill = BlockState::kZero;
};

// What an engine has done since Open() was called. Tests use it to see that rare paths were taken.
struct EngineCounts {
  std::uint64_t batches = 0;
  std::uint64_t log_blocks = 0;
  std::uint64_t checkpoints = 0;
  std::uint64_t forced_checkpoints = 0;  // Finished in one go, because the log was running out.
  std::uint64_t log_waits = 0;           // Rounds in which a batch waited for room in the log.
  std::uint64_t barriers = 0;            // Changes that waited for replaced blocks to come free.
  std::uint64_t buffered_reads = 0;      // Blocks that were read before they were durable.
  std::uint64_t refusals = 0;            // kNoSpace.
  // During recovery:
  std::uint64_t replayed_log_blocks = 0;
  std::uint64_t verified_log_blocks = 0;  // Not proven durable, and kept as their data was whole.
  std::uint64_t torn_log_blocks = 0;      // Dropped.
  std::uint64_t mended_log_blocks = 0;    // Damaged, and taken from the mirror.
};

// The shards on one disk; docs/formats/device.md says how they are kept.
//
// Order: a change is visible to every later call as soon as Apply() or Remove() is called, and is
// durable when its task succeeds. After a crash the engine holds a prefix of the changes, in the
// order of the calls, that includes every one whose task succeeded.
//
// A failed write or sync fails that change and all later ones with kIo.
//
// Used only on its loop's thread. Its tasks may be cancelled, which undoes nothing.
class Engine {
 public:
  static constexpr std::uint64_t kNoMemoryLimit = std::uint64_t{1} << 48;

  // Destroys whatever the disk held. Random `entropy` keeps guests from forging log blocks that a
  // later format would find.
  static Task<Status> Format(Loop& loop, Disk& disk, std::uint64_t entropy = 0);
  // Recovers. Whatever it then shows is durable. It is full when its shards take `memory_bytes`,
  // if that comes first, and fails with kNoSpace if those on the disk take more.
  static Task<Result<std::unique_ptr<Engine>>> Open(Loop& loop, Disk& disk,
                                                    std::uint64_t memory_bytes = kNoMemoryLimit);
  virtual ~Engine() = default;

  // kNoSpace comes at once, with nothing changed. Freeing space works on a full disk.
  virtual Task<Status> Apply(Mutation mutation) = 0;
  virtual Task<Status> Remove(ShardKey key) = 0;
  // Finishes when every change made so far is durable.
  virtual Task<Status> Drain() = 0;
  // The same, and the disk also holds the proof, so that no later rot can pass for a torn write.
  // This happens unasked within a moment of every change.
  virtual Task<Status> Quiesce() = 0;
  // Writes all metadata anew from memory, a little at a time, so that a restart needs none of what
  // was on the disk before. Only a restart reads it, so rot in it would otherwise pile up unseen.
  virtual Task<Status> RewriteMetadata() = 0;

  // The blocks as of the call, with their stored checksums, which the caller verifies. At most 256.
  // A shard that does not exist is all kAbsent.
  virtual Task<Result<Blocks>> Read(ShardKey key, std::uint32_t first_block,
                                    std::uint32_t block_count) = 0;
  // The BlockInfo array alone, from memory.
  virtual Buffer Describe(ShardKey key, std::uint32_t first_block,
                          std::uint32_t block_count) const = 0;
  virtual std::optional<ShardInfo> Find(ShardKey key) const = 0;

  // Up to `limit` shards in key order, from `first` on, across volumes.
  virtual std::vector<ShardInfo> ListByKey(ShardKey first, std::size_t limit) const = 0;
  // Up to `limit` of the pool's shards whose placement hash is in `hashes`, ordered by (hash, key),
  // and beyond `after` in that order. Both cost only as much as they return.
  virtual std::vector<ShardInfo> ListByHash(PoolId pool, HashRange hashes,
                                            std::optional<ShardKey> after,
                                            std::size_t limit) const = 0;

  // Used space includes the shards' share of metadata, so that the two meet when Apply() starts to
  // refuse. It does not include blocks that were replaced and are about to be free.
  virtual std::uint64_t capacity_bytes() const = 0;
  virtual std::uint64_t used_bytes() const = 0;
  virtual const EngineCounts& counts() const = 0;
};

}  // namespace ark
