#pragma once

// What the manager and a chunk server tell each other. The gRPC messages mirror these structs, so
// that the logic on both sides also runs in the simulator.

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "proto/cluster_map.h"
#include "proto/transport_use.h"

namespace ark {

// A snapshot at one etcd revision. That the map and the writer epochs come from the same revision
// is what fences writers: whoever learns that it is a primary has also learnt of every writer that
// started before it was made one.
struct ClusterState {
  std::uint64_t revision = 0;
  std::shared_ptr<const ClusterMap> map{};
  // Every volume that exists, with its newest writer's epoch (zero if it never had one).
  std::map<VolumeId, WriterEpoch> writers{};
  // A volume with a lower serial that is not listed has been deleted, and its space is freed.
  std::uint64_t next_volume_serial = 1;

  // The p99 that guests may see during repair. Zero means 1.5 times their recent quiet p99.
  Duration latency_limit{};
  // Stops scrubbing, and repair of every group that has more than one copy.
  bool repair_paused = false;
  // The scrub in progress, or zero. Each has a higher number than the last.
  std::uint64_t scrub = 0;

  bool IsDeleted(VolumeId volume) const {
    return SerialOf(volume) < next_volume_serial && !writers.contains(volume);
  }
};

// From a group's primary.
struct GroupReport {
  GroupKey group{};
  GroupEpoch epoch{};
  bool active = false;  // Settled, and serving.
  // Joining servers that now have every acknowledged write, and will for the rest of this epoch.
  std::vector<ServerId> caught_up{};
  std::uint64_t stored_bytes = 0;   // Of one copy, as of the last few seconds.
  std::uint64_t missing_bytes = 0;  // Still to be copied to joining servers.
  std::uint64_t scrubbed = 0;       // The last scrub that was finished here.
  std::uint64_t scrub_repaired_blocks = 0;
  std::uint64_t scrub_lost_blocks = 0;  // No copy is intact.
  std::set<VolumeId> scrub_lost_volumes{};
  friend bool operator==(const GroupReport&, const GroupReport&) = default;
};

// A server's heartbeat. It is made on the serving thread, so a stuck thread falls silent.
struct ServerReport {
  ServerId server{};
  std::uint64_t incarnation = 0;
  std::uint64_t revision = 0;        // Of the ClusterState in force.
  std::uint64_t capacity_bytes = 0;  // What guests' data may fill; a reserve lies beyond it.
  std::uint64_t used_bytes = 0;
  // Since it started, it has been compared with the other members of each group where it is in
  // sync. Until then it may have lost the end of its log to rot.
  bool settled = false;
  bool freeing = false;   // Deleted volumes or groups that moved away still take space.
  std::string failure{};  // Why the device failed. The server has stopped for good.
  // The device has finished nothing for seconds. The server counts as down until that ends.
  bool stalled = false;
  std::vector<ServerId> unreachable{};  // Members that it has been unable to reach for a while.
  std::uint64_t mended_blocks = 0;      // Rot found on this server and mended, since it started.
  std::uint64_t lost_blocks = 0;        // Reads that failed for want of an intact copy.
  std::uint64_t repaired_bytes = 0;     // Copied to joining servers, since it started.
  std::vector<GroupReport> groups{};
  // For each volume with such reads, what `lost_blocks` was after the last of them.
  std::map<VolumeId, std::uint64_t> losses{};
  std::vector<TransportUse> transports{};
  friend bool operator==(const ServerReport&, const ServerReport&) = default;
};

}  // namespace ark
