#pragma once

#include <array>
#include <cstdint>

#include "base/loop.h"

namespace ark {

// Paces one server's background work by the latency that guests report.
//
// "p99 under the limit" means that at most one request in a hundred is over it. So each request
// under the limit earns a little credit, each one over it costs about a hundred times that, and
// background steps start only while there is credit. The limit is the operator's, or else 1.5 times
// the p99 of requests that overlapped no background work here.
class LatencyGuard {
 public:
  enum class Urgency : std::uint8_t {
    kRoutine,
    kLastCopy,      // Goes before routine work, and has a larger guaranteed share.
    kBlocksGuests,  // Guests wait for it, so it is not paced.
  };

  // One piece of background work, from Start() until destruction.
  class Step {
   public:
    Step(LatencyGuard& guard, Urgency urgency) : guard_(guard), urgency_(urgency) {}
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step();
    Task<> Start();

   private:
    LatencyGuard& guard_;
    Urgency urgency_;
    bool queued_ = false;
    std::optional<BootTime> started_;
  };

  explicit LatencyGuard(Loop& loop) : loop_(loop), changed_(loop) {}

  // A `limit` of zero is automatic. A pause holds back routine work only.
  void Configure(Duration limit, bool paused);
  void Record(Duration latency);
  // Another server's background work is using this one.
  void NoteForeignWork() { last_work_ = loop_.Now(); }
  // Zero until enough quiet requests have been seen.
  Duration limit() const { return fixed_limit_ != Duration::zero() ? fixed_limit_ : quiet_limit_; }

 private:
  // Buckets are an eighth of an octave of microseconds wide.
  static constexpr std::size_t kBuckets = 256;

  bool MayStart(Urgency urgency);
  bool GuestsAreIdle();
  void RecordQuiet(Duration latency);

  Loop& loop_;
  Duration fixed_limit_{};
  Duration quiet_limit_{};
  bool paused_ = false;
  double credit_ = 0;

  std::array<std::uint32_t, kBuckets> quiet_{};
  std::uint32_t quiet_count_ = 0;

  // Guests' requests, and the time that they waited, fading over about a second.
  double recent_requests_ = 0;
  double recent_wait_seconds_ = 0;
  BootTime faded_;

  int running_ = 0;
  int urgent_waiting_ = 0;
  BootTime last_work_;
  BootTime last_step_ended_;
  Duration last_step_took_{};
  WaitQueue changed_;
};

}  // namespace ark
