// The calls of HistoryClient that wait for the stores, or change what they keep.

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "base/text/quantities.h"
#include "proto/history/copies.h"
#include "proto/history/history.h"
#include "proto/history/removals.h"

namespace ark {
namespace {

Status Keep(const HistoryCopy& copy, spb::KeepRequest request) {
  *request.mutable_key() = ToMessage(KeyOf(copy.history.facts(), copy.history.lane()));
  request.mutable_removed()->Add(copy.outdated.begin(), copy.outdated.end());
  return copy.store->Keep(request);
}

Status KeepAll(const std::vector<const HistoryCopy*>& copies, const spb::KeepRequest& request) {
  Status outcome;
  for (const HistoryCopy* copy : copies) {
    Status kept = Keep(*copy, request);
    if (outcome) outcome = std::move(kept);
  }
  return outcome;
}

// Calls `attempt` until it returns something other than kBehind or kUnavailable, or time is up.
Status Retry(Duration limit, const std::function<Status()>& attempt) {
  const BootTime deadline = SystemClock().Now() + limit;
  for (Duration pause = 2ms;; pause = std::min<Duration>(2 * pause, 100ms)) {
    const bool last = SystemClock().Now() >= deadline;
    Status outcome = attempt();
    if (!outcome.Is(ErrorCode::kBehind) && !outcome.Is(ErrorCode::kUnavailable)) return outcome;
    if (last) {
      return Error(ErrorCode::kTimedOut, fmt::format("after {}, {}", FormatRoughDuration(limit),
                                                     outcome.error().message()));
    }
    std::this_thread::sleep_for(pause);
  }
}

// Pins each home's own reading. A home that is troubled, or has a gap there, is done without.
Status PinReadings(const SurveyedVolume& volume, const spb::Pin& wanted, int reading) {
  const WallTime time = WallTimeOf(wanted.time());
  int count = 0;
  for (const HistoryCopy* copy : CopiesOf({&volume, 1})) {
    count = std::max(count, copy->history.readings_size());
  }
  if (count > 0 && reading > count) {
    return Error(ErrorCode::kOutOfRange,
                 fmt::format("the history has only {} of that time",
                             count == 1 ? "one reading" : fmt::format("{} readings", count)));
  }
  const auto own_reading = [&](const spb::History& history) -> std::optional<LanePoint> {
    const auto& readings = history.readings();
    // A home that lacks one of the readings cannot tell which it has.
    if (readings.empty() || (reading > 0 && readings.size() < count)) return std::nullopt;
    // If the clock has shown this time before, the present is its last reading.
    const LanePoint point = PointOf(readings[(reading == 0 ? readings.size() : reading) - 1]);
    if (reading == 0 && MayHaveMissed(history, time, point.stamp)) return std::nullopt;
    return point;
  };
  LanePoint highest{};
  for (const HistoryCopy* copy : CopiesOf({&volume, 1})) {
    const auto own = own_reading(copy->history);
    if (own && own->stamp >= highest.stamp) highest = *own;
  }
  const auto to_pin = [&](const spb::History& history) {
    const auto own = own_reading(history);
    return own ? Align(history, *own, highest) : std::nullopt;
  };
  for (const LaneCopies& copies : volume.lanes) {
    bool held = false;
    bool coming = copies.empty();
    for (const HistoryCopy& copy : copies) {
      const spb::History& history = copy.history;
      held = held || to_pin(history).has_value();
      coming = coming || (history.readings().empty() && history.trouble().empty() &&
                          history.position().time() < NanosOf(time));
    }
    if (coming) return Error(ErrorCode::kBehind, "the stores have not all reached that moment");
    if (!held) return RefuseTime(TimelineOf({&volume, 1}), time);
  }
  for (const HistoryCopy* copy : CopiesOf({&volume, 1})) {
    const std::optional<LanePoint> point = to_pin(copy->history);
    if (!point) continue;
    spb::KeepRequest request;
    spb::Pin& pin = *request.mutable_add_snapshot() = wanted;
    Assign(pin.mutable_stamp(), point->stamp);
    ARK_TRY(Keep(*copy, request));
  }
  return {};
}

// A name's past may lie in a volume that a revert has replaced.
Result<const SurveyedVolume*> VolumeToPin(const Survey& survey, const VolumeFacts& live,
                                          bool past) {
  for (auto volume = survey.volumes.rbegin(); past && volume != survey.volumes.rend(); ++volume) {
    const auto has_reading = [&](const HistoryCopy* copy) {
      return std::ranges::any_of(copy->history.readings(), [&](const spb::Point& point) {
        return !IsFalseStart(*volume, FromMessage(point.stamp()));
      });
    };
    if (std::ranges::any_of(CopiesOf({&*volume, 1}), has_reading)) return &*volume;
  }
  return NewestVolume(survey, live);
}

}  // namespace

Status HistoryClient::WaitForStamp(const VolumeFacts& live, Stamp stamp, Duration limit,
                                   bool everywhere) const {
  return Retry(limit, [&]() -> Status {
    ARK_ASSIGN(const Survey survey, Ask(QueryFor(live.name, live)));
    ARK_ASSIGN(const SurveyedVolume* volume, NewestVolume(survey, live));
    for (const LaneCopies& copies : volume->lanes) {
      const auto done = std::ranges::count_if(copies, [&](const HistoryCopy& copy) {
        return FromMessage(copy.history.position().complete()) >= stamp;
      });
      if (done == 0 || (everywhere && done < std::ssize(copies))) {
        return Error(ErrorCode::kBehind, fmt::format("the stores lack writes of '{}'", live.name));
      }
    }
    return {};
  });
}

Status HistoryClient::CreateSnapshot(const VolumeFacts& live, const std::string& snapshot,
                                     WallTime time, Duration limit, int reading) const {
  ARK_TRY(CheckSnapshotName(snapshot));
  if (IsParentPin(snapshot)) return Error(ErrorCode::kInvalid, "that snapshot name is reserved");
  spb::QueryRequest query = QueryFor(live.name, live);
  query.set_at(NanosOf(time));
  return Retry(limit, [&]() -> Status {
    ARK_ASSIGN(const Survey survey, Ask(query));
    // New for each attempt, since the last one's may have been removed.
    const std::uint64_t new_id = NewKeepId();
    spb::Pin wanted;
    wanted.set_snapshot(snapshot);
    wanted.set_time(NanosOf(time));
    wanted.set_id(new_id);
    for (const HistoryCopy* copy : CopiesOf(survey.volumes)) {
      const spb::Pin* pin = FindSnapshot(*copy, snapshot);
      if (pin == nullptr) continue;
      wanted.set_id(pin->id());
      if (pin->time() == NanosOf(time)) continue;
      return Error(ErrorCode::kExists,
                   fmt::format("volume '{}' has a snapshot '{}' already; choose another name, or "
                               "remove it first",
                               live.name, snapshot));
    }
    ARK_ASSIGN(const SurveyedVolume* volume, VolumeToPin(survey, live, reading > 0));
    Status pinned = PinReadings(*volume, wanted, reading);
    if (!pinned && !pinned.Is(ErrorCode::kBehind)) {
      // By id: a snapshot of the name that was there before, or is somebody else's, stays.
      spb::KeepRequest undo;
      undo.add_removed(new_id);
      if (KeepAll(CopiesOf({volume, 1}), undo).Is(ErrorCode::kDenied)) {
        return Error(pinned.error().code(),
                     fmt::format("{}; if a store has kept '{}@{}', have an administrator remove it",
                                 pinned.error().message(), live.name, snapshot));
      }
    }
    return pinned;
  });
}

Status HistoryClient::RemoveSnapshot(const std::string& name, const std::string& snapshot) const {
  ARK_ASSIGN(const Survey survey, Ask(QueryFor(name, {})));
  auto copies = CopiesOf(survey.volumes);
  std::erase_if(copies, [&](const auto* copy) { return FindSnapshot(*copy, snapshot) == nullptr; });
  if (copies.empty() || IsParentPin(snapshot)) return NoSnapshot(name, snapshot);
  spb::KeepRequest request;
  request.set_remove_snapshot(snapshot);
  return KeepAll(copies, request);
}

Status HistoryClient::CreateHold(const std::string& name, const TimelineHold& hold,
                                 const Live& live) const {
  ARK_ASSIGN(const Survey survey, Ask(QueryFor(name, live)));
  // A lane that does not hear of it would go on merging.
  ARK_ASSIGN(const SurveyedVolume* newest, NewestVolume(survey, {}));
  if (const std::string missing = DescribeMissingLane(*newest); !missing.empty()) {
    return Error(ErrorCode::kUnavailable, missing);
  }
  spb::KeepRequest request;
  request.mutable_add_hold()->set_id(NewKeepId() | kGuardedIdBit);
  request.mutable_add_hold()->set_tag(hold.tag);
  request.mutable_add_hold()->set_since(NanosOf(hold.since.value_or(WallTime{})));
  return KeepAll(CopiesOf(survey.volumes), request);
}

Status HistoryClient::ReleaseHold(const std::string& name, const std::string& tag) const {
  ARK_ASSIGN(const Survey survey, Ask(QueryFor(name, {})));
  auto copies = CopiesOf(survey.volumes);
  std::erase_if(copies, [&](const HistoryCopy* copy) {
    return std::ranges::count(copy->history.holds(), tag, &spb::Hold::tag) == 0;
  });
  if (copies.empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("volume '{0}' has no hold '{1}'; see 'ark hold ls {0}'", name, tag));
  }
  spb::KeepRequest request;
  request.set_release_hold(tag);
  return KeepAll(copies, request);
}

}  // namespace ark
