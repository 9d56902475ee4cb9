#include "proto/history/history.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <thread>

#include "base/text/quantities.h"
#include "proto/history/batch.h"
#include "proto/history/store_client.h"
#include "proto/history/survey.h"

namespace ark {
namespace {

// A time that a script has carried as a double is off by less than this.
constexpr Duration kFloatError = Duration(500);

struct LanePoint {
  Stamp stamp;
  std::uint64_t size;
};
using Choose = std::function<std::optional<LanePoint>(const HistoryCopy&)>;

LanePoint PointOf(const auto& message) { return {FromMessage(message.stamp()), message.size()}; }

// In each lane, the highest stamp that `choose` finds at any home, and every home that holds it.
// Homes that caught up in different ways may name one state of the disk by different stamps.
std::optional<PointDescriptor> Describe(const SurveyedVolume& volume, WallTime time,
                                        const Choose& choose) {
  const HistoryKey key = KeyOf(volume.facts, 0);
  PointDescriptor point{key.cluster, key.volume, volume.facts.name(), time};
  for (const LaneCopies& copies : volume.lanes) {
    std::optional<LanePoint> best;
    for (const HistoryCopy& copy : copies) {
      const auto found = choose(copy);
      if (found && (!best || found->stamp > best->stamp)) best = found;
    }
    if (!best || IsFalseStart(volume, best->stamp)) return std::nullopt;
    if (std::ranges::all_of(point.lanes, [&](auto& other) { return other.stamp < best->stamp; })) {
      point.size = best->size;
    }
    PointLane& lane = point.lanes.emplace_back(PointLane{best->stamp});
    for (const HistoryCopy& copy : copies) {
      if (Holds(copy.history, best->stamp)) lane.homes.push_back(copy.data_address);
    }
    if (lane.homes.empty()) return std::nullopt;
  }
  return point;
}

std::vector<const HistoryCopy*> CopiesOf(std::span<const SurveyedVolume> volumes) {
  std::vector<const HistoryCopy*> all;
  for (const SurveyedVolume& volume : volumes) {
    for (const LaneCopies& copies : volume.lanes) {
      for (const HistoryCopy& copy : copies) all.push_back(&copy);
    }
  }
  return all;
}

const spb::Pin* FindSnapshot(const HistoryCopy& copy, const std::string& snapshot) {
  const auto pin = std::ranges::find(copy.history.pins(), snapshot, &spb::Pin::snapshot);
  return pin == copy.history.pins().end() ? nullptr : &*pin;
}

Error NoSnapshot(const std::string& name, const std::string& snapshot) {
  return {
      ErrorCode::kNotFound,
      fmt::format("volume '{0}' has no snapshot '{1}'; see 'ark snapshot ls {0}'", name, snapshot)};
}

Result<PointDescriptor> ResolveSnapshot(const Survey& survey, const PointName& name) {
  for (auto volume = survey.volumes.rbegin(); volume != survey.volumes.rend(); ++volume) {
    // A store that was away may still have an older snapshot of the name.
    std::optional<std::int64_t> time;
    for (const HistoryCopy* copy : CopiesOf({&*volume, 1})) {
      if (const spb::Pin* pin = FindSnapshot(*copy, name.snapshot)) {
        time = std::max(time.value_or(pin->time()), pin->time());
      }
    }
    if (!time) continue;
    auto point = Describe(*volume, WallTimeOf(*time), [&](const HistoryCopy& copy) {
      const spb::Pin* pin = FindSnapshot(copy, name.snapshot);
      return pin != nullptr && pin->time() == *time ? std::optional(PointOf(*pin)) : std::nullopt;
    });
    if (point) return std::move(*point);
  }
  const Error missing = NoSnapshot(name.volume, name.snapshot);
  if (survey.silent.empty()) return missing;
  return missing.While(fmt::format("without a store that does not answer ({})", survey.silent[0]));
}

Error RefuseTwice(const Survey& survey, WallTime time, const std::string& readings) {
  return RefuseTime(TimelineOf(survey.volumes), time)
      .While(fmt::format(
          "the clock showed {} twice, at {} ('ark snapshot create --at WHEN --reading N' "
          "names either)",
          FormatTime(time), readings));
}

// One state has two stamps only between epochs, where histories that caught up in different ways
// have different records.
bool IsSameState(Stamp lower, Stamp higher) {
  return lower == higher || (higher.sequence == kLastSequence && lower.epoch == higher.epoch) ||
         (higher.sequence == 0 && lower.epoch < higher.epoch);
}

// Copies with different gaps may each know another reading of a time that the clock showed twice.
// So each is taken at the `highest` stamp that any has found, or not at all.
std::optional<LanePoint> Align(const spb::History& history, LanePoint own, LanePoint highest) {
  if (Holds(history, highest.stamp)) return highest;
  return IsSameState(own.stamp, highest.stamp) ? std::optional(own) : std::nullopt;
}

std::optional<PointDescriptor> AlignLanes(const SurveyedVolume& volume,
                                          const PointDescriptor& point) {
  const LanePoint highest{std::ranges::max(point.lanes, {}, &PointLane::stamp).stamp, point.size};
  return Describe(volume, point.time, [&](const HistoryCopy& copy) {
    const auto& readings = copy.history.readings();
    return readings.empty() ? std::nullopt : Align(copy.history, PointOf(readings[0]), highest);
  });
}

// The survey must have asked for readings at `time`.
Result<PointDescriptor> ResolveTime(const Survey& survey, WallTime time) {
  for (const HistoryCopy* copy : CopiesOf(survey.volumes)) {
    const auto& readings = copy->history.readings();
    if (readings.size() < 2) continue;
    const Stamp first = FromMessage(readings[0].stamp());
    const Stamp second = FromMessage(readings[1].stamp());
    return RefuseTwice(survey, time,
                       fmt::format("write {}.{} and at write {}.{}", first.epoch.value,
                                   first.sequence, second.epoch.value, second.sequence));
  }
  std::optional<PointDescriptor> found;
  for (const SurveyedVolume& volume : survey.volumes) {
    auto point = Describe(volume, time, [](const HistoryCopy& copy) {
      const auto& readings = copy.history.readings();
      return readings.empty() ? std::nullopt : std::optional(PointOf(readings[0]));
    });
    if (point && point->lanes.size() > 1) {
      point = AlignLanes(volume, *point);
      if (!point) return RefuseTwice(survey, time, "moments that no lane holds both of");
    }
    if (point && found) return RefuseTwice(survey, time, "two volumes that held the name");
    if (point) found = std::move(point);
  }
  if (found) return std::move(*found);
  for (const HistoryCopy* copy : CopiesOf(survey.volumes)) {
    if (copy->history.damage().empty()) continue;
    return Error(
        ErrorCode::kCorrupt,
        fmt::format("volume '{}' has no readable point at {}: {}; run 'ark verify'",
                    copy->history.facts().name(), FormatTime(time), copy->history.damage()));
  }
  return RefuseTime(TimelineOf(survey.volumes), time);
}

Result<PointDescriptor> ResolveLatest(const SurveyedVolume& volume) {
  const WallTime time = TimelineOf({&volume, 1}).newest;
  auto point = Describe(volume, time, [](const HistoryCopy& copy) {
    const bool whole = copy.history.damage().empty();
    return whole ? std::optional(PointOf(copy.history.newest())) : std::nullopt;
  });
  std::string damage = "no store that answers holds all of it";
  for (const HistoryCopy* copy : CopiesOf({&volume, 1})) {
    if (!copy->history.damage().empty()) damage = copy->history.damage();
  }
  if (point) return std::move(*point);
  if (std::ranges::all_of(CopiesOf({&volume, 1}), [&volume](const HistoryCopy* copy) {
        return IsFalseStart(volume, FromMessage(copy->history.newest().stamp()));
      })) {
    return Error(
        ErrorCode::kOutOfRange,
        fmt::format("volume '{0}' was just restored, and has no point of its own until the "
                    "stores have copied it; wait with 'ark sync {0}'",
                    volume.facts.name()));
  }
  return Error(ErrorCode::kCorrupt,
               fmt::format("the newest point of volume '{}' is unknown: {}; run 'ark verify', or "
                           "name an earlier time",
                           volume.facts.name(), damage));
}

Status Keep(const HistoryCopy& copy, spb::KeepRequest request) {
  *request.mutable_key() = ToMessage(KeyOf(copy.history.facts(), copy.history.lane()));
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
Status PinReadings(const SurveyedVolume& volume, const std::string& snapshot, WallTime time,
                   int reading) {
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
    return PointOf(readings[(reading == 0 ? readings.size() : reading) - 1]);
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
    spb::Pin& pin = *request.mutable_add_snapshot();
    pin.set_snapshot(snapshot);
    pin.set_time(NanosOf(time));
    Assign(pin.mutable_stamp(), point->stamp);
    ARK_TRY(Keep(*copy, request));
  }
  return {};
}

Status DiffLane(const LaneCopies& copies, Stamp a, Stamp b, std::vector<ByteRange>& ranges) {
  const auto copy = std::ranges::find_if(copies, [&](const HistoryCopy& candidate) {
    return Holds(candidate.history, a) && Holds(candidate.history, b);
  });
  if (copy == copies.end()) return Error(ErrorCode::kUnavailable, "no one store holds both points");
  spb::DiffRequest request;
  *request.mutable_key() = ToMessage(KeyOf(copy->history.facts(), copy->history.lane()));
  Assign(request.mutable_older(), std::min(a, b));
  Assign(request.mutable_newer(), std::max(a, b));
  while (request.offset() < kVolumeBytesMax) {
    ARK_ASSIGN(const auto reply, copy->store->Diff(request));
    for (const spb::Range& range : reply.ranges())
      ranges.push_back({range.offset(), range.length()});
    request.set_offset(std::max(reply.next_offset(), request.offset() + kSectorBytes));
  }
  return {};
}

}  // namespace

HistoryClient HistoryClient::Connect(const std::vector<std::string>& addresses,
                                     const std::vector<std::string>& down) {
  HistoryClient client({});
  for (const std::string& address : addresses) {
    client.stores_.push_back(ConnectStore(address));
    if (down.empty() || down.size() == addresses.size()) continue;
    client.hasty_stores_.push_back(std::ranges::count(down, address) > 0 ? ConnectDownStore(address)
                                                                         : client.stores_.back());
  }
  client.remote_ = true;
  return client;
}

Result<std::vector<Timeline>> HistoryClient::List() const {
  ARK_ASSIGN(Survey survey, TakeSurvey(stores_, remote_, {}));
  std::map<std::string, std::vector<SurveyedVolume>> by_name;
  for (SurveyedVolume& volume : survey.volumes) {
    if (!volume.facts.staged()) by_name[volume.facts.name()].push_back(std::move(volume));
  }
  std::vector<Timeline> timelines;
  timelines.reserve(by_name.size());
  for (const auto& [name, volumes] : by_name) timelines.push_back(TimelineOf(volumes));
  return timelines;
}

Result<Timeline> HistoryClient::GetTimeline(const std::string& name, const Live& live) const {
  spb::QueryRequest query = QueryFor(name, live);
  query.set_with_activity(true);
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, query));
  Timeline timeline = TimelineOf(survey.volumes);
  timeline.full_in = survey.full_in;
  timeline.warnings.insert(timeline.warnings.end(), survey.silent.begin(), survey.silent.end());
  return timeline;
}

