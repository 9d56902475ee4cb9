// The chunk servers' production code, over simulated disks and wires.

#include "tests/conformance/rig.h"
#include "tests/sim/cluster.h"

namespace ark {
namespace {

class ChunkRig final : public Rig {
 public:
  VolumeId NewVolume() override {
    return Await(cluster_.control.CreateVolume(kVolumeBytesMax)).value();
  }
  WriterEpoch NextEpoch(VolumeId volume) override {
    return Await(cluster_.control.AcquireWriter(volume)).value();
  }
  void Remove(VolumeId volume) override {
    ARK_CHECK(Await(cluster_.control.RemoveVolume(volume)).has_value());
    cluster_.world.RunFor(1s);
    ARK_CHECK(cluster_.AwaitWhole());
  }
  std::unique_ptr<BlockDevice> Open(BackendOptions options) override {
    return OpenChunkVolume(NewClient(), options);
  }
  Result<WritableDevice> OpenWriter(BackendOptions options) override {
    ARK_TRY(Fence(options.volume, options.writer));
    return WritableDevice{Open(options)};
  }
  Status Fence(VolumeId volume, WriterEpoch writer) override {
    return Await(FenceOlderWriters(NewClient(), volume, writer, {}));
  }

 private:
  struct Process {
    Process(SimCluster& cluster, HostId host)
        : loop(cluster.world, host),
          network(cluster.wires, loop),
          client(loop, network, cluster.map()) {}
    World::Process loop;
    FakeNetwork network;
    ClusterClient client;
  };

  ClusterClient& NewClient() {
    const HostId host = Control::kHost + 1 + static_cast<HostId>(processes_.size());
    return processes_.emplace_back(cluster_, host).client;
  }
  void RunUntil(const std::function<bool()>& done) override {
    ARK_CHECK(cluster_.world.RunUntil(SimCluster::kPatience, done));
  }

  SimCluster cluster_{1, {.shard_bytes = kShardBytes, .disk_bytes = 64 * kMiB}};
  std::list<Process> processes_;
};

}  // namespace

std::unique_ptr<Rig> Rig::Create() { return std::make_unique<ChunkRig>(); }

}  // namespace ark
