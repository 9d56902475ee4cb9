#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "client/block_device.h"

namespace ark {

struct FillOptions {
  std::uint64_t parent_size = 0;       // As in RestoringOptions.
  std::uint64_t bytes_per_second = 0;  // Zero for no limit.
  std::size_t lanes = 1;               // Of the parent.
};

// One pass over a parent's data: it hands each part out once, and counts what comes back. The
// threads that fill a volume share it, and nothing else.
class FillPlan {
 public:
  static Task<Result<std::shared_ptr<FillPlan>>> Make(BlockDevice& parent, FillOptions options);
  // `spans` are ascending, and cover the parent's data.
  FillPlan(std::vector<ByteRange> spans, FillOptions options);

  std::uint64_t parent_size() const { return options_.parent_size; }
  // Both count the parent's data, whether it had to be copied or was present already.
  std::uint64_t total_bytes() const { return total_bytes_; }
  std::uint64_t done_bytes() const;

  // The data of one stripe, in ascending pieces that each lie within an aligned MiB; none if all is
  // handed out. Claims go round the lanes and their homes, so that all stores work at once.
  std::vector<ByteRange> Claim();
  // How long to wait before copying `bytes`. Time lost to a stall is not made up in a burst.
  Duration Pace(BootTime now, std::uint64_t bytes);
  void NoteDone(ByteRange piece);
  void NoteDamage(const Error& why);

  // Success only if every piece is done. Absent blocks may then be read as zeros.
  Status Outcome() const;

 private:
  std::vector<ByteRange> ClaimIn(std::size_t lane);

  const std::vector<ByteRange> spans_;
  const FillOptions options_;
  std::uint64_t total_bytes_ = 0;

  mutable std::mutex mutex_;
  std::vector<std::uint64_t> claimed_until_;  // For each lane.
  std::size_t turn_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::optional<Error> damage_;
  BootTime paid_until_;
};

}  // namespace ark
