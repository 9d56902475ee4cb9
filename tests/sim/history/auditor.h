#pragma once

#include <map>
#include <set>
#include <string>

#include "tests/sim/history/site.h"

namespace ark {

// Holds what the stores offer against what the disks really were, and notes any breach in the
// site's world.
class Auditor {
 public:
  explicit Auditor(Site& site) : site_(site) {}

  // The disk's state can differ only where a change was submitted or acknowledged, so it reads
  // every such moment that has come on offer since the last call, the ends of each range, and each
  // single point.
  // Unless `reread`, a point that it has read before is not read again.
  void CheckOffers(bool reread = true);
  // Syncs, and requires that the newest point is exactly the disk, which must be quiet.
  void CheckConverges(std::size_t volume);
  // Takes a snapshot as `ark snapshot create` does. It must never change from then on.
  Status Snapshot(std::size_t volume, const std::string& name, Duration limit);
  // Requires every store to be running.
  void CheckSnapshots();
  // Both histories must be current, and nothing of them may have expired.
  void CheckDisksAgree(std::size_t one, std::size_t other);

 private:
  Result<DiskState> Read(const Result<PointDescriptor>& point);
  void CheckTime(std::size_t volume, WallTime time, bool is_pin = false);
  Result<DiskState> ReadSnapshot(std::size_t volume, const std::string& name);

  Site& site_;
  std::map<std::string, Result<DiskState>> states_;
  std::set<std::pair<std::size_t, WallTime>> checked_;
  std::map<std::pair<std::size_t, std::string>, DiskState> snapshots_;
};

}  // namespace ark
