#pragma once

// Guests, hosts and stores in one world. The tee, the ring, the protector and the store are the
// product's own.

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/history/protector.h"
#include "ark-store/store.h"
#include "client/attach/tee.h"
#include "proto/history/history.h"
#include "tests/sim/history/sim_volume.h"
#include "tests/sim/memory_folder.h"

namespace ark {

struct SiteOptions {
  std::size_t volumes = 1;
  std::size_t stores = 2;
  std::uint32_t lanes = 1;
  std::string policy{};
  bool encrypted = false;
  // All small, so that they fill.
  std::uint64_t ring_bytes = 64 * kKiB;
  std::uint64_t memory_bytes = 2 * kKiB;
  std::uint64_t spool_bytes = 8 * kKiB;
};

class Site {
 public:
  static constexpr std::size_t kHosts = 2;

  struct SimStore {
    std::shared_ptr<MemoryFolder> folder = std::make_shared<MemoryFolder>();
    std::shared_ptr<Store> store{};  // Null while it is dead.
    bool frozen = false;
    double reply_loss = 0;
  };

  Site(std::uint64_t seed, SiteOptions options);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  ~Site();

  // A guest writes only when told to.
  void StartGuest(std::size_t volume, std::size_t host = 0);
  bool HasGuest(std::size_t volume) const { return disks_[volume].guest != nullptr; }
  void KillGuest(std::size_t volume);
  // In good order. It runs the world until that is done.
  void StopGuest(std::size_t volume);
  // These start a change, and do not wait for it.
  void Write(std::size_t volume, std::size_t first_sector, std::size_t sectors, bool zero = false);
  void Resize(std::size_t volume, std::uint64_t size);
  // The size, if the guest can take a change now.
  std::optional<std::uint64_t> WritableSize(std::size_t volume) const;
  void AwaitGuest(std::size_t volume);
  // The guest's side of the shared memory.
  RingMemory& RingOf(std::size_t volume);

  void StartAgent(std::size_t host);
  void KillAgent(std::size_t host);
  bool AgentRuns(std::size_t host) const;
  void FreezeAgent(std::size_t host, bool frozen);
  void SetProtected(std::size_t volume, bool protect);
  // As `ark sync`. It runs the world.
  ProtectionReport Sync(std::size_t volume, Duration limit = 60s);
  std::uint64_t spooled_bytes() const;

  void StartStore(std::size_t index);
  void KillStore(std::size_t index, bool cut_power);
  void StepClock(Duration step);

  HistoryClient Client() const;
  Result<PointDescriptor> Resolve(std::size_t volume, WallTime time) const;
  // Every home must give the same.
  Result<DiskState> Read(const Result<PointDescriptor>& point);
  // The moments at which the clock showed `time`.
  std::vector<BootTime> MomentsOf(WallTime time) const;
  std::vector<WallTime> TimesOf(BootTime moment) const;
  SimVolume& volume(std::size_t index) { return disks_[index].volume; }

  World world;
  const SiteOptions options;
  std::vector<SimStore> stores;

 private:
  struct Guest;
  struct Agent;
  class Steward;
  struct Disk {
    Disk(World& its_world, VolumeFacts facts);
    ~Disk();
    SimVolume volume;
    std::unique_ptr<Guest> guest;
    std::size_t host = 0;  // Of its last writer.
    bool held = false;     // That writer did not let go.
    bool protect = true;
  };
  struct Era {
    BootTime begins;
    Duration offset;
  };

  Task<> Change(std::size_t volume, SimVolume::Change change);
  // What each process does every second, and when the manager has news.
  void Pulse();
  void Follow(std::size_t host);
  void Connect(std::size_t volume);
  Protector* ProtectorOf(std::size_t volume, std::size_t host) const;
  template <typename Call>
  Task<Result<StreamPosition>> CallStore(Loop& loop, StoreId id, Call call);

  std::deque<Disk> disks_;
  std::vector<std::unique_ptr<Agent>> agents_;
  std::vector<Era> eras_;
  std::mt19937_64 power_cuts_;
  Timer pulse_;
};

}  // namespace ark
