#pragma once

#include <map>
#include <optional>
#include <vector>

#include "agent/history/source.h"
#include "agent/history/store_stream.h"
#include "proto/agent/history_control.h"

namespace ark {

// Keeps one volume's history in its home stores: from a writer's ring while there is one, and by
// catching up whenever a store is behind. It lives on one loop, and reaches the cluster only
// through its Surroundings, so the simulator runs it as it is.
class Protector {
 public:
  Protector(Loop& loop, WallClock& wall, FeedBudget& budget, Surroundings& surroundings,
            std::uint32_t lanes);

  void SetHomes(const std::vector<LaneHome>& homes);
  void Recheck(StoreId store);
  void NoteEpoch(WriterEpoch epoch) { source_.NoteEpoch(epoch); }

  // A `bulk` writer is held back while a working store lags.
  void Attach(WriterEpoch epoch, RingMemory ring, bool bulk);
  void Doorbell() { source_.Wake(); }
  // See Source::Detach().
  bool Detach(bool ended) { return source_.Detach(ended); }
  // For a writer that has ended in good order: seals, and waits until the working stores have that.
  Task<> Close(Duration limit);

  // Makes the present a point, and reports how far that got within `limit`.
  Task<ProtectionReport> Sync(SyncMode mode, Duration limit);
  // Asks for the same without waiting.
  void Tick();
  // Changes whenever the volume does.
  std::uint64_t progress() const { return source_.feed().end(); }
  // From what is known, without asking the stores.
  ProtectionReport Report() const;
  // Likewise, and of the lane that is worst off.
  struct Coverage {
    // Zero if a working store has every change. Unknown until some store has answered.
    std::optional<Duration> point_age{};
    std::uint32_t copies = 0;  // Homes that are working, and in no gap.
    std::uint32_t homes = 0;
  };
  Coverage Cover() const;
  // Some store that is working has yet to take entries of the feed.
  bool sending() const;

 private:
  // Some store that is working is further behind than a busy guest keeps it.
  bool busy() const;
  void OnProgress();
  bool Lagging() const;
  // Of the lane that is worst off.
  ProtectionReport Behind(BootTime since, Duration patience) const;
  ProtectionReport LaneBehind(std::uint32_t lane, BootTime since, Duration patience) const;

  Loop& loop_;
  WaitQueue progress_;
  Source source_;
  std::map<LaneHome, StoreStream> streams_;
};

}  // namespace ark
