#pragma once

// Snapshots and holds, as functions of a manifest whose state is current.
//
// Each has a random id. A manifest remembers the ids that were removed from it, so that a store
// which missed the removal neither shows them nor hands them back.

#include <algorithm>

#include "ark-store/manifest.pb.h"
#include "base/result.h"
#include "proto/history/store_api.h"

namespace ark {

template <typename List, typename Predicate>
void EraseIf(List* list, Predicate predicate) {
  list->erase(std::remove_if(list->begin(), list->end(), predicate), list->end());
}

inline bool IsSnapshot(const spb::Pin& pin) { return !pin.snapshot().empty(); }
bool IsLocked(const spb::Manifest& manifest, const spb::Pin& pin);
void InsertPin(spb::Manifest& manifest, spb::Pin pin);

// kStale for adding what has been removed. After a failure the manifest is of no use.
Status ApplyKeep(spb::Manifest& manifest, const spb::KeepRequest& request);
// Gives another store's `copy`, which is to replace `mine`, the snapshots, holds and removals that
// it lacks. kStale if a snapshot would be lost.
Status CarryKeeps(const spb::Manifest& mine, spb::Manifest& copy);

}  // namespace ark
