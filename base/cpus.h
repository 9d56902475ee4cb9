#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace ark {

// "2,4-7", as for isolcpus. The order is kept, and a CPU may be named twice.
Result<std::vector<unsigned>> ParseCpus(std::string_view text);
std::string FormatCpus(std::span<const unsigned> cpus);

// The CPU need not be in the process's affinity mask, which isolated ones never are.
Status PinThisThread(unsigned cpu);
// Whether threads could be pinned to each of them. The caller's own affinity ends as it was.
Status CheckCpus(std::span<const unsigned> cpus);

}  // namespace ark
