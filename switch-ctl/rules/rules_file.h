#pragma once

// A service's rules as a TOML file; see docs/gray-rules.md.

#include <string>
#include <string_view>

#include "base/result.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

// What they return has passed CheckRules(). A failure of the content starts with "PATH:LINE: ".
Result<Rules> ParseRules(std::string_view text, const std::string& path);
Result<Rules> ReadRules(const std::string& path);

}  // namespace ark::gray
