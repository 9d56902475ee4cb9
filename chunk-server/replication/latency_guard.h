#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "base/loop.h"
#include "proto/store_turn.h"

namespace ark {

// Paces one server's background work by the latency that guests report.
//
// "p99 under the limit" means that at most one request in a hundred is over it. So each request
// under the limit earns a little credit, each one over it costs about a hundred times that, and the
// share of time given to background work follows the credit. The limit is the operator's, or else
// 1.5 times the p99 of requests that overlapped no background work here. Reads and writes are
// judged apart, or slow writes would hide whatever happens to reads.
class LatencyGuard {
 public:
  // The most urgent first.
  enum class Urgency : std::uint8_t {
    kBlocksGuests,  // Guests wait for it, so it is not paced.
    kLastCopy,      // Has a larger guaranteed share.
    kRoutine,
    kFill,  // Routine, but with a pause of its own.
  };

  // Background work that goes step by step. Among equally urgent jobs the oldest goes first, so few
  // are half done at any time.
  class Job {
   public:
    Job(LatencyGuard& guard, Urgency urgency);
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;
    ~Job();

    // Ends the step before, and waits for the next one's turn. Returns how many blocks of data that
    // step may move.
    Task<std::uint32_t> NextStep();

   private:
    friend class LatencyGuard;
    void EndStep();

    LatencyGuard& guard_;
    const Urgency urgency_;
    const std::pair<Urgency, std::uint64_t> rank_;
    std::optional<BootTime> started_;
    WaitQueue turn_;
  };

  explicit LatencyGuard(Loop& loop) : loop_(loop) {}

  // A `limit` of zero is automatic. A pause holds back routine work only.
  void Configure(Duration limit, bool paused);
  void Record(bool read, Duration latency);
  // Another server's background work is using this one.
  void NoteForeignWork() { last_work_ = loop_.Now(); }
  // A store's merging gets the same duty as work here. A pause does not hold it.
  StoreTurn AnswerStore(const StoreTurnRequest& request);

 private:
  class QuietLatency {
   public:
    void Add(Duration latency);
    // Zero until enough requests have been seen.
    Duration p99() const { return p99_; }

   private:
    // Buckets are an eighth of an octave of microseconds wide.
    std::array<std::uint32_t, 256> buckets_{};
    std::uint32_t count_ = 0;
    Duration p99_{};
  };

  // Zero if a step may start now, and otherwise when to ask again.
  Duration Delay(Urgency urgency);
  double Duty(Urgency urgency) const;
  bool IsListening() const;
  bool GuestsAreIdle();
  // Of the waiting jobs that are not paused.
  Job* First() const;
  void WakeFirst();

  Loop& loop_;
  Duration fixed_limit_{};
  bool paused_ = false;
  double credit_ = 0;
  QuietLatency quiet_reads_;
  QuietLatency quiet_writes_;
  BootTime last_judged_;

  // Guests' requests, and the time that they waited, fading over about a second.
  double recent_requests_ = 0;
  double recent_wait_seconds_ = 0;
  BootTime faded_;

  std::map<std::pair<Urgency, std::uint64_t>, Job*> waiting_;
  std::uint64_t jobs_ = 0;
  int running_ = 0;
  BootTime last_work_;
  BootTime last_step_ended_;
  BootTime store_asked_;
  Duration last_step_took_{};
};

}  // namespace ark
