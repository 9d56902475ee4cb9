#pragma once

// Chooses the attached volumes whose histories are extended to the present although nobody asks.
//
// A question extends a history anyway, so this only decides how far the stores reach if all else is
// lost. That matters most just after a volume's last write, and beside a busy disk of its group,
// whose points need every disk. A tick costs the cluster some milliseconds, so they are rationed.

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "base/ids.h"

namespace ark {

class IdleTicks {
 public:
  struct Sighting {
    VolumeId volume{};
    std::string_view group{};
    std::uint64_t progress = 0;  // Changes when the volume is written.
  };

  // Once a second, with every attached volume.
  std::vector<VolumeId> Choose(const std::vector<Sighting>& attached);

 private:
  // The times count calls.
  struct Seen {
    std::uint64_t progress = 0;
    std::uint64_t stirred = 0;  // It or its group was last written.
    std::uint64_t reached = 0;  // It was last written or ticked.
  };

  std::map<VolumeId, Seen> seen_;
  std::uint64_t now_ = 0;
  double allowance_ = 0;
};

}  // namespace ark
