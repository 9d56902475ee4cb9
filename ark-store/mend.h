#pragma once

// Checking every stored byte, and mending from the other stores.

#include <atomic>
#include <memory>
#include <vector>

#include "ark-store/pace.h"
#include "ark-store/volume_history.h"

namespace ark {

struct MendContext {
  const std::vector<std::shared_ptr<StoreApi>>& peers;
  const std::atomic<bool>& stopping;
  // Whether to give up records behind damage in the open segment that no peer can replace.
  bool may_cut = false;
};

// These two require the history's upkeep mutex.
// Replaces the history with a checked copy of a peer's that has all of its points.
Status CopyFromAnyPeer(VolumeHistory& history, const MendContext& context);
// A damaged piece is rebuilt from a peer's bytes, and written only if it then has its old checksum.
// For any other damage, the history is replaced with a checked copy of a peer's.
void VerifyHistory(VolumeHistory& history, const MendContext& context, spb::VerifyReply& report);

// Does what needs no operator: fetches a past that only a peer holds, and verifies the history when
// it is suspect.
void HealHistory(VolumeHistory& history, const MendContext& context);
// Once a week, reads all of the history at `pace`, and verifies it if that meets damage.
void PatrolHistory(VolumeHistory& history, const MendContext& context, const Pace& pace);

// Makes a history whose manifest is lost anew from a peer's.
Result<std::shared_ptr<VolumeHistory>> RecreateHistory(Shelf& shelf, const HistoryKey& key,
                                                       const MendContext& context);

}  // namespace ark
