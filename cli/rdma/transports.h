#pragma once

// The part of `ark status` that says how the chunk servers' connections travel, and why.

#include <string>

#include "base/text/json.h"
#include "proto/control/manager.pb.h"

namespace ark {

Json TransportsAsJson(const v1::ClusterStatus& status);
// Devices whose connections are alike share a row.
std::string TransportsAsText(const v1::ClusterStatus& status);

}  // namespace ark
