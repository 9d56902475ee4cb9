#pragma once

#include "base/metrics/metrics.h"

namespace ark {

// CPU time, memory and descriptors, under the names that every Prometheus client gives them.
void CollectProcess(Scrape& scrape);

}  // namespace ark
