#pragma once

#include <map>
#include <set>
#include <vector>

#include "base/range_lock.h"
#include "chunk-server/replication/context.h"
#include "chunk-server/replication/messages.h"

namespace ark {

// An unbroken spell of this server leading a group, within one epoch.
//
// Invariant: while a term is serving, every shard that no holder of `locks` is changing has the
// same version and contents here and on each member, except the shards that a joining member is
// `missing`. Any failure that could break this ends the term, and the next begins by settling.
// Members refuse the messages of all terms but the newest, and an ended term changes nothing here,
// so work left over from it needs no cancelling.
class Term {
 public:
  struct Member {
    Peer* peer = nullptr;
    // In sync, or reported as caught up: nothing is acknowledged without it.
    bool required = false;
    // A joining member that failed, and has no further part in this term.
    bool dropped = false;
    std::set<ShardKey> missing{};
    // The missing shards of which it holds more data than it should.
    std::set<ShardKey> shrinking{};
    // For each missing shard that is being copied, the blocks that it has yet to get, or to get
    // again because they have changed since.
    std::map<ShardKey, std::vector<bool>> copying{};
  };

  // Takes the group's members from the current map. `caught_up` lists those already reported.
  Term(Context& shared, GroupKey group, const std::vector<ServerId>& caught_up);

  bool serving() const { return serving_; }
  bool ended() const { return ended_.has_value(); }
  Encryption encryption() const { return context.state->map->EncryptionOf(key.pool); }
  // kUnavailable once the term has ended.
  Status Check() const;
  void BeginServing();
  void End(const Error& why);
  Task<> AwaitEnd(Duration limit);

  // A failure ends the term if the member is required, and drops the member otherwise.
  Task<Result<Frame>> Ask(Member& member, Lane lane, Op op, ShardKey key = {}, Bytes meta = {},
                          const Buffer& data = {}, std::uint8_t flags = 0);
  Task<Result<Frame>> Send(Member& member, Op op, const Mutation& mutation, Version before);

  // Gives the change the shard's next version, and makes it durable on every member. The caller
  // holds the blocks' lock exclusively.
  Task<Status> Commit(Mutation mutation);
  // Proves that no other primary had begun to serve when it was called.
  Task<Status> Confirm(std::uint8_t flags = 0);
  // A lease proves the same, by the clock.
  bool leased() const { return context.loop.Now() < leased_until_; }
  // kNoSpace unless every member has room for what `mutation` would add.
  Task<Status> CheckSpace(const Mutation& mutation);

  RangeLock::Hold Lock(ShardKey key, BlockRange blocks, RangeLock::Mode mode);
  // This server's shards of the group, in the order of Engine::ListByHash().
  std::vector<ShardInfo> ListLocal(std::optional<ShardKey> after, std::size_t limit) const;
  std::uint32_t shard_blocks() const { return shard_blocks_; }

  Context& context;
  const GroupKey key;
  const GroupEpoch epoch;
  const std::uint64_t attempt;
  HashRange hashes;
  bool quorate = false;         // Enough members are in sync to serve clients.
  std::vector<Member> members;  // The others. Never resized.
  RangeLock locks;              // By volume and byte offset.

 private:
  std::uint64_t LeastFreeBytes() const;

  std::uint32_t shard_blocks_ = 0;
  bool serving_ = false;
  BootTime leased_until_;
  std::optional<Error> ended_;
  WaitQueue ending_;
};

}  // namespace ark
