#pragma once

#include <deque>
#include <list>

#include "tests/sim/guest.h"
#include "tests/sim/node.h"

namespace ark {

// A whole simulated cluster with one pool, ready for IO once constructed.
class SimCluster {
 public:
  struct Shape {
    int servers = 3;
    std::uint8_t replicas = 3;
    std::uint32_t shard_bytes = 256 * kKiB;
    std::uint64_t disk_bytes = 32 * kMiB;
  };

  SimCluster(std::uint64_t seed, Shape its_shape);

  // Runs the world until the task has finished. If it does not within minutes, that is a violation,
  // and the result is empty.
  template <typename T>
  std::optional<T> Await(Task<T> task, const char* what) {
    if (world.RunUntil(kPatience, [&] { return !task.running(); })) return task.Take();
    world.Violation(std::string(what) + " never finished");
    return std::nullopt;
  }

  Node& AddNode();
  Task<VolumeTruth*> CreateVolume(std::uint64_t size);
  // Neither has started. The writer has an epoch, and has not fenced.
  Task<Guest*> NewWriter(VolumeTruth& volume);
  Guest& NewReader(VolumeTruth& volume);
  void KillGuest(Guest& guest);

  // The newest that a manager has published.
  const ClusterMap& map() const { return *state_->map; }
  const Group& GroupAt(const VolumeTruth& volume, std::uint64_t offset) const;
  Node& NodeOf(ServerId server);
  // Every group is where it should be and serving, and nothing is left to free.
  bool IsWhole();
  bool AwaitWhole();
  // Reads the volumes back, and compares the replicas on the devices. For a whole, idle cluster.
  void Audit();

  static constexpr Duration kPatience = 300s;
  const Shape shape;
  World world;
  Wires wires{world};
  Control control;
  std::deque<Node> nodes;
  std::deque<VolumeTruth> volumes;
  std::list<Guest> guests;
  // The servers that have been all that a group had in sync.
  std::set<ServerId> were_alone;

 private:
  void OnState();
  Guest& NewGuest(VolumeTruth& volume, WriterEpoch epoch);
  void AuditGroup(const Pool& pool, std::uint32_t index);

  std::shared_ptr<const ClusterState> state_;
  HostId next_guest_host_ = Control::kHost + 1;
};

}  // namespace ark
