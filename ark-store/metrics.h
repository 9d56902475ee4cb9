#pragma once

#include "ark-store/store.h"
#include "base/metrics/metrics.h"

namespace ark {

// The store's space, and what it holds of each volume that still exists. On any thread.
void CollectStore(Store& store, Scrape& scrape);

}  // namespace ark