Result<PointDescriptor> HistoryClient::Resolve(const PointName& point, const Live& live) const {
  spb::QueryRequest query = QueryFor(point.volume, live);
  const bool by_time = point.kind == PointName::Kind::kTime;
  if (by_time) query.set_at(NanosOf(point.time));
  ARK_ASSIGN(Survey survey, TakeSurvey(stores_, remote_, query));
  if (!survey.volumes.empty() && std::ranges::none_of(survey.volumes, [](const auto& volume) {
        return DescribeMissingLane(volume).empty();
      })) {
    return Error(ErrorCode::kUnavailable, DescribeMissingLane(survey.volumes.back()));
  }
  if (point.kind == PointName::Kind::kSnapshot) return ResolveSnapshot(survey, point);
  WallTime time = point.time;
  if (by_time) {
    auto resolved = ResolveTime(survey, time);
    // The timeline gives whole microseconds, and this may be one that went through floating point.
    time = std::chrono::floor<std::chrono::microseconds>(time + kFloatError);
    if (!resolved.Is(ErrorCode::kOutOfRange) || time == point.time) return resolved;
    query.set_at(NanosOf(time));
    ARK_ASSIGN(survey, TakeSurvey(stores_, remote_, query));
    auto meant = ResolveTime(survey, time);
    return meant ? meant : resolved;
  }
  ARK_ASSIGN(const SurveyedVolume* volume, NewestVolume(survey, live));
  ARK_ASSIGN(PointDescriptor latest, ResolveLatest(*volume));
  if (std::ranges::all_of(latest.lanes, [&](const PointLane& lane) {
        return lane.stamp == latest.lanes.front().stamp;
      })) {
    return latest;
  }
  // Lanes are not equally far: take the last moment that all of them hold.
  const Timeline common = TimelineOf({volume, 1});
  time = WallTime::min();
  for (const TimeRange& range : common.ranges) {
    if (range.from <= latest.time) time = std::max(time, std::min(range.to, latest.time));
  }
  for (const TimelinePoint& kept : common.points) time = std::max(time, kept.at);
  if (time == WallTime::min()) time = latest.time;
  return Resolve({.volume = point.volume, .kind = PointName::Kind::kTime, .time = time}, live);
}

