#pragma once

// What an agent shows of its volumes, to `ark top` and to Prometheus.

#include "agent/agent.pb.h"
#include "agent/local_volume.h"
#include "base/metrics/metrics.h"

namespace ark {

// On the agent's loop.
v1::agent::VolumeActivity ActivityOf(LocalVolume& volume, BootTime now);
// On any thread.
void ExportActivity(const v1::agent::Activity& activity, Scrape& scrape);

}  // namespace ark
