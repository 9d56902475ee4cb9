#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace ark {

struct StormOutcome {
  std::string violation;  // Empty if every promise was kept.
  // Every fault that the storm can cause and every rare path that it looks for, with how often it
  // was reached, which may be never.
  std::map<std::string, std::uint64_t> reached;
};

struct StormOptions {
  std::uint64_t seed = 0;
  bool ignore_syncs = false;  // Devices lie about flushing, which the storm should expose.
};

// Runs checked guests on a random cluster under a random mix of faults, lets it heal, and audits
// it. The same options give the same run.
StormOutcome RunStorm(StormOptions options);

}  // namespace ark
