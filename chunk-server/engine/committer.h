#pragma once

#include <functional>
#include <optional>

#include "base/disk.h"
#include "base/loop.h"
#include "chunk-server/engine/engine.h"
#include "chunk-server/engine/layout.h"
#include "chunk-server/engine/readers.h"
#include "chunk-server/engine/recycled.h"

namespace ark::engine {

// Consecutive log blocks and the data that they name, made durable by one sync.
struct Batch {
  struct Run {
    Location location;
    Buffer data;
  };

  Batch(Loop& loop, Position first) : start(first), durable(loop) {}
  Position end() const { return start + log.size(); }

  Position start;
  Vector<Buffer> log;
  Vector<Run> runs;
  // Bounds on the runs, so that many reads need not search them.
  Location lowest = UINT32_MAX;
  Location highest = 0;
  std::uint64_t data_bytes = 0;
  bool closed = false;
  Position checkpoint_start = 0;  // Replay may begin here once the batch is durable.
  // Set if it or a later batch reuses blocks that earlier ones replaced. It then waits until those
  // are proven durable, and the reads before this ticket have finished.
  std::optional<std::uint64_t> barrier;
  WaitQueue durable;
};

// Makes every write to the disk, in rounds that do not overlap. A round writes any of: the oldest
// batch, the mirror of log blocks that are already durable, and one superblock; and then syncs.
//
// A batch is *proven* once the next one, or its own mirror, is durable. Recovery takes a proven
// batch on trust, and any other only if its data is whole.
class Committer {
 public:
  // The log must be durable and mirrored up to `superblock.durable_end`. `close_newest` is called
  // to close the newest batch when the disk is ready for it.
  Committer(Loop& loop, Disk& disk, const Geometry& geometry, const Superblock& superblock,
            Readers& readers, EngineCounts& counts, std::function<void()> close_newest);

  // The batch that takes new changes, begun if the newest one is closed.
  Batch& OpenBatch();
  bool has_open_batch() const { return !batches_.empty() && !batches_.back().closed; }
  void AddData(Location location, Buffer data);
  // A block that is not yet durable, or nothing.
  Bytes Buffered(Location location) const;

  // Both cover the batches that exist at the call. The second also waits for their mirror, and
  // for both superblocks to vouch for them.
  Task<Status> WaitUntilDurable();
  Task<Status> WaitUntilAnchored();

  const Status& health() const { return health_; }
  Position proven_end() const { return proven_end_; }

 private:
  struct Round {
    Batch* batch = nullptr;
    bool mirror = false;
    std::optional<Copy> superblock;
  };
  using Writes = Vector<Task<Status>>;

  Task<> Run();
  Round Plan();
  Task<Status> Perform(const Round& round);
  void WriteLog(Copy copy, Position position, std::span<const Buffer> blocks, Writes& writes);
  void WriteData(const Batch& batch, Writes& writes);
  void Finish(const Round& round);
  void Retire(Batch& batch);
  void Fail(const Error& error);
  Position mirrored_end() const { return durable_end_ - unmirrored_.size(); }

  Loop& loop_;
  Disk& disk_;
  const Geometry geometry_;
  Readers& readers_;
  EngineCounts& counts_;
  std::function<void()> close_newest_;

  Deque<Batch> batches_;
  Position durable_end_;
  Position proven_end_;
  Vector<Buffer> unmirrored_;  // The last durable log blocks.
  bool mirror_due_ = false;

  Superblock superblock_;
  std::optional<Copy> superblock_due_;  // The copy of superblock_ to write next.
  Position checkpoint_start_;           // The newest durable one.
  Position log_start_;                  // In both superblocks: the log before it may be reused.
  Position anchored_end_;               // In both superblocks, as their durable_end.
  bool anchor_due_ = false;

  Status health_;
  WaitQueue work_;
  WaitQueue round_done_;
  Deferred wake_;
  Timer mirror_timer_;
  Timer anchor_timer_;
  Task<> runner_;
};

}  // namespace ark::engine
