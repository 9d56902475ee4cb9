#include "agent/history/store_stream.h"

#include <algorithm>

#include "agent/history/catch_up.h"
#include "base/codec.h"

namespace ark {
namespace {

constexpr Duration kForEver = std::chrono::hours(1);
constexpr Duration kRetryMin = 20ms;
constexpr Duration kRetryMax = 1s;
constexpr Duration kProofRetry = 10ms;
constexpr Duration kSettleRetry = 200ms;
// How long the previous writer's agent gets to finish its epoch, as in a migration.
constexpr Duration kPredecessorGrace = 1s;
// A store that left one call unanswered for this long is waited for only briefly in the next.
constexpr Duration kSilenceMin = 2s;
constexpr Duration kSilentPatience = 200ms;
constexpr std::size_t kAppendBytes = 6 * kMiB;
// Records and pieces: a quarter of what a store takes.
constexpr std::size_t kAppendItems = 256 * kKiB;
// A store that keeps refusing the same records is given a gap instead.
constexpr int kRefusalsMax = 3;

bool Passed(const StreamPosition& at, const Place& place) {
  return at.head > place.stamp || (at.sealed && at.head.epoch == place.stamp.epoch);
}

bool IsRefusal(const Result<StreamPosition>& reply) {
  return reply.Is(ErrorCode::kInvalid) || reply.Is(ErrorCode::kStale);
}

}  // namespace

void StoreStream::Draft::Add(RecordKind kind, Stamp stamp, WallTime time, std::uint64_t length) {
  open.Add({.kind = kind,
            .stamp = stamp,
            .time = time,
            .offset = kind == RecordKind::kBegin ? at.head.epoch.value : 0,
            .length = length});
  at.head = stamp;
  if (kind == RecordKind::kSeal) at.sealed = true;
  if (kind == RecordKind::kBegin) {
    at.sealed = false;
    at.size = length;
  }
}

void StoreStream::Draft::Vouch(RecordKind kind, WallTime time, ClockSetting clock) {
  open.Add({kind, at.head, time, clock.boot, static_cast<std::uint64_t>(clock.offset.count())});
  if (kind == RecordKind::kValid) at.in_gap = false;
}

void StoreStream::Draft::CloseBatch() {
  if (!open.empty()) batches.push_back(std::make_shared<const std::string>(open.Finish()));
}

StoreStream::StoreStream(Source& source, LaneHome home, std::function<void()> on_progress)
    : source_(source),
      loop_(source.loop()),
      home_(home),
      on_progress_(std::move(on_progress)),
      cursor_(source.feed().begin()),
      wake_(loop_),
      task_(Run()) {}

void StoreStream::Wake() {
  news_ = true;
  if (!failure_) wake_.WakeAll();
}

void StoreStream::Demand(BootTime moment, BootTime until, bool durable) {
  if (moment <= (durable ? durable_demand_ : demand_) && until <= demand_until_) return;
  demand_ = std::max(demand_, moment);
  if (durable) durable_demand_ = std::max(durable_demand_, moment);
  demand_until_ = std::max(demand_until_, until);
  news_ = urgent_ = true;
  wake_.WakeAll();
}

void StoreStream::Recheck() {
  opened_ = false;
  news_ = urgent_ = true;
  wake_.WakeAll();
}

std::optional<std::uint64_t> StoreStream::cursor() const {
  if (cursor_ < source_.feed().begin()) return std::nullopt;
  return cursor_;
}

bool StoreStream::up_to_date() const {
  if (!position_ || position_->in_gap || cursor_ != source_.feed().end()) return false;
  if (position_->sealed && position_->head.epoch >= source_.newest_epoch()) return true;
  return source_.attached() && source_.follows_disk() && source_.feed().tail() &&
         position_->head == source_.feed().tail()->stamp;
}

std::optional<std::string> StoreStream::Stall(BootTime since, Duration patience) const {
  if (failure_ && failed_at_ >= since) return failure_->message();
  if (silent_) patience = std::min(patience, kSilentPatience);
  if (calling_since_ && loop_.Now() - *calling_since_ >= patience) {
    return "a store does not answer";
  }
  return std::nullopt;
}

bool StoreStream::demanded() const {
  return loop_.Now() < demand_until_ &&
         (reached_.moment < demand_ || durable_.moment < durable_demand_);
}

Task<> StoreStream::Run() {
  // Its owner is told of progress only once it has been constructed.
  co_await loop_.Yield();
  for (Duration backoff = kRetryMin;;) {
    news_ = urgent_ = false;
    const Result<Duration> rest = co_await Step();
    if (rest) {
      failure_.reset();
      backoff = kRetryMin;
    } else {
      failure_ = rest.error();
      failed_at_ = loop_.Now();
      opened_ = false;
      backoff = std::min(2 * backoff, demanded() ? kSettleRetry : kRetryMax);
    }
    on_progress_();
    if (rest ? news_ || *rest == Duration() : urgent_) {
      co_await loop_.Yield();
    } else {
      co_await wake_.WaitFor(rest ? *rest : backoff);
    }
  }
}

std::optional<BootTime> StoreStream::MomentToProve() const {
  if (position_->in_gap) {
    if (!dirty_.empty()) return std::nullopt;
    return demanded() ? std::max(copied_at_, demand_) : copied_at_;
  }
  if (demanded()) return demand_;
  return std::nullopt;
}

Task<Result<Duration>> StoreStream::Step() {
  if (!opened_) ARK_CO_TRY(co_await Open());
  waiting_for_.clear();
  Duration rest = kForEver;
  std::optional<Proof> proof;
  if (const std::optional<BootTime> moment = MomentToProve()) {
    const Result<Proof> proved = co_await source_.Prove(*moment);
    if (proved) proof = *proved;
    if (!proved) waiting_for_ = proved.error().message();
    rest = proved.Is(ErrorCode::kBehind) ? kProofRetry : kSettleRetry;
  }

  Draft draft{.at = *position_, .cursor = cursor_};
  if (!Gather(draft) && draft.empty()) {
    ARK_CO_TRY(co_await Bridge());
    co_return hole_seen_ ? kRetryMin : Duration();
  }
  const Feed& feed = source_.feed();
  const bool on_feed = feed.tail() && draft.cursor >= feed.begin() &&
                       draft.at.head.epoch == feed.PlaceAt(draft.cursor).stamp.epoch &&
                       (draft.at.sealed || draft.at.head == feed.PlaceAt(draft.cursor).stamp);
  // The time at which the draft's head is proved to have been the disk's state.
  std::optional<WallTime> time;
  if (proof && proof->entry && on_feed && draft.cursor >= *proof->entry) {
    time = draft.cursor == *proof->entry ? proof->time : feed.PlaceAt(draft.cursor).time;
  } else if (proof && !draft.at.in_gap && draft.at.sealed && draft.at.head.epoch == proof->epoch) {
    time = proof->time;
  }

  const bool durable = durable_.moment < durable_demand_;
  const WallClock& wall = source_.wall();
  const ClockSetting clock{wall.boot(),
                           time ? wall.EraOf(*time, proof->moment).offset : Duration()};
  if (draft.at.in_gap && time) {
    draft.Vouch(RecordKind::kValid, *time, clock);
  } else if (draft.at.in_gap && on_feed && source_.follows_disk()) {
    ARK_CO_TRY(co_await Copy(draft));
  } else if (time) {
    draft.Vouch(durable ? RecordKind::kMark : RecordKind::kTick, *time, clock);
  }

  if (!draft.empty()) {
    ARK_CO_TRY(co_await Send(draft));
    if (time) reached_ = {proof->moment, *time};
    if (time && durable) durable_ = reached_;
    co_return Duration();
  }
  cursor_ = draft.cursor;
  if (up_to_date() || source_.follows_disk()) co_return rest;
  const Status settled = co_await source_.Settle();
  if (!settled) waiting_for_ = settled.error().message();
  co_return kSettleRetry;
}

Task<Result<StreamPosition>> StoreStream::Await(Task<Result<StreamPosition>> call) {
  calling_since_ = loop_.Now();
  Result<StreamPosition> reply = co_await call;
  silent_ = !reply && loop_.Now() - *calling_since_ >= kSilenceMin;
  calling_since_.reset();
  co_return reply;
}

Task<Status> StoreStream::Open() {
  opened_ = true;
  ARK_CO_ASSIGN(const StreamPosition at, co_await Await(source_.surroundings().OpenHistory(home_)));
  if (!position_ || at.serial != position_->serial || at.head != position_->head) {
    dirty_known_ = false;
  }
  position_ = at;
  if (!at.in_gap) dirty_ = {};
  if (at.in_gap && !dirty_known_) {
    ARK_CO_ASSIGN(RangeSet changes,
                  co_await FindChanges(source_.surroundings(), at.complete, at.size));
    dirty_ = {};
    AddLaneShare(std::move(changes), home_.lane, source_.feed().lanes(), dirty_);
    dirty_.Clip(DecodeResume(at.resume));
    copied_at_ = loop_.Now();
  }
  dirty_known_ = true;
  co_return Status();
}

bool StoreStream::Gather(Draft& draft) {
  const Feed& feed = source_.feed();
  if (!feed.tail()) return true;
  draft.cursor = std::max(draft.cursor, feed.begin());
  // A small store may never have room for a whole append.
  const bool full = failure_ && failure_->code() == ErrorCode::kNoSpace;
  for (std::size_t bytes = 0, items = 0;; ++draft.cursor) {
    const Place& place = feed.PlaceAt(draft.cursor);
    if (draft.at.sealed && place.stamp == Stamp{draft.at.head.epoch.Next(), 0}) {
      draft.Add(RecordKind::kBegin, place.stamp, place.time, place.size);
    }
    const bool passed = Passed(draft.at, place);
    if (!passed && draft.at.head != place.stamp) return false;
    if (!passed && place.sealed) draft.Add(RecordKind::kSeal, place.stamp, place.time);
    if (draft.cursor == feed.end() || bytes >= (full ? 1 : kAppendBytes) || items >= kAppendItems) {
      return true;
    }
    if (passed || feed.at(draft.cursor).bytes == 0) continue;

    const Result<SharedBatch> batch = feed.Load(draft.cursor, home_.lane);
    if (!batch || refusals_ >= kRefusalsMax) continue;
    draft.CloseBatch();
    draft.batches.push_back(*batch);
    bytes += (*batch)->size();
    const auto header = LoadAs<BatchHeader>(AsBytes(**batch));
    items += 1 + header.records + header.pieces;
    draft.at.head = feed.at(draft.cursor).to.stamp;
    draft.at.size = feed.at(draft.cursor).to.size;
  }
}

// Everything between the store's head and the feed's tail is given up: no point in it could be
// valid before the copying ends.
Task<Status> StoreStream::Bridge() {
  const Feed& feed = source_.feed();
  const Place to = *feed.tail();
  const Stamp head = position_->head;
  const char* reason = "the store was away or too slow, and the agent's spool filled";
  for (std::uint64_t n = cursor_; n >= feed.begin() && n < feed.end(); ++n) {
    if (feed.at(n).from.stamp <= head) continue;
    if (feed.at(n).reason != nullptr) reason = feed.at(n).reason;
    break;
  }
  if (!to.sealed && !position_->sealed && head.epoch.Next() == to.stamp.epoch &&
      source_.first_epoch() == to.stamp.epoch) {
    if (!hole_seen_) hole_seen_ = loop_.Now();
    if (loop_.Now() - *hole_seen_ < kPredecessorGrace) co_return co_await Open();
  }
  hole_seen_.reset();

  Draft draft{.at = *position_, .cursor = feed.end()};
  ARK_CO_ASSIGN(RangeSet changes, co_await FindChanges(source_.surroundings(), head, to.size));
  if (changes.empty() && !draft.at.in_gap && draft.at.size == to.size) {
    // Nothing was lost after all.
    if (head.epoch != to.stamp.epoch) {
      if (!draft.at.sealed) draft.Add(RecordKind::kSeal, head, draft.at.time);
      draft.Add(RecordKind::kBegin, {to.stamp.epoch, 0}, std::max(to.time, draft.at.time), to.size);
    }
    if (!to.sealed && draft.at.head != to.stamp) {
      draft.Add(RecordKind::kSkip, to.stamp, std::max(to.time, draft.at.time),
                to.stamp.sequence - draft.at.head.sequence);
    }
  } else {
    AddLaneShare(std::move(changes), home_.lane, feed.lanes(), dirty_);
    dirty_.Clip({0, to.size});
    copied_at_ = loop_.Now();
    draft.open.Add(
        {.kind = RecordKind::kGap, .stamp = to.stamp, .time = to.time, .length = to.size},
        AsBytes(reason));
    draft.open.SetResume(EncodeResume(dirty_));
    draft.at.head = to.stamp;
  }
  if (to.sealed) draft.Add(RecordKind::kSeal, draft.at.head, to.time);
  co_return co_await Send(draft);
}

Task<Status> StoreStream::Copy(Draft& draft) {
  dirty_.Clip({0, draft.at.size});
  if (dirty_.empty()) co_return Status();
  // Until the store has these copies, what is dirty must be found again after a failure.
  dirty_known_ = false;
  const BootTime began = loop_.Now();
  const std::unique_ptr<BlockDevice> disk = source_.surroundings().OpenDisk(draft.at.size);
  ARK_CO_TRY(co_await CopySome(source_, *disk, dirty_, draft.at.head, draft.open));
  copied_at_ = loop_.Now();
  draft.open.SetResume(EncodeResume(dirty_));
  // Leaves a guest that is writing at least half of the disk's time.
  if (!draft.batches.empty()) co_await loop_.Sleep(std::min<Duration>(copied_at_ - began, 100ms));
  co_return Status();
}

Task<Status> StoreStream::Send(Draft& draft) {
  draft.CloseBatch();
  const Result<StreamPosition> reply = co_await Await(
      source_.surroundings().Append(home_, position_->serial, std::move(draft.batches)));
  refusals_ = IsRefusal(reply) ? refusals_ + 1 : 0;
  if (!reply) {
    dirty_known_ = false;
    co_return reply.error();
  }
  position_ = *reply;
  cursor_ = draft.cursor;
  dirty_known_ = true;
  co_return Status();
}

}  // namespace ark
