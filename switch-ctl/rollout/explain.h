#pragma once

// Answers for `ark gray status` and `ark gray explain`.

#include <string>

#include "switch-ctl/rollout/view.h"

namespace ark::gray {

// Of one service, or of all if the name is empty.
Result<Overview> Survey(const View& view, const std::string& service);

// A packet is put through the tables that its switch is given, by the pipeline's own logic.
Result<Answer> Explain(const View& view, const Question& question);

}  // namespace ark::gray
