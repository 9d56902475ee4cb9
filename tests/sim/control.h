#pragma once

#include <functional>
#include <memory>
#include <string>

#include "chunk-server/replication/chunk_server.h"
#include "tests/sim/world.h"

namespace ark {

// The control plane's host: two production managers on a fake etcd. Calls go to whichever claims to
// lead, and are repeated until one answers.
class Control {
 public:
  static constexpr HostId kHost = 100;
  struct Registration {
    ChunkServer::Identity identity;
    DeviceId device;
  };

  // `on_state` is called when state() has a new value.
  Control(World& world, std::function<void()> on_state);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  // The leader, or both if there is none.
  void KillManager();
  void StartManagers();
  void FreezeManager(bool frozen);
  void SetEtcdDown(bool down);
  // Requests and replies are lost, and transactions arrive late.
  void SetEtcdFlaky(bool flaky);
  void Tally();

  // Null without a leader.
  std::shared_ptr<const ClusterState> state() const;
  void Report(ServerReport report);
  void Lost(ServerId server, std::uint64_t incarnation);

  Task<Result<Registration>> Register(World::Process& from, std::string address,
                                      std::uint64_t capacity_bytes);
  Task<Status> CreatePool(std::uint8_t replicas, std::uint32_t shard_bytes);
  Task<Result<VolumeId>> CreateVolume(std::uint64_t size);
  Task<Status> RemoveVolume(VolumeId volume);
  Task<Result<WriterEpoch>> AcquireWriter(VolumeId volume);
  Task<Status> DrainDevice(DeviceId device);
  Task<Status> RemoveDevice(DeviceId device);
  // Finishes with the scrub, and gives the number of lost blocks.
  Task<Result<std::uint64_t>> Scrub();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace ark
