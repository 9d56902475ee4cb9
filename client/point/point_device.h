#pragma once

#include <functional>
#include <memory>

#include "base/loop.h"
#include "base/network.h"
#include "client/block_device.h"
#include "proto/history/point.h"

namespace ark {

struct PointOptions {
  // How long a read waits while no home of its lane can be reached, before it fails. With zero
  // it waits until one returns.
  Duration stall_limit = 30s;
  // Optional. Called while no home can be reached, to learn where the stores are now: it resolves
  // the same point again.
  std::function<Task<Result<PointDescriptor>>()> relocate{};
};

// The homes of a lane take turns at stripes of this size, so that neighbouring reads share one
// store's caches and read-ahead.
inline constexpr std::uint64_t kHomeStripeBytes = 8 * kMiB;

// A point in the stores, as a device whose changes fail with kReadOnly. It reads from all homes,
// turns to another when one is away or its copy is damaged, reconnects, and checks every block.
class PointDevice : public BlockDevice {
 public:
  // The blocks that `range` touches, verified, in the memory that they arrived in and with the
  // store's checksums. The range lies within one aligned MiB.
  virtual Task<Result<Blocks>> ReadBlocks(ByteRange range) = 0;
};

// Fails at once if no home of some lane can open the point.
Task<Result<std::unique_ptr<PointDevice>>> OpenPoint(Loop& loop, Network& network,
                                                     PointDescriptor point,
                                                     PointOptions options = {});

}  // namespace ark
