#pragma once

// Moving blocks between the members of a group. In all of these a null member is this server, and
// the caller holds the blocks' lock or has not begun to serve.

#include "chunk-server/replication/term.h"

namespace ark {

struct CheckedBlocks {
  Blocks blocks;
  std::size_t mended = 0;  // Were damaged, and have been taken from another member.
  std::size_t lost = 0;    // Still fail their checksums.
};

// Reads from `source`, and takes any damaged block from whoever has it intact. Damage on this
// server is also repaired on its device.
Task<Result<CheckedBlocks>> ReadChecked(Term& term, Term::Member* source, ShardKey key,
                                        BlockRange range);

// Applies a change that is outside the shard's line of versions.
Task<Status> Overwrite(Term& term, Term::Member* target, Mutation mutation);

// Copies one range of `shard`, which is the source's. The target takes the shard's version only
// with the `last` piece. Returns the bytes copied.
Task<Result<std::uint64_t>> CopyPiece(Term& term, Term::Member* source, Term::Member* target,
                                      ShardInfo shard, BlockRange range, bool last);

// Makes the target's shard equal to the source's, which is `shard`. Returns the bytes copied.
Task<Result<std::uint64_t>> CopyShard(Term& term, Term::Member* source, Term::Member* target,
                                      ShardInfo shard);

}  // namespace ark
