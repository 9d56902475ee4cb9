#pragma once

#include <string>

#include "base/metrics/metrics.h"

namespace ark {

// The metrics of the manager that serves at `address`. They come from the calls that `ark status`
// and `ark pool ls` make, so the two never disagree. Only the leader speaks for the cluster.
void CollectManager(const std::string& address, Scrape& scrape);

}  // namespace ark
