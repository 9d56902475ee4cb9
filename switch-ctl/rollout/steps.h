#pragma once

// Every way in which a rollout's record changes, but for a new file (plan.h). Each returns the next
// record, which counts only once the store has taken it.

#include <string>

#include "base/clock.h"
#include "switch-ctl/rollout/view.h"

namespace ark::gray {

Rollout Pass(const Service& service, WallTime now);
// To the next stage, or from "everyone" to complete. Only with `force` before the stage has passed.
Result<Rollout> Promote(const Service& service, bool force, const std::string& by, WallTime now);
Result<Rollout> RollBack(const Service& service, const std::string& reason, WallTime now);
// Whether Promote() has somewhere to go.
bool CanWiden(const Service& service);

// Adds to the history, which keeps the newest few.
void Record(Rollout& rollout, const std::string& text, WallTime now);

// Text from a peer or a program, made fit for a record: short, on one line, and ASCII.
std::string Tidy(std::string_view text);

}  // namespace ark::gray
