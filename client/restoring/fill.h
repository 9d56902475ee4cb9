#pragma once

#include <functional>

#include "base/loop.h"
#include "client/block_device.h"

namespace ark {

struct FillOptions {
  std::uint64_t parent_size = 0;       // As in RestoringOptions.
  std::uint64_t bytes_per_second = 0;  // Zero for no limit.
  // Counts the parent's data, whether it had to be copied or was present already.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
};

// Copies the parent's data into the blocks of `own` that are absent. Once it has succeeded, absent
// blocks may be read as zeros.
//
// It never changes what the volume reads as, so it needs no writer's rights, and any number may run
// beside a guest. It may be cancelled or fail anywhere: the next run skips what is present.
Task<Status> FillFromParent(Loop& loop, BlockDevice& own, BlockDevice& parent, FillOptions options);

}  // namespace ark
