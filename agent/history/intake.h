#pragma once

#include <functional>
#include <optional>

#include "agent/history/feed.h"
#include "agent/history/lane_batches.h"
#include "agent/history/wall_clock.h"
#include "base/loop.h"
#include "proto/agent/ring.h"
#include "proto/history/batch.h"

namespace ark {

// Moves one ring's records into a feed, as compressed batches with wall times. It polls while the
// writer is busy, and otherwise sleeps until Wake().
class Intake {
 public:
  struct Hooks {
    std::function<void()> on_fed{};
    // While true the ring is left to fill, which holds back a writer that has asked for that.
    std::function<bool()> paused{};
  };

  Intake(Loop& loop, WallClock& wall, Feed& feed, WriterEpoch epoch, RingMemory ring, Hooks hooks);

  void Wake();
  // If every change submitted up to `time` can be put in the feed now, does that. The result is a
  // later time at which the feed's tail was the disk's state, unless a newer writer had begun.
  std::optional<WallTime> Flush(BootTime time);
  // For a writer that has ended: takes in the rest. True if that was all that it ever submitted.
  bool Finish();

  WriterEpoch epoch() const { return epoch_; }
  // The ring was malformed, and is no longer read.
  const std::optional<Error>& failure() const { return failure_; }

 private:
  void Poll();
  // Returns whether there were any records.
  bool Drain();
  void Take(const RingRecord& record, Bytes payload, BootTime now);
  // Times must be given in order: this records the clock steps before each.
  WallTime WallTimeOf(BootTime time);
  void Add(const Record& record, Bytes data = {});
  void CloseBatch();

  Loop& loop_;
  WallClock& wall_;
  Feed& feed_;
  WriterEpoch epoch_;
  RingReader ring_;
  Hooks hooks_;
  WallClock::Era era_;
  std::optional<Error> failure_;
  std::optional<Place> place_;  // After the last record; nothing before the ring's first.
  BootTime through_;            // No later record is given this time or an earlier one.
  bool withheld_ = true;        // When last drained, the writer had more than the ring.
  LaneBatches batch_;
  BootTime batch_opened_;
  Timer poll_;
};

}  // namespace ark
