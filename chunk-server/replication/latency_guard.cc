#include "chunk-server/replication/latency_guard.h"

#include <algorithm>
#include <cmath>

namespace ark {
namespace {

constexpr int kStepsMax = 4;
// The share of requests that may be over the limit: a little under the 1% that is promised.
constexpr double kCreditPerFastRequest = 0.0085;
// Small, so that a quiet hour cannot be spent in one bad second.
constexpr double kCreditMax = 2;
// Bounds how long a stall that was not repair's doing holds repair back.
constexpr double kDebtMax = 64;
// However unhappy guests are, repair rests only this many times as long as its last step took.
constexpr int kRestRoutine = 100;
constexpr int kRestLastCopy = 3;
constexpr Duration kRestMax = 2s;

constexpr std::uint32_t kQuietSamplesMin = 256;
constexpr std::uint32_t kQuietSamplesMax = 16384;
// Reports arrive with the client's next request, so a little late.
constexpr Duration kQuietAfter = 100ms;
constexpr double kBucketsPerOctave = 8;

constexpr double kIdleRequestsPerSecond = 20;
constexpr double kIdleWaitShare = 0.05;

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

LatencyGuard::Step::~Step() {
  if (queued_) --guard_.urgent_waiting_;
  if (!started_) return;
  --guard_.running_;
  guard_.last_work_ = guard_.last_step_ended_ = guard_.loop_.Now();
  guard_.last_step_took_ = guard_.last_step_ended_ - *started_;
  guard_.changed_.WakeAll();
}

Task<> LatencyGuard::Step::Start() {
  queued_ = urgency_ != Urgency::kRoutine;
  if (queued_) ++guard_.urgent_waiting_;
  while (!guard_.MayStart(urgency_)) {
    const bool paused = guard_.paused_ && urgency_ == Urgency::kRoutine;
    co_await guard_.changed_.WaitFor(paused ? 10s : 20ms);
  }
  if (std::exchange(queued_, false)) --guard_.urgent_waiting_;
  ++guard_.running_;
  started_ = guard_.loop_.Now();
}

void LatencyGuard::Configure(Duration limit, bool paused) {
  fixed_limit_ = limit;
  if (std::exchange(paused_, paused) != paused) changed_.WakeAll();
}

bool LatencyGuard::MayStart(Urgency urgency) {
  if (running_ >= kStepsMax) return false;
  if (urgency == Urgency::kRoutine && (paused_ || urgent_waiting_ > 0)) return false;
  if (urgency == Urgency::kBlocksGuests || GuestsAreIdle() || credit_ > 0) return true;
  const int rest = urgency == Urgency::kRoutine ? kRestRoutine : kRestLastCopy;
  return running_ == 0 &&
         loop_.Now() - last_step_ended_ >= std::min(last_step_took_ * rest, kRestMax);
}

bool LatencyGuard::GuestsAreIdle() {
  const BootTime now = loop_.Now();
  const double fade = std::exp(-2 * Seconds(now - std::exchange(faded_, now)));
  recent_requests_ *= fade;
  recent_wait_seconds_ *= fade;
  // A guest that repair has slowed down sends few requests, but waits for them all the time.
  return 2 * recent_requests_ < kIdleRequestsPerSecond && 2 * recent_wait_seconds_ < kIdleWaitShare;
}

void LatencyGuard::Record(Duration latency) {
  const BootTime now = loop_.Now();
  if (now - faded_ > 50ms) GuestsAreIdle();
  recent_requests_ += 1;
  recent_wait_seconds_ += Seconds(std::min<Duration>(latency, 100ms));
  if (running_ == 0 && now - latency - last_work_ > kQuietAfter) RecordQuiet(latency);
  if (limit() == Duration::zero()) return;

  const bool had_credit = credit_ > 0;
  credit_ =
      std::clamp(credit_ + (latency > limit() ? -1 : kCreditPerFastRequest), -kDebtMax, kCreditMax);
  if (!had_credit && credit_ > 0) changed_.WakeAll();
}

void LatencyGuard::RecordQuiet(Duration latency) {
  const double octaves = std::log2(std::max(1.0, Seconds(latency) * 1e6));
  ++quiet_[std::min(static_cast<std::size_t>(octaves * kBucketsPerOctave), kBuckets - 1)];
  if (++quiet_count_ % kQuietSamplesMin != 0) return;

  std::uint32_t total = 0;
  for (const std::uint32_t count : quiet_) total += count;
  std::size_t bucket = kBuckets - 1;
  for (std::uint32_t above = quiet_[bucket]; above <= total / 100;) above += quiet_[--bucket];
  // The bucket's lower edge, which errs on the guests' side.
  const double p99_us = std::exp2(static_cast<double>(bucket) / kBucketsPerOctave);
  quiet_limit_ = Duration(static_cast<std::int64_t>(1.5 * p99_us * 1e3));
  if (total >= kQuietSamplesMax) {
    for (std::uint32_t& count : quiet_) count /= 2;
  }
}

}  // namespace ark
