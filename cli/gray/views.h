#pragma once

// The answers of `ark gray`, for people and as JSON.

#include <string>

#include "base/text/json.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

Json JsonOf(const Plan& plan);
std::string TextOf(const Plan& plan);

Json JsonOf(const ServiceStatus& status);
// One line.
std::string Headline(const ServiceStatus& status);

Json JsonOf(const Overview& overview);
std::string TextOf(const Overview& overview, bool with_history);

Json JsonOf(const Answer& answer);
std::string TextOf(const Answer& answer);

}  // namespace ark::gray
