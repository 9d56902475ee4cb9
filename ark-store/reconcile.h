#pragma once

// Snapshots, holds and the pins of restored volumes are made only at the stores that answer. This
// gives a store the ones that it missed, and takes away those whose removal it missed.

#include <cstdint>
#include <set>

#include "ark-store/mend.h"

namespace ark {

// `theirs` are the other stores' summaries of it, and `removed` is every store's list. A point that
// it does not hold is got by taking a peer's whole history; if that would lose other points, it is
// reported as trouble. kBehind while the history is `fed` and has yet to get that far.
Status Reconcile(VolumeHistory& history, std::span<const spb::History> theirs,
                 const std::set<std::uint64_t>& removed, bool fed, const MendContext& context);

}  // namespace ark
