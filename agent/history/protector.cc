#include "agent/history/protector.h"

#include <algorithm>

namespace ark {
namespace {

// A store that leaves a call unanswered for this long is not waited for.
constexpr Duration kStorePatience = 3s;
constexpr Duration kClosePatience = 1500ms;
constexpr Duration kGlancePatience = 700ms;
// Stalls begin without an event.
constexpr Duration kRecheckInterval = 100ms;
constexpr std::uint64_t kBulkLagBytesMax = 24 * kMiB;

}  // namespace

Protector::Protector(Loop& loop, WallClock& wall, FeedBudget& budget, Surroundings& surroundings)
    : loop_(loop), progress_(loop), source_(loop, wall, budget, surroundings, [this] {
        for (auto& [store, stream] : streams_) stream.Wake();
      }) {}

void Protector::SetHomes(const std::vector<StoreId>& homes) {
  std::erase_if(streams_,
                [&](const auto& entry) { return !std::ranges::count(homes, entry.first); });
  for (const StoreId store : homes) {
    streams_.try_emplace(store, source_, store, [this] { OnProgress(); });
  }
}

void Protector::Recheck(StoreId store) {
  if (const auto found = streams_.find(store); found != streams_.end()) found->second.Recheck();
}

void Protector::Attach(WriterEpoch epoch, RingMemory ring, bool bulk) {
  source_.Attach(epoch, std::move(ring), [this, bulk] { return bulk && Lagging(); });
}

bool Protector::Lagging() const {
  return std::ranges::any_of(streams_, [this](const auto& entry) {
    const std::optional<std::uint64_t> cursor = entry.second.cursor();
    return cursor && source_.feed().BytesFrom(*cursor) > kBulkLagBytesMax &&
           !entry.second.Stall({}, kStorePatience);
  });
}

void Protector::OnProgress() {
  std::uint64_t needed = source_.feed().end();
  for (const auto& [store, stream] : streams_) {
    needed = std::min(needed, stream.cursor().value_or(needed));
  }
  source_.feed().DropBefore(needed);
  progress_.WakeAll();
}

Task<> Protector::Close(Duration limit) {
  const BootTime deadline = loop_.Now() + limit;
  if (!source_.Detach(true)) co_return;
  const std::uint64_t end = source_.feed().end();
  const auto sending = [&](const auto& entry) {
    const StoreStream& stream = entry.second;
    return stream.cursor().value_or(end) < end && !stream.Stall({}, kClosePatience);
  };
  while (std::ranges::any_of(streams_, sending) && loop_.Now() < deadline) {
    co_await progress_.WaitFor(kRecheckInterval);
  }
}

void Protector::Tick() {
  for (auto& [store, stream] : streams_) {
    if (!stream.Stall({}, kStorePatience)) stream.Demand(loop_.Now(), loop_.Now() + 1s, false);
  }
}

Task<ProtectionReport> Protector::Sync(SyncMode mode, Duration limit) {
  const bool durable = mode == SyncMode::kDurable;
  const Duration patience = std::min(durable ? kStorePatience : kGlancePatience, limit * 3 / 4);
  const BootTime moment = loop_.Now();
  const BootTime deadline = moment + limit;
  for (;;) {
    std::optional<WallTime> point;
    std::optional<std::string> stall;
    bool working = false;
    for (auto& [store, stream] : streams_) {
      stream.Demand(moment, deadline, durable);
      if (const StoreStream::Reached& reached = stream.reached(durable); reached.moment >= moment) {
        point = std::min(point.value_or(reached.time), reached.time);
      } else if (auto why = stream.Stall(moment, patience)) {
        stall = std::move(why);
      } else {
        working = true;
      }
    }
    if (point && !working) {
      co_return ProtectionReport{
          .state = Protection::kCurrent, .reason = stall.value_or(""), .point = *point};
    }
    if (loop_.Now() >= deadline || (!durable && !working)) co_return Behind(moment, patience);
    co_await progress_.WaitFor(std::min(kRecheckInterval, deadline - loop_.Now()));
  }
}

ProtectionReport Protector::Behind(BootTime since, Duration patience) const {
  ProtectionReport report{.reason = "the cluster has no store"};
  std::optional<WallTime> newest;
  for (const auto& [store, stream] : streams_) {
    if (stream.position()) newest = std::max(newest, std::optional(stream.position()->time));
    if (const std::optional<std::string> stall = stream.Stall(since, patience)) {
      if (report.state == Protection::kStalled) report.reason = *stall;
    } else if (report.state == Protection::kStalled || !stream.up_to_date()) {
      report.state = Protection::kCatchingUp;
      report.reason = stream.waiting_for();
      if (report.reason.empty()) report.reason = "changes are still being sent to a store";
    }
  }
  if (newest) {
    report.lag_seconds =
        std::max(std::chrono::duration<double>(loop_.clock().WallNow() - *newest).count(), 0.0);
  }
  return report;
}

ProtectionReport Protector::Report() const {
  ProtectionReport report = Behind({}, kStorePatience);
  if (report.state == Protection::kCatchingUp && !busy()) return {.state = Protection::kCurrent};
  return report;
}

bool Protector::sending() const {
  const std::uint64_t end = source_.feed().end();
  return std::ranges::any_of(streams_, [end](const auto& entry) {
    return entry.second.cursor().value_or(end) < end && !entry.second.Stall({}, kStorePatience);
  });
}

bool Protector::busy() const {
  return std::ranges::any_of(streams_, [this](const auto& entry) {
    const StoreStream& stream = entry.second;
    if (stream.up_to_date() || stream.Stall({}, kStorePatience)) return false;
    return !source_.attached() || !stream.position() || stream.position()->in_gap ||
           !stream.cursor() || source_.feed().BytesFrom(*stream.cursor()) > kBulkLagBytesMax;
  });
}

}  // namespace ark
