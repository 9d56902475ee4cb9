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

// The shards on one disk.
//
// Order: a change is visible to every later call as soon as Apply() or Remove() is called, and is
// durable when its task succeeds. After a crash the engine holds a prefix of the changes, in the
// order of the calls, that includes every one whose task succeeded.
//
// A failed write or sync fails that change and all later ones with kIo.
//
// Used only on its loop's thread.
class Engine {
 public:
  // Destroys whatever the disk held.
  static Task<Status> Format(Loop& loop, Disk& disk);
  // Recovers. Whatever it then shows is durable.
  static Task<Result<std::unique_ptr<Engine>>> Open(Loop& loop, Disk& disk);
  virtual ~Engine() = default;

  // kNoSpace comes at once, with nothing changed. Freeing space works on a full disk.
  virtual Task<Status> Apply(Mutation mutation) = 0;
  virtual Task<Status> Remove(ShardKey key) = 0;
  // Finishes when every change made so far is durable.
  virtual Task<Status> Drain() = 0;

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
};

}  // namespace ark
