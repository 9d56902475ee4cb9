#pragma once

// The manager never reaches a pool that is outside Ark. It goes by what the agents say.

#include <cstddef>
#include <string>
#include <vector>

#include "manager/leader.h"

namespace ark {

struct ExternalFacts {
  std::size_t reaching = 0;          // Agents that can use the pool.
  std::vector<std::string> cut_off;  // The names of those that cannot,
  std::string failure;               // and what one of them says.
  v1::ExternalPoolReport report;     // The worst of those that reach it.
  std::size_t unfreed = 0;           // Removed volumes that still take space.
};

ExternalFacts SurveyExternal(const Leader& leader, PoolId pool);

}  // namespace ark
