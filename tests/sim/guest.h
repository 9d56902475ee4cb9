#pragma once

#include <functional>
#include <map>

#include "client/chunk/chunk_backend.h"
#include "tests/sim/disk_model.h"
#include "tests/sim/fake_network.h"

namespace ark {

// What the checks know about one volume.
struct VolumeTruth {
  VolumeTruth(VolumeId its_id, std::uint64_t its_size) : id(its_id), size(its_size), model(size) {}

  VolumeId id;
  std::uint64_t size;
  DiskModel model;
  WriterEpoch granted{};  // The newest epoch that may have been handed out.
  WriterEpoch holding{};  // The newest whose writer has finished fencing.
  bool removed = false;
  // Errors that the faults so far can excuse.
  bool may_be_full = false;
  std::function<bool()> may_be_corrupt = [] { return false; };
  std::map<std::uint64_t, Stamp> written{};  // By offset, the last acknowledged write there.
};

// A client process with a volume open, as its writer or as a reader. Whatever it does is checked
// against the promises, and a breach is noted in the world.
class Guest {
 public:
  // `latest_map` stands for the host's agent.
  Guest(World& world, Wires& wires, HostId host, VolumeTruth& truth, WriterEpoch epoch,
        ClusterMap map, std::function<const ClusterMap*()> latest_map);

  // Before any request. The wires stand for that network too.
  void UseRdma(Wires& wires) {
    client_.UseRdma(
        std::make_shared<RdmaAccess>(RdmaAccess{std::make_unique<FakeNetwork>(wires, process)}));
  }
  // A writer does this first.
  Task<Status> Fence();
  Task<Status> Write(ByteRange range) { return Change(range, false); }
  Task<Status> Zero(ByteRange range) { return Change(range, true); }
  Task<Status> Read(ByteRange range);
  void SetNextSequence(std::uint64_t sequence) { sequence_ = sequence - 1; }
  // Unchecked.
  BlockDevice& device() { return *device_; }

  // Fences if it is a writer, and then keeps `depth` random requests going until Stop().
  void Start(int depth);
  void Stop() { stopping_ = true; }
  bool idle() const { return tasks_.empty(); }

  World::Process process;

 private:
  Task<Status> Change(ByteRange range, bool zeros);
  Task<> CheckBlockStatus(ByteRange range);
  Task<> CheckChangedSince();
  Task<> Boot(int depth);
  Task<> Work();
  ByteRange RandomRange();
  bool Superseded() const;
  void Excuse(const Error& error);

  World& world_;
  VolumeTruth& truth_;
  WriterEpoch epoch_;
  std::uint64_t sequence_ = 0;
  bool stopping_ = false;
  FakeNetwork network_;
  ClusterClient client_;
  std::unique_ptr<BlockDevice> device_;
  TaskScope tasks_;
};

}  // namespace ark
