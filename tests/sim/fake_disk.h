#pragma once

#include <cstdint>
#include <random>
#include <unordered_map>
#include <vector>

#include "base/disk.h"
#include "base/list.h"
#include "base/loop.h"

namespace ark {

// What a simulated device holds. It outlives the processes that use it, each through a FakeDisk,
// and all their calls. It shares the buffers that are written to it instead of copying them.
class FakeMedium {
 public:
  // May be changed at any time.
  struct Behaviour {
    Duration delay_min = 20us;
    Duration delay_max = 400us;
    // The chance that a call fails with kIo. A failed write may land in part, and a failed sync
    // may lose what it should have covered.
    double read_error = 0;
    double write_error = 0;
    double sync_error = 0;
    bool hung = false;          // No call finishes for as long as this is set.
    bool ignore_syncs = false;  // Syncs succeed and do nothing.
  };
  // What really happened.
  struct Counts {
    std::uint64_t reads = 0;
    std::uint64_t writes = 0;
    std::uint64_t syncs = 0;
    std::uint64_t written_bytes = 0;
    std::uint64_t read_errors = 0;
    std::uint64_t write_errors = 0;
    std::uint64_t sync_errors = 0;
    std::uint64_t hung_calls = 0;
    std::uint64_t abandoned_writes = 0;  // In flight when their process died.
    std::uint64_t power_cuts = 0;
    std::uint64_t lost_blocks = 0;  // Unsynced, and no sector was kept.
    std::uint64_t torn_blocks = 0;  // Unsynced, and some sectors were kept.
    std::uint64_t flipped_bits = 0;
  };

  FakeMedium(std::uint64_t seed, std::uint64_t size) : random_(seed), size_(size) {}

  std::uint64_t size() const { return size_; }
  Behaviour& behaviour() { return behaviour_; }
  const Counts& counts() const { return counts_; }

  // Keeps a random subset of the unsynced and in-flight sectors. Calls on the FakeDisks that exist
  // never finish: destroy the process, before or after. A mere process crash needs no call here:
  // each write that it cancels lands or not, and whatever is unsynced stays so.
  void CutPower();
  // Flips one random bit of the byte at `offset`, for good.
  void FlipBit(std::uint64_t offset);
  // Flips one bit in every block that equals `contents`, and says how many did.
  std::size_t FlipBitInBlocksHolding(Bytes contents);
  // The offsets of the blocks that were ever written, ascending.
  std::vector<std::uint64_t> WrittenOffsets() const;
  // One block, as a read would see it.
  Buffer Peek(std::uint64_t offset) const;
  // Replaces one block, for good.
  void Poke(std::uint64_t offset, const Buffer& contents);

 private:
  friend class FakeDisk;
  class Flight;
  struct Block {
    Buffer current;  // Empty means zeros.
    Buffer durable;
  };
  struct Unsynced {
    std::uint64_t serial;
    std::uint64_t offset;
    Buffer contents;
  };

  bool Chance(double probability);
  void Land(std::uint64_t offset, Buffer contents);
  void Harden(std::uint64_t through_serial);
  void LoseSomeUnsynced();

  std::mt19937_64 random_;
  std::uint64_t size_;
  Behaviour behaviour_;
  Counts counts_;
  std::unordered_map<std::uint64_t, Block> blocks_;  // By offset.
  std::vector<Unsynced> unsynced_;                   // Oldest first.
  std::uint64_t serial_ = 0;
  List<Linked> flights_;
};

// One process's view of a medium. Calls finish after seeded delays, in any order.
class FakeDisk final : public Disk {
 public:
  FakeDisk(Loop& loop, FakeMedium& medium)
      : loop_(loop), medium_(medium), power_cuts_(medium.counts().power_cuts) {}

  std::uint64_t size() const override { return medium_.size(); }
  Task<Status> Read(std::uint64_t offset, Buffer into) override;
  Task<Status> Write(std::uint64_t offset, std::span<const Buffer> parts) override;
  Task<Status> Sync() override;

 private:
  Task<> Delay();
  bool powered() const { return power_cuts_ == medium_.counts().power_cuts; }

  Loop& loop_;
  FakeMedium& medium_;
  std::uint64_t power_cuts_;
};

}  // namespace ark
