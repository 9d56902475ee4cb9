#pragma once

#include <cstdint>
#include <string>

#include "cli/command.h"

namespace ark {

struct DryRun {
  Json json;          // The estimate is added to it.
  std::string deed;   // "restore db@14:03:07 as db2"
  std::string place;  // "on each replica"
  std::uint64_t size = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t bytes_per_second = 0;  // Zero for no limit.
};

// Reports the space and the time that a restore would take.
void ReportDryRun(const Invocation& call, DryRun run);

}  // namespace ark
