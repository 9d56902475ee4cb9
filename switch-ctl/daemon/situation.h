#pragma once

// What the sidecar's loop and the thread that programs its switch tell each other.

#include <cstdint>
#include <memory>

#include "switch-ctl/rollout/view.h"
#include "switch-ctl/runtime/reconciler.h"

namespace ark::gray {

struct Situation {
  std::shared_ptr<const View> view;  // With `own` among its sidecars.
  Report own;
  bool fresh = false;    // etcd has answered lately.
  bool settled = false;  // Every backend has a verdict.
};

struct SwitchState {
  Report report;  // The fields that are about the switch.
  SwitchCounters counters;
  ReconcileReport totals;  // Since the start.
  // Rises whenever a health check may have failed only for the lack of a route.
  std::uint64_t reroutings = 0;
};

}  // namespace ark::gray
