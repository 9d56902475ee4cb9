#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "agent/history/feed.h"
#include "agent/history/intake.h"
#include "agent/history/shared_reads.h"
#include "agent/history/wall_clock.h"
#include "base/turnstile.h"
#include "client/block_device.h"
#include "proto/history/store_api.h"

namespace ark {

using StoreId = Id<struct StoreTag, std::uint32_t>;

// One store's copy of one lane.
struct LaneHome {
  std::uint32_t lane = 0;
  StoreId store{};
  friend auto operator<=>(const LaneHome&, const LaneHome&) = default;
};

// All that one volume's history needs from the rest of the cluster. Every call ends in bounded
// time.
class Surroundings {
 public:
  virtual ~Surroundings() = default;

  // See StoreApi.
  virtual Task<Result<StreamPosition>> OpenHistory(LaneHome home) = 0;
  virtual Task<Result<StreamPosition>> Append(LaneHome home, std::uint64_t serial,
                                              std::vector<SharedBatch> batches) = 0;
  // The live disk, for a reader that is not the writer.
  virtual std::unique_ptr<BlockDevice> OpenDisk(std::uint64_t size) = 0;
  // Tee::ChangesAfter(), if that epoch's writer is attached here.
  virtual Task<Result<std::vector<ByteRange>>> AskWriter(Stamp since) = 0;
  // An epoch such that no later one had changed the disk when this was called.
  virtual Task<Result<WriterEpoch>> NewestEpoch() = 0;

  struct Fenced {
    WriterEpoch epoch;
    std::uint64_t size = 0;
  };
  // Makes sure that no change of `epoch` or an earlier one can still arrive. kBusy if a writer may
  // be alive: a guest is never fenced for the sake of its history.
  virtual Task<Result<Fenced>> FenceDeadWriter() = 0;
};

// Evidence about one moment, without which no store is told that time has passed: a writer that
// looks idle from here may have been replaced from another host.
struct Proof {
  BootTime moment{};
  WriterEpoch epoch{};  // The newest at that moment.
  WallTime time{};      // The moment, or a little later.
  // If known, the feed entry at whose start the disk stood at `time`.
  std::optional<std::uint64_t> entry{};
};

// What this host knows of one volume's changes, shared by the streams to its stores.
class Source {
 public:
  Source(Loop& loop, WallClock& wall, FeedBudget& budget, Surroundings& surroundings,
         std::uint32_t lanes, std::function<void()> on_news);

  // Replaces any other ring.
  void Attach(WriterEpoch epoch, RingMemory ring, std::function<bool()> paused);
  void Wake();
  // `ended` says that the writer will submit nothing more. Returns whether its epoch was sealed.
  bool Detach(bool ended);
  // Learnt from the manager.
  void NoteEpoch(WriterEpoch epoch);

  Task<Result<Proof>> Prove(BootTime moment);
  // Ends the feed with a sealed place in the newest epoch, if there is no live writer.
  Task<Status> Settle();
  // Whether the tail is, or will soon be, the disk's present state.
  bool follows_disk() const;

  Loop& loop() const { return loop_; }
  const WallClock& wall() const { return wall_; }
  Surroundings& surroundings() const { return surroundings_; }
  SharedReads& reads() { return reads_; }
  Feed& feed() { return feed_; }
  const Feed& feed() const { return feed_; }
  WriterEpoch newest_epoch() const { return newest_; }
  // The epoch of the ring, unless this host also had the one before it.
  WriterEpoch first_epoch() const { return first_; }
  bool attached() const { return intake_.has_value(); }

 private:
  Loop& loop_;
  WallClock& wall_;
  Surroundings& surroundings_;
  std::function<void()> on_news_;
  Feed feed_;
  SharedReads reads_;
  std::optional<Intake> intake_;
  WriterEpoch newest_;
  WriterEpoch first_;
  std::optional<Proof> proof_;
  Turnstile proving_;
  Turnstile settling_;
};

}  // namespace ark
