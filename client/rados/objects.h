#pragma once

// Reading and changing a volume's head and index, and reading its shards.

#include <cstdint>
#include <optional>
#include <vector>

#include "client/rados/space.h"

namespace ark::ceph {

// Nothing if the volume has had neither a writer nor an end.
Task<Result<std::optional<Head>>> ReadHead(Space& space);
Error VolumeRemoved();
// A removed volume's objects vanish, which must not look like holes. Its writer is shut out before
// that; anybody else asks this after finding an object missing.
Task<Status> CheckNotRemoved(Space& space);

// Listing a namespace would make Ceph scan the whole pool, hence the index. It names every shard
// that exists, and perhaps a few more.
Task<Status> AddToIndex(Space& space, std::uint64_t shard);
// The end of what one ListShards() can cover.
constexpr std::uint64_t EndOfPage(std::uint64_t shard) {
  return RoundUp(shard + 1, kIndexPageShards);
}
// Ascending, from `first` up to `end` or the end of its page.
Task<Result<std::vector<std::uint64_t>>> ListShards(Space& space, std::uint64_t first,
                                                    std::uint64_t end);

struct Shard {
  ShardRecord record{};
  Buffer data{};
};
// `range` is within the shard, and may be empty. Nothing if the shard has no object.
Task<Result<std::optional<Shard>>> ReadShard(Space& space, std::uint64_t shard,
                                             std::uint64_t shard_bytes, ByteRange range = {});

Task<Status> RemoveObject(Space& space, std::string name);
// Of a volume whose head says that it is removed.
Task<Status> RemoveShards(Space& space, std::uint64_t shard_bytes);

}  // namespace ark::ceph
