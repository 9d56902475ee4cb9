#pragma once

// What applying a file would do.

#include <memory>
#include <string>

#include "base/clock.h"
#include "switch-ctl/rollout/view.h"

namespace ark::gray {

struct Change {
  Plan plan;  // Its rollout lacks the place of the rules, which the store gives.
  Head head;
};

// Refuses rules that are unsound, clash with another service's, name a switch that has no sidecar,
// would overflow a table at any stage, have stages that nothing could fail, or drop a gray switch
// that may still be sent traffic.
//
// The rollout keeps its place while `version` is the same and a gray backend remains. Otherwise,
// and with `restart`, a new one begins at the first stage.
Result<Change> MakePlan(const View& view, const std::shared_ptr<const Rules>& rules, bool restart,
                        const std::string& by, WallTime now);

StageSummary Summarize(const Stage& stage);

}  // namespace ark::gray
