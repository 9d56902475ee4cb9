#pragma once

#include <functional>

namespace ark {

// Called between small pieces of background work, and returns when the work may go on. Work that is
// `behind` gets a larger share of the time. True if it is giving way to guests just now.
using Pace = std::function<bool(bool behind)>;

}  // namespace ark
