#pragma once

#include <map>
#include <tuple>

#include "base/loop.h"
#include "proto/cluster_map.h"

namespace ark {

// The read leases that this server has granted, as a replica; proto/read_lease.h says what they
// are.
class Promises {
 public:
  explicit Promises(Loop& loop);

  // To the group's primary.
  void Grant(const ClusterMap& map, GroupKey group);
  // Waits until no other server than the group's primary may hold a lease on any of its shards. The
  // primary's own need no waiting for, since they ended with its last term.
  Task<> Outlast(const ClusterMap& map, GroupKey group) const;
  // Waits until what it may have promised before it started has run out.
  Task<> OutlastForgotten() const;

 private:
  Loop& loop_;
  // What was promised before a restart is forgotten, and so has to run out.
  BootTime forgotten_until_;
  // By pool, holder, and first and last hash: groups may split meanwhile.
  std::map<std::tuple<PoolId, ServerId, std::uint64_t, std::uint64_t>, BootTime> until_;
};

}  // namespace ark
