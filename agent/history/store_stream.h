#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "agent/history/range_set.h"
#include "agent/history/source.h"
#include "proto/history/batch.h"

namespace ark {

// Brings one store's history of one lane up to date, and keeps it there. It assumes nothing
// about the store: after any failure it asks where the history stands.
//
// Where the feed does not reach back to the store, it declares a gap up to the feed's tail, and
// then alternates between sending records and copying what changed. A copy is read only after every
// record before it was acknowledged, so it is never older than they are, and what is newer in it
// comes again as a later record. The gap ends once the records have passed the last copy's read.
class StoreStream {
 public:
  StoreStream(Source& source, LaneHome home, std::function<void()> on_progress);

  // The feed or the newest epoch has changed.
  void Wake();
  // Asks, until `until`, for the store to hold `moment` as a point.
  void Demand(BootTime moment, BootTime until, bool durable);
  // The store may have restarted or been replaced.
  void Recheck();

  struct Reached {
    BootTime moment{};
    WallTime time{};
  };
  const Reached& reached(bool durable) const { return durable ? durable_ : reached_; }
  // The first feed entry that it still needs; none if it has fallen off the feed.
  std::optional<std::uint64_t> cursor() const;
  const std::optional<StreamPosition>& position() const { return position_; }
  // It has nothing to send, and the store has the disk's latest state.
  bool up_to_date() const;
  // Why it cannot go on: by a failure since `since`, or a call unanswered for `patience`.
  std::optional<std::string> Stall(BootTime since, Duration patience) const;
  // What it is waiting for otherwise, or nothing.
  const std::string& waiting_for() const { return waiting_for_; }

 private:
  // An append in the making, with the position that it leads to.
  struct Draft {
    StreamPosition at;
    std::uint64_t cursor = 0;
    std::vector<SharedBatch> batches{};
    BatchBuilder open{};

    void Add(RecordKind kind, Stamp stamp, WallTime time, std::uint64_t length = 0);
    // A tick, mark or valid at the head.
    void Vouch(RecordKind kind, WallTime time, ClockSetting clock);
    void CloseBatch();
    bool empty() const { return batches.empty() && open.empty(); }
  };

  Task<> Run();
  // Returns how long it may rest if nothing wakes it.
  Task<Result<Duration>> Step();
  Task<Status> Open();
  // Adds the entries that follow on. False if it stopped at changes that are missing.
  bool Gather(Draft& draft);
  Task<Status> Bridge();
  Task<Status> Copy(Draft& draft);
  Task<Status> Send(Draft& draft);
  Task<Result<StreamPosition>> Await(Task<Result<StreamPosition>> call);
  std::optional<BootTime> MomentToProve() const;
  bool demanded() const;

  Source& source_;
  Loop& loop_;
  LaneHome home_;
  std::function<void()> on_progress_;

  std::optional<StreamPosition> position_;  // As last heard.
  bool opened_ = false;
  std::uint64_t cursor_;
  int refusals_ = 0;
  // In a gap: outside of it, the store has the disk as at its head, or newer.
  RangeSet dirty_;
  bool dirty_known_ = false;
  BootTime copied_at_;  // No copy in the store was read later.
  std::optional<BootTime> hole_seen_;

  BootTime demand_;
  BootTime durable_demand_;
  BootTime demand_until_;
  Reached reached_;
  Reached durable_;

  std::optional<Error> failure_;
  BootTime failed_at_;
  std::optional<BootTime> calling_since_;
  bool silent_ = false;  // The last call was never answered.
  std::string waiting_for_;
  bool news_ = false;
  bool urgent_ = false;  // Worth trying again at once, even after a failure.
  WaitQueue wake_;
  Task<> task_;
};

}  // namespace ark
