#pragma once

#include <map>
#include <vector>

#include "manager/membership.h"
#include "manager/placement.h"
#include "manager/records.h"
#include "proto/cluster_state.h"

namespace ark {

class Leader;

// Keeps the map within etcd's limit on one transaction.
inline constexpr std::size_t kGroupsMax = 20480;
inline constexpr std::size_t kPoolGroupsMin = 16;

// Where a pool's groups may go.
std::vector<Candidate> CandidatesOf(const std::map<std::uint32_t, v1::DeviceRecord>& devices,
                                    const v1::PoolRecord& pool);
// Gives the pool an id, and groups that are yet to be placed.
void AddPool(v1::PoolRecord& pool, ClusterMap& map, Change& change);
void MarkRemoved(v1::VolumeRecord& volume, std::int64_t now_ns);

// What the leader does unasked: failover, placement, scrubs and tidying.
class Upkeep {
 public:
  // Adds to `change` whatever is due, which must then be committed.
  void Plan(const Leader& leader, Change& change);
  // Whether the mere passing of time has made something due.
  bool IsDue(BootTime now) const { return now >= next_due_; }
  // Returns whether the scrub in progress has advanced.
  bool NoteScrub(const ClusterState& state, const ServerReport& report);

  std::size_t scrubbed_groups() const { return scrubbed_.size(); }
  // How many of the server's failed reads a later scrub has shown to be past.
  std::uint64_t ExcusedLosses(const ServerReport& report) const;

 private:
  using Devices = std::map<std::uint32_t, v1::DeviceRecord>;
  struct Scrubbed {
    std::uint64_t repaired = 0;
    std::uint64_t lost = 0;
    std::set<VolumeId> volumes{};  // Of the lost blocks.
  };

  void ReviewDevices(const Leader& leader, Devices& devices, Change& change);
  void PlacePools(const Leader& leader, const Devices& devices, ClusterMap& map);
  void PlanScrub(const Leader& leader, Change& change);
  void TidyVolumes(const Leader& leader, Change& change);

  BootTime next_due_;
  std::map<PoolId, std::vector<Candidate>> placed_on_;
  std::uint64_t scrub_ = 0;
  std::map<GroupKey, Scrubbed> scrubbed_;
  std::map<std::pair<ServerId, std::uint64_t>, std::uint64_t> excused_losses_;
  std::map<std::uint64_t, BootTime> abandoned_since_;
};

}  // namespace ark
