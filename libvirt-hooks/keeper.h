#pragma once

// Looks after one running domain for the listener.
//
// It acts on what libvirt and the ledger say now, and never on an event's contents, so a missed
// event or a restart of either side loses nothing. Used by one thread at a time.

#include <optional>
#include <string>

#include "libvirt-hooks/hypervisor.h"
#include "libvirt-hooks/ledger.h"
#include "libvirt-hooks/pins.h"

namespace ark::virt {

class Keeper {
 public:
  Keeper(std::string ark_dir, Pins& pins) : ark_dir_(std::move(ark_dir)), pins_(pins) {}

  // Takes the snapshots that libvirt has left to Ark, resumes a guest that is paused for one, and
  // brings the group and the ledger up to date. Failures are logged, and tried again next time.
  void Tend(const Domain& domain);

 private:
  Status Attempt(const Domain& domain);
  // `held` is the reason for the pause, if the guest is paused for `current`.
  Status TakeSnapshots(const Domain& domain, const Element& current, std::optional<int> held,
                       const Fields& state);
  // Without `stores_answer`, they are not asked unless they must be.
  Status TakeSnapshot(const std::string& domain, const Element& snapshot,
                      std::optional<WallTime> time, const Fields* state, bool stores_answer);
  bool WaitsForOthers(const Element& snapshot) const;

  std::string ark_dir_;
  Pins& pins_;
  Fields saved_;          // The state that the ledger has.
  std::string snapshot_;  // Identifies libvirt's current one, once all up to it are in the ledger.
  std::optional<WallTime> paused_since_;
  std::string last_failure_;
};

}  // namespace ark::virt
