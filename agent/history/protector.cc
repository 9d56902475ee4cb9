#include "agent/history/protector.h"

#include <algorithm>
#include <set>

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

Protector::Protector(Loop& loop, WallClock& wall, FeedBudget& budget, Surroundings& surroundings,
                     std::uint32_t lanes)
    : loop_(loop), progress_(loop), source_(loop, wall, budget, surroundings, lanes, [this] {
        for (auto& [home, stream] : streams_) stream.Wake();
      }) {}

void Protector::SetHomes(const std::vector<LaneHome>& homes) {
  std::erase_if(streams_,
                [&](const auto& entry) { return !std::ranges::count(homes, entry.first); });
  for (const LaneHome home : homes) {
    streams_.try_emplace(home, source_, home, [this] { OnProgress(); });
  }
}

void Protector::Recheck(StoreId store) {
  for (auto& [home, stream] : streams_) {
    if (home.store == store) stream.Recheck();
  }
}

void Protector::Attach(WriterEpoch epoch, RingMemory ring, bool bulk) {
  for (auto& [home, stream] : streams_) {
    // Another host has fed the store since.
    if (stream.position() && stream.position()->head.epoch.Next() < epoch) stream.Recheck();
  }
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
  for (const auto& [home, stream] : streams_) {
    needed = std::min(needed, stream.cursor().value_or(needed));
  }
  source_.feed().DropBefore(needed);
  if (!busy()) source_.reads().Clear();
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
  for (auto& [home, stream] : streams_) {
    if (!stream.Stall({}, kStorePatience)) stream.Demand(loop_.Now(), loop_.Now() + 1s, false);
  }
}

Task<ProtectionReport> Protector::Sync(SyncMode mode, Duration limit) {
  const bool durable = mode == SyncMode::kDurable;
  const Duration patience = std::min(durable ? kStorePatience : kGlancePatience, limit * 3 / 4);
  BootTime moment = loop_.Now();
  const BootTime deadline = moment + limit;
  const std::uint32_t lanes = source_.feed().lanes();
  // Lanes that leave gaps do so at different times, so their first points need not be common ones.
  for (bool aligned = lanes == 1;;) {
    std::set<WallTime> points;
    std::set<std::uint32_t> reached_lanes;
    std::optional<std::string> stall;
    bool working = false;
    for (auto& [home, stream] : streams_) {
      stream.Demand(moment, deadline, durable);
      if (const StoreStream::Reached& reached = stream.reached(durable); reached.moment >= moment) {
        points.insert(reached.time);
        reached_lanes.insert(home.lane);
      } else if (auto why = stream.Stall(moment, patience)) {
        stall = std::move(why);
      } else {
        working = true;
      }
    }
    if (reached_lanes.size() == lanes && !working) {
      if (points.size() > 1 && !std::exchange(aligned, true)) {
        moment = loop_.Now();
        continue;
      }
      co_return ProtectionReport{
          .state = Protection::kCurrent, .reason = stall.value_or(""), .point = *points.begin()};
    }
    if (loop_.Now() >= deadline || (!durable && !working)) co_return Behind(moment, patience);
    co_await progress_.WaitFor(std::min(kRecheckInterval, deadline - loop_.Now()));
  }
}

ProtectionReport Protector::Behind(BootTime since, Duration patience) const {
  ProtectionReport worst = LaneBehind(0, since, patience);
  for (std::uint32_t lane = 1; lane < source_.feed().lanes(); ++lane) {
    ProtectionReport report = LaneBehind(lane, since, patience);
    report.lag_seconds = worst.lag_seconds = std::max(worst.lag_seconds, report.lag_seconds);
    if (report.state > worst.state) worst = std::move(report);
  }
  return worst;
}

ProtectionReport Protector::LaneBehind(std::uint32_t lane, BootTime since,
                                       Duration patience) const {
  ProtectionReport report{.reason = "the cluster has no store"};
  std::optional<WallTime> newest;
  for (const auto& [home, stream] : streams_) {
    if (home.lane != lane) continue;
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

Protector::Coverage Protector::Cover() const {
  std::vector<Coverage> lanes(source_.feed().lanes());
  const WallTime now = loop_.clock().WallNow();
  for (const auto& [home, stream] : streams_) {
    if (home.lane >= lanes.size()) continue;
    Coverage& lane = lanes[home.lane];
    ++lane.homes;
    if (!stream.position()) continue;
    const bool working = !stream.Stall({}, kStorePatience);
    if (working && !stream.position()->in_gap) ++lane.copies;
    const Duration age = working && stream.up_to_date()
                             ? Duration()
                             : std::max(now - stream.position()->time, Duration());
    lane.point_age = std::min(lane.point_age.value_or(age), age);
  }
  Coverage worst = lanes.front();
  for (const Coverage& lane : lanes) {
    worst.point_age = worst.point_age && lane.point_age ? std::max(worst.point_age, lane.point_age)
                                                        : std::nullopt;
    worst.copies = std::min(worst.copies, lane.copies);
    worst.homes = std::min(worst.homes, lane.homes);
  }
  return worst;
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
