#pragma once

// Stores in memory, and a stand-in for the agent that remembers every state of its disk.

#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ark-store/store.h"
#include "proto/history/batch.h"
#include "proto/history/history.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/memory_folder.h"
#include "tests/support/results.h"

namespace ark {

struct RigStore {
  std::shared_ptr<MemoryFolder> folder = std::make_shared<MemoryFolder>();
  std::shared_ptr<MemoryFolder> layers{};
  std::uint64_t quota_bytes = 0;
  std::shared_ptr<Store> store{};
};

class Rig {
 public:
  static constexpr std::uint64_t kSize = 256 * kKiB;

  // The volume is named "disk", and its first writer has begun.
  explicit Rig(std::size_t store_count = 1, const std::string& policy = {}, std::uint64_t seed = 1);

  Store& store(std::size_t index = 0) { return *stores.at(index).store; }
  MemoryFolder& folder(std::size_t index = 0) { return *stores.at(index).folder; }
  HistoryKey key() const { return {facts.cluster, facts.volume}; }
  HistoryClient client() const;
  // Without warning, as after a kill.
  void Restart(std::size_t index = 0, bool cut_power = false);
  // Lets a second at a time pass, with ticks, merging, and a restart if the folder fails.
  void Idle(Duration time);

  // These take a millisecond, change the disk, and queue a record.
  void Write(std::uint64_t offset, std::uint64_t length);
  void Zero(std::uint64_t offset, std::uint64_t length);
  void Resize(std::uint64_t size);
  void ChangeAtRandom();
  // A record at the head, now.
  void Note(RecordKind kind, std::uint64_t offset = 0);
  void Begin();
  void Copy(Stamp stamp, std::uint64_t offset, const std::string& bytes);
  // Forgets the queued records, and queues a gap.
  void Break(const std::string& reason);
  std::string TakeBatch() { return batch_.Finish(); }
  // Gives every store the queued records, restarting one whose folder fails.
  void Send();

  Result<PointDescriptor> Resolve(WallTime time) const;
  Result<PointDescriptor> Resolve(const std::string& snapshot = {}) const;
  // From the first home that can read it.
  Result<std::string> Read(const Result<PointDescriptor>& point);
  const std::string& DiskAt(WallTime time) const;
  testing::AssertionResult Matches(const Result<PointDescriptor>& point, const std::string& wanted);
  // The timeline's points, the ends of its ranges, and some moments between.
  testing::AssertionResult OffersOnlyRealPoints();

  FakeClock clock;
  std::mt19937_64 random;
  std::vector<RigStore> stores;
  VolumeFacts facts;
  Stamp head;
  std::string disk = std::string(kSize, '\0');
  bool compressible = false;
  int restarts = 0;

 private:
  void Change(RecordKind kind, std::uint64_t offset, std::uint64_t length, const std::string& data);

  BatchBuilder batch_;
  std::map<WallTime, std::string> past_;
};

}  // namespace ark
