#pragma once

#include <algorithm>

#include "base/buffer.h"
#include "base/copy.h"
#include "base/units.h"

namespace ark {

// Joins a stream's small pieces into runs, and hands each finished run to `queue`. The stream ends
// the run before it queues anything else, which keeps the order.
class SendGatherer {
 public:
  // Copying a small piece costs less than giving the kernel another iovec.
  static constexpr std::size_t kCopyBytesMax = 512;

  template <typename Queue>
  void Add(Bytes bytes, Queue queue) {
    if (scratch_.size() - used_ < bytes.size()) {
      EndRun(queue);
      scratch_ = Buffer::Allocate(std::max(kScratchBytes, bytes.size()));
      used_ = 0;
    }
    CopyBytes(bytes, scratch_.data() + used_);
    used_ += bytes.size();
    run_bytes_ += bytes.size();
  }

  template <typename Queue>
  void EndRun(Queue queue) {
    if (run_bytes_ == 0) return;
    queue(scratch_.Slice(used_ - run_bytes_, run_bytes_));
    run_bytes_ = 0;
  }

  // Added, and not queued yet.
  std::size_t run_bytes() const { return run_bytes_; }

 private:
  static constexpr std::size_t kScratchBytes = 16 * kKiB;

  Buffer scratch_;
  std::size_t used_ = 0;
  std::size_t run_bytes_ = 0;
};

}  // namespace ark
