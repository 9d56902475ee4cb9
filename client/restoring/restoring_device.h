#pragma once

#include <functional>
#include <memory>

#include "base/loop.h"
#include "client/block_device.h"

namespace ark {

struct RestoringOptions {
  // Absent blocks read from the parent below this offset, and as zeros from it on.
  std::uint64_t parent_size = 0;
  bool filled = false;  // Known already, so neither function below is called.
  // Opens the parent at once and watches for the end of the fill, so that a guest does not depend
  // on the control plane when it reads.
  bool eager = false;
  // Whether what is read from the parent is also stored in the volume.
  bool copy_on_read = true;
  // How long a call waits for a parent that is out of reach. Zero is for ever, as a guest wants.
  Duration stall_limit{};
  // Called at the first need, and again after a failure.
  std::function<Task<Result<std::shared_ptr<BlockDevice>>>()> open_parent{};
  // True once the fill has finished, after which the parent may vanish. False if in doubt.
  std::function<Task<bool>()> is_filled{};
};

// A volume whose absent blocks are those of a parent point. Every change goes to `own` and is as
// durable as on any volume; only a change to part of an absent block, or a very large zeroing,
// needs the parent. `own` must refuse the former with kOutOfRange.
//
// Nothing here is remembered across a crash: which blocks are present in `own` is the only state.
std::unique_ptr<BlockDevice> OpenRestoring(Loop& loop, std::unique_ptr<BlockDevice> own,
                                           RestoringOptions options);

}  // namespace ark
