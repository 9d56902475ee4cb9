#include "chunk-server/replication/latency_guard.h"

#include <algorithm>
#include <cmath>

#include "chunk-server/replication/messages.h"

namespace ark {
namespace {

constexpr int kStepsMax = 4;
// A fill's data has arrived before its step begins, so more steps cost no memory.
constexpr int kLoneFillStepsMax = 16;
// A request that meets a step waits for about as long as the step takes, so among guests steps are
// small: a whole shard would put every such request over the limit.
constexpr std::uint32_t kGentleStepBlocks = 32;

// The share of requests that may be over the limit: a little under the 1% that is promised.
constexpr double kCreditPerFastRequest = 0.0075;
// The duty is the mean number of steps under way. These credits span duties of 1/128 to kStepsMax.
constexpr double kDutyAtNoCredit = 0.125;
constexpr double kCreditPerDoubling = 3;
constexpr double kCreditMin = -4 * kCreditPerDoubling;
constexpr double kCreditMax = 5 * kCreditPerDoubling;
constexpr double kLastCopyDutyMin = 0.25;
constexpr Duration kRestMax = 1s;
constexpr Duration kRecheckPeriod = 20ms;
// A store's turns: short among guests, as steps are, and long enough to be worth the asking.
constexpr Duration kGentleTurn = 2ms;
constexpr Duration kIdleTurn = 50ms;

constexpr std::uint32_t kQuietSamplesMin = 256;
constexpr std::uint32_t kQuietSamplesMax = 16384;
// Reports arrive with the client's next request, so a little late.
constexpr Duration kQuietAfter = 100ms;
constexpr double kBucketsPerOctave = 8;
constexpr Duration kListenPeriod = 1s;
constexpr Duration kListenTime = 500ms;

constexpr double kIdleRequestsPerSecond = 20;
constexpr double kIdleWaitShare = 0.05;

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

LatencyGuard::Job::Job(LatencyGuard& guard, Urgency urgency)
    : guard_(guard),
      urgency_(urgency),
      rank_(std::min(urgency, Urgency::kRoutine), ++guard.jobs_),
      turn_(guard.loop_) {}

LatencyGuard::Job::~Job() {
  guard_.waiting_.erase(rank_);
  EndStep();
  guard_.WakeFirst();
}

void LatencyGuard::Job::EndStep() {
  if (!started_) return;
  --guard_.running_;
  guard_.last_work_ = guard_.last_step_ended_ = guard_.loop_.Now();
  guard_.last_step_took_ = guard_.last_step_ended_ - *started_;
  started_.reset();
}

Task<std::uint32_t> LatencyGuard::Job::NextStep() {
  EndStep();
  guard_.waiting_[rank_] = this;
  guard_.WakeFirst();
  for (;;) {
    if (guard_.First() != this) {
      co_await turn_.Wait();
      continue;
    }
    if (urgency_ == Urgency::kFill && guard_.running_ < kLoneFillStepsMax &&
        guard_.GuestsAreIdle()) {
      break;
    }
    const Duration delay = guard_.Delay(rank_.first);
    if (delay == Duration::zero()) break;
    co_await turn_.WaitFor(delay);
  }
  guard_.waiting_.erase(rank_);
  guard_.WakeFirst();
  ++guard_.running_;
  started_ = guard_.loop_.Now();
  const bool flat_out = rank_.first == Urgency::kBlocksGuests || guard_.GuestsAreIdle();
  co_return flat_out ? kWindowBlocks : kGentleStepBlocks;
}

LatencyGuard::Job* LatencyGuard::First() const {
  for (const auto& [rank, job] : waiting_) {
    if (!paused_ || job->urgency_ != Urgency::kRoutine) return job;
  }
  return nullptr;
}

void LatencyGuard::WakeFirst() {
  if (Job* first = First()) first->turn_.WakeAll();
}

void LatencyGuard::Configure(Duration limit, bool paused) {
  fixed_limit_ = limit;
  paused_ = paused;
  WakeFirst();
}

Duration LatencyGuard::Delay(Urgency urgency) {
  // The end of a step wakes the first job.
  if (running_ >= kStepsMax) return 10s;
  if (urgency == Urgency::kBlocksGuests || GuestsAreIdle()) return {};
  if (urgency == Urgency::kRoutine && IsListening()) return kRecheckPeriod;

  const double duty = Duty(urgency);
  if (running_ + 1 <= duty) return {};
  if (running_ > 0) return kRecheckPeriod;
  const auto rest = std::chrono::duration_cast<Duration>(last_step_took_ * (1 / duty - 1));
  return std::clamp<Duration>(last_step_ended_ + std::min(rest, kRestMax) - loop_.Now(), {},
                              kRecheckPeriod);
}

double LatencyGuard::Duty(Urgency urgency) const {
  const double duty = kDutyAtNoCredit * std::exp2(credit_ / kCreditPerDoubling);
  return urgency == Urgency::kLastCopy ? std::max(duty, kLastCopyDutyMin) : duty;
}

StoreTurn LatencyGuard::AnswerStore(const StoreTurnRequest& request) {
  const auto micros = [](Duration time) { return static_cast<std::uint32_t>(time / 1us); };
  const Duration rested = request.rested_us * 1us;
  store_asked_ = loop_.Now();
  last_work_ = std::max(last_work_, store_asked_ - rested);
  const bool idle = GuestsAreIdle();
  if (!idle) {
    if (request.behind == 0 && IsListening()) return {.wait_us = micros(kRecheckPeriod)};
    const double duty = Duty(request.behind != 0 ? Urgency::kLastCopy : Urgency::kRoutine);
    const auto rest = std::chrono::duration_cast<Duration>(request.took_us * 1us * (1 / duty - 1));
    const Duration left = std::min(rest, kRestMax) - rested;
    if (left >= 1us) return {.wait_us = micros(std::min(left, kQuietAfter))};
  }
  last_work_ = store_asked_;
  return {.work_us = micros(idle ? kIdleTurn : kGentleTurn), .among_guests = idle ? 0U : 1U};
}

// Guests that began after the work did have no quiet p99, and those that have changed their ways
// have a wrong one. Work then stops for part of each second, to measure it. Going by the wall clock
// makes all servers stop together.
bool LatencyGuard::IsListening() const {
  const bool doubtful = credit_ < kCreditMin + 1 || loop_.Now() - last_judged_ > kListenPeriod;
  return fixed_limit_ == Duration::zero() && doubtful &&
         loop_.clock().WallNow().time_since_epoch() % kListenPeriod < kListenTime;
}

bool LatencyGuard::GuestsAreIdle() {
  const BootTime now = loop_.Now();
  const double fade = std::exp(-2 * Seconds(now - std::exchange(faded_, now)));
  recent_requests_ *= fade;
  recent_wait_seconds_ *= fade;
  // A guest that repair has slowed down sends few requests, but waits for them all the time.
  return 2 * recent_requests_ < kIdleRequestsPerSecond && 2 * recent_wait_seconds_ < kIdleWaitShare;
}

void LatencyGuard::Record(bool read, Duration latency) {
  const BootTime now = loop_.Now();
  if (now - faded_ > 50ms) GuestsAreIdle();
  recent_requests_ += 1;
  recent_wait_seconds_ += Seconds(std::min<Duration>(latency, 100ms));
  QuietLatency& quiet = read ? quiet_reads_ : quiet_writes_;
  if (running_ == 0 && now - latency - last_work_ > kQuietAfter) quiet.Add(latency);

  const Duration limit = fixed_limit_ != Duration::zero() ? fixed_limit_ : quiet.p99() * 3 / 2;
  if (limit == Duration::zero()) return;
  last_judged_ = now;
  // New work starts afresh: a quiet hour cannot be spent in one bad second, and a stall that was
  // not repair's doing does not hold it back.
  if (running_ == 0 && now - std::max(last_step_ended_, store_asked_) > 2 * kRestMax) {
    credit_ = 0;
    return;
  }
  credit_ =
      std::clamp(credit_ + (latency > limit ? -1 : kCreditPerFastRequest), kCreditMin, kCreditMax);
}

void LatencyGuard::QuietLatency::Add(Duration latency) {
  const double octaves = std::log2(std::max(1.0, Seconds(latency) * 1e6));
  ++buckets_[std::min(static_cast<std::size_t>(octaves * kBucketsPerOctave), buckets_.size() - 1)];
  if (++count_ % kQuietSamplesMin != 0) return;

  std::uint32_t total = 0;
  for (const std::uint32_t count : buckets_) total += count;
  std::size_t bucket = buckets_.size() - 1;
  for (std::uint32_t above = buckets_[bucket]; above <= total / 100;) above += buckets_[--bucket];
  // The bucket's lower edge, which errs on the guests' side.
  const double p99_us = std::exp2(static_cast<double>(bucket) / kBucketsPerOctave);
  p99_ = Duration(static_cast<std::int64_t>(p99_us * 1e3));
  if (total >= kQuietSamplesMax) {
    for (std::uint32_t& count : buckets_) count /= 2;
  }
}

}  // namespace ark
