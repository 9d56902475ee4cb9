#pragma once

#include <cstddef>

namespace ark {

// Sets how much returned memory the calling thread keeps for TakeMemory() from now on.
void LimitIdleMemory(std::size_t bytes);

}  // namespace ark
