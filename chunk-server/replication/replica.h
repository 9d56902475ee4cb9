#pragma once

#include <map>

#include "chunk-server/replication/context.h"
#include "chunk-server/replication/messages.h"

namespace ark {

// Serves the primaries of the groups in which this server is another member.
//
// It obeys one term per group: the last to greet it in the group's current epoch. That is kept only
// in memory, because a restart raises the epoch.
class Replica {
 public:
  explicit Replica(Context& context) : context_(context) {}

  // Changes take effect during the call, and so in the order of arrival.
  Task<Result<Frame>> Serve(Frame request);
  // Whether the primary has settled the group with this server in this epoch.
  bool IsSettled(GroupKey key, GroupEpoch epoch) const;

 private:
  struct Allegiance {
    GroupEpoch epoch;
    std::uint64_t attempt = 0;
    bool settled = false;
  };

  Task<Result<Frame>> Greet(FrameHeader header, GroupKey group);
  Task<Result<Frame>> Dispatch(Frame& request, GroupKey group);
  Task<Result<Frame>> Change(Frame& request, ShardKey key);
  Task<Result<Frame>> Inspect(const Frame& request, ShardKey key);

  Context& context_;
  std::map<GroupKey, Allegiance> allegiances_;
  // The damaged blocks that a scrub has just found in a shard, until the primary mends them.
  std::map<ShardKey, std::size_t> found_damaged_;
};

}  // namespace ark
