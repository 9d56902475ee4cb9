#pragma once

#include <list>
#include <memory>

#include "base/loop.h"
#include "client/block_device.h"

namespace ark {

// After most breaks both homes of a lane lack the same ranges, and ask for them at about the same
// time. This reads each from the disk once.
class SharedReads {
 public:
  explicit SharedReads(Loop& loop) : loop_(loop) {}

  // The bytes as they were at some moment after every change up to `head` had finished. `finished`
  // is the highest stamp of which that is known now.
  Task<Result<Buffer>> Read(BlockDevice& disk, ByteRange range, Stamp head, Stamp finished);
  // Frees what nobody has come for.
  void Clear();

 private:
  struct Reading;

  Loop& loop_;
  std::list<std::shared_ptr<Reading>> unclaimed_;  // Oldest first.
  std::uint64_t unclaimed_bytes_ = 0;
};

}  // namespace ark