Status HistoryClient::WaitForStamp(const VolumeFacts& live, Stamp stamp, Duration limit,
                                   bool everywhere) const {
  return Retry(limit, [&]() -> Status {
    ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, QueryFor(live.name, live)));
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
    ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, query));
    for (const HistoryCopy* copy : CopiesOf(survey.volumes)) {
      const spb::Pin* pin = FindSnapshot(*copy, snapshot);
      if (pin == nullptr || pin->time() == NanosOf(time)) continue;
      return Error(ErrorCode::kExists,
                   fmt::format("volume '{}' has a snapshot '{}' already; choose another name, or "
                               "remove it first",
                               live.name, snapshot));
    }
    ARK_ASSIGN(const SurveyedVolume* volume, NewestVolume(survey, live));
    Status pinned = PinReadings(*volume, snapshot, time, reading);
    if (!pinned && !pinned.Is(ErrorCode::kBehind)) {
      spb::KeepRequest undo;
      undo.set_remove_snapshot(snapshot);
      (void)KeepAll(CopiesOf({volume, 1}), undo);
    }
    return pinned;
  });
}

Status HistoryClient::RemoveSnapshot(const std::string& name, const std::string& snapshot) const {
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, QueryFor(name, {})));
  auto copies = CopiesOf(survey.volumes);
  std::erase_if(copies, [&](const auto* copy) { return FindSnapshot(*copy, snapshot) == nullptr; });
  if (copies.empty() || IsParentPin(snapshot)) return NoSnapshot(name, snapshot);
  spb::KeepRequest request;
  request.set_remove_snapshot(snapshot);
  return KeepAll(copies, request);
}

