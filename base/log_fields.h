#pragma once

#include <string>
#include <string_view>

namespace ark {

// The members of a JSON log record that come from its message, on one line and without braces:
// "message", and "volume", "store", "device", "agent" or "pool" for the first of each kind that it
// names in the usual way, as in "volume 'db'". Any bytes give valid JSON.
std::string LogFields(std::string_view message);

}  // namespace ark
