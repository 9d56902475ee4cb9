#pragma once

// Snapshots, holds and the pins of restored volumes are made only at the stores that answer. This
// gives a store the ones that it missed.

#include "ark-store/mend.h"

namespace ark {

// Requires the history's upkeep mutex. `theirs` are the other stores' summaries of it. A point that
// it does not hold is got by taking a peer's whole history; if that would lose other points, it is
// reported as trouble. kBehind while the history is `fed` and has yet to get that far.
Status Reconcile(VolumeHistory& history, std::span<const spb::History> theirs, bool fed,
                 const MendContext& context);

}  // namespace ark
