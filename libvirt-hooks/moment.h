#pragma once

// A whole guest at one instant of its past.

#include <optional>
#include <string>
#include <vector>

#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/ledger.h"

namespace ark::virt {

struct Moment {
  WallTime time;
  Fields state;
  Element definition;
  std::vector<ArkDisk> disks;
  Names points;  // VOLUME@WHEN for each disk. All could be opened a moment ago.
  std::optional<SnapshotNote> snapshot;
  // If the ledger does not reach back to `time`: when the state is from.
  std::optional<WallTime> later_state;
};

// `when` is a snapshot's name in libvirt, or any WHEN. `present` is the domain's definition, if it
// still has one, and stands in if it has no ledger.
Result<Moment> FindMoment(const std::string& ark_dir, const std::string& domain,
                          const std::string& when, const std::optional<Element>& present);

}  // namespace ark::virt
