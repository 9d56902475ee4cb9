#pragma once

// Keeps two copies of the histories that no agent feeds: those of removed and unprotected volumes,
// and those that came with a store of another cluster. The manager gives these no homes, so each
// store works out from the others' answers whether it is the one to make a copy. The same
// look at the others gives it the snapshots and holds that it missed.

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "ark-store/store.h"

namespace ark {

struct Colleague {
  std::uint32_t id = 0;
  bool draining = false;
  bool up = true;
  std::shared_ptr<StoreApi> api{};  // Null for this store.
};

enum class Feeding : std::uint8_t { kNone, kHere, kElsewhere };

// `stores` includes this one. It may take long. After a failure, call it again. While a store is
// away, nobody knows which copies it has, so none are made.
Status CopyOrphans(Store& store, const std::vector<Colleague>& stores,
                   const std::function<Feeding(const HistoryKey&)>& feeding);

}  // namespace ark
