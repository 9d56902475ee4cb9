#pragma once

// The primary tier and the manager, as the history of one volume sees them, and the record of every
// change against which its points are judged.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/block_device.h"
#include "proto/history/store_api.h"
#include "tests/sim/world.h"

namespace ark {

// Guests use only these sectors, which straddle the boundary between two lanes.
inline constexpr std::size_t kWindowSectors = 128;
inline constexpr ByteRange kWindow{kLaneStripeBytes - kWindowSectors / 2 * kSectorBytes,
                                   kWindowSectors* kSectorBytes};

// Each sector is filled with the number of the change that wrote it.
struct DiskState {
  std::array<std::uint64_t, kWindowSectors> sectors{};
  std::uint64_t size = kWindow.end();
  friend bool operator==(const DiskState&, const DiskState&) = default;
};

class SimVolume {
 public:
  struct Change {
    ByteRange range{};
    std::uint64_t value = 0;  // Zero for zeros.
    std::optional<std::uint64_t> size{};
    BootTime submitted{};
    BootTime acknowledged = BootTime::max();  // Never, if it failed or its writer died.
  };

  SimVolume(World& world, VolumeFacts its_facts);

  std::unique_ptr<BlockDevice> Open(std::uint64_t size);
  // From now on, changes of earlier epochs are refused.
  WriterEpoch TakeEpoch();

  // Whether a power cut at `moment` could have left `state`: it has every change that was
  // acknowledged by then, and none that was submitted later.
  bool CouldHaveBeen(const DiskState& state, BootTime moment) const;
  DiskState Present() const { return {sectors_, facts.size}; }

  VolumeFacts facts;
  std::vector<Change> changes;  // The guest keeps this.
  double failure_chance = 0;
  Duration next_change_takes{};  // If not zero.
  Duration reads_take{};         // Added to their answers' way back.
  std::uint64_t read_bytes = 0;

 private:
  class Device;
  struct Arrival;
  static constexpr std::size_t kShardSectors = 8;

  Task<Status> Submit(ByteRange range, std::uint64_t value, Stamp stamp);
  Task<> Land(std::shared_ptr<Arrival> arrival);

  World& world_;
  std::array<std::uint64_t, kWindowSectors> sectors_{};
  std::array<BootTime, kWindowSectors> busy_until_{};
  std::array<Stamp, kWindowSectors / kShardSectors> stamps_{};
  TaskScope landing_;  // A change that has left its writer outlives it.
};

// The sectors of the window that `range` covers, as [first, end).
std::pair<std::size_t, std::size_t> SectorsOf(ByteRange range);

}  // namespace ark