Status HistoryClient::CreateHold(const std::string& name, const TimelineHold& hold,
                                 const Live& live) const {
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, QueryFor(name, live)));
  spb::KeepRequest request;
  request.mutable_add_hold()->set_tag(hold.tag);
  request.mutable_add_hold()->set_since(NanosOf(hold.since.value_or(WallTime{})));
  return KeepAll(CopiesOf(survey.volumes), request);
}

Status HistoryClient::ReleaseHold(const std::string& name, const std::string& tag) const {
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, QueryFor(name, {})));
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

Result<std::vector<ByteRange>> HistoryClient::Diff(const PointDescriptor& a,
                                                   const PointDescriptor& b) const {
  if (a.cluster != b.cluster || a.volume != b.volume) {
    return Error(ErrorCode::kInvalid,
                 "the points are of different volumes; export and compare them");
  }
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores_, remote_, QueryFor(a.name, {})));
  const VolumeFacts wanted{.cluster = a.cluster, .volume = a.volume, .name = a.name};
  ARK_ASSIGN(const SurveyedVolume* volume, NewestVolume(survey, wanted));
  const auto [smaller, larger] = std::minmax(a.size, b.size);
  std::vector<ByteRange> ranges{{smaller, larger - smaller}};
  for (std::size_t lane = 0; lane < volume->lanes.size(); ++lane) {
    ARK_TRY(DiffLane(volume->lanes[lane], a.lanes.at(lane).stamp, b.lanes.at(lane).stamp, ranges));
  }
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::vector<ByteRange> joined;
  for (const ByteRange& range : ranges) {
    const std::uint64_t end = std::min(range.end(), larger);
    if (range.offset >= end) continue;
    if (joined.empty() || range.offset > joined.back().end()) joined.push_back({range.offset, 0});
    joined.back().length = std::max(joined.back().end(), end) - joined.back().offset;
  }
  return joined;
}

}  // namespace ark
