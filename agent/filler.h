#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "proto/history/point.h"

namespace ark {

namespace v1 {
class AgentHeartbeat;
class Catalog;
class StoreRecord;
class VolumeRecord;
}  // namespace v1
class ManagerClient;

// Where the stores keep the point that `volume` was restored from. Blocks.
Result<PointDescriptor> LocateParent(const std::vector<v1::StoreRecord>& stores,
                                     const v1::VolumeRecord& volume);

// Fills this agent's share of the restored volumes, on threads of its own, and releases the points
// that no volume needs any more. All its state is the manager's records and the blocks that are
// present, so it survives any crash, and it does no harm if two agents fill one volume.
class Filler {
 public:
  static Result<std::unique_ptr<Filler>> Start(ManagerClient& manager, std::string agent,
                                               std::string ark_dir);
  virtual ~Filler() = default;

  // Both are safe on any thread.
  virtual void Follow(std::shared_ptr<const v1::Catalog> catalog) = 0;
  virtual void Report(v1::AgentHeartbeat& heartbeat) = 0;
};

}  // namespace ark
