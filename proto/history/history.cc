#include "proto/history/history.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text/times.h"
#include "proto/history/copies.h"
#include "proto/history/roster.h"
#include "proto/history/store_client.h"
#include "proto/history/survey.h"

namespace ark {
namespace {

// A time that a script has carried as a double is off by less than this.
constexpr Duration kFloatError = Duration(500);

using Choose = std::function<std::optional<LanePoint>(const HistoryCopy&)>;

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

// Another disk of its group may know only the reading that a copy missed, so such a copy has none.
std::optional<LanePoint> SoleReading(const HistoryCopy& copy, WallTime time) {
  const auto& readings = copy.history.readings();
  if (readings.empty() || MayHaveMissed(copy.history, time)) return std::nullopt;
  return PointOf(readings[0]);
}

std::optional<PointDescriptor> AlignLanes(const SurveyedVolume& volume,
                                          const PointDescriptor& point) {
  const LanePoint highest{std::ranges::max(point.lanes, {}, &PointLane::stamp).stamp, point.size};
  return Describe(volume, point.time, [&](const HistoryCopy& copy) {
    const auto own = SoleReading(copy, point.time);
    return own ? Align(copy.history, *own, highest) : std::nullopt;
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
    auto point =
        Describe(volume, time, [time](const HistoryCopy& copy) { return SoleReading(copy, time); });
    if (point && point->lanes.size() > 1) {
      point = AlignLanes(volume, *point);
      if (!point) return RefuseTwice(survey, time, "moments that no lane holds both of");
    }
    if (point && found) return RefuseTwice(survey, time, "two volumes that held the name");
    if (point) found = std::move(point);
  }
  if (found) return std::move(*found);
  for (const HistoryCopy* copy : CopiesOf(survey.volumes)) {
    if (!copy->history.readings().empty() && MayHaveMissed(copy->history, time)) {
      return RefuseTime(TimelineOf(survey.volumes), time)
          .While(fmt::format(
              "the clock may have shown {} twice, once in a gap or in what has "
              "expired ('ark snapshot create --at WHEN --reading 1' names the other moment)",
              FormatTime(time)));
    }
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

Result<Survey> HistoryClient::Ask(const spb::QueryRequest& query) const {
  if (!hasty_stores_.empty()) {
    Result<Survey> survey = TakeSurvey(hasty_stores_, remote_, query);
    if (survey && std::ranges::all_of(survey->volumes, [](const SurveyedVolume& volume) {
          return DescribeMissingLane(volume).empty();
        })) {
      return survey;
    }
  }
  return TakeSurvey(stores_, remote_, query);
}

Result<std::map<std::string, std::vector<std::string>>> HistoryClient::Groups() const {
  ARK_ASSIGN(const Survey survey, Ask({}));
  const std::vector<VolumeFacts> volumes = FactsIn(survey);
  std::set<std::string> names;
  for (const VolumeFacts& volume : volumes) {
    if (!volume.group.empty()) names.insert(volume.group);
  }
  std::map<std::string, std::vector<std::string>> groups;
  for (const std::string& name : names) {
    Roster roster = RosterOf(name, volumes);
    if (!roster.disks.empty()) groups[name] = std::move(roster.disks);
  }
  return groups;
}

Result<std::vector<std::string>> HistoryClient::MembersOf(const std::string& name) const {
  ARK_ASSIGN(const Survey survey, Ask({}));
  const Roster roster = RosterOf(name, FactsIn(survey));
  ARK_TRY(CheckNotReused(name, roster));
  return roster.disks;
}

Result<std::vector<Timeline>> HistoryClient::List() const {
  ARK_ASSIGN(Survey survey, Ask({}));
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
  ARK_ASSIGN(const Survey survey, Ask(query));
  Timeline timeline = TimelineOf(survey.volumes);
  timeline.full_in = survey.full_in;
  timeline.warnings.insert(timeline.warnings.end(), survey.silent.begin(), survey.silent.end());
  return timeline;
}

Result<PointDescriptor> HistoryClient::Resolve(const PointName& point, const Live& live) const {
  spb::QueryRequest query = QueryFor(point.volume, live);
  const bool by_time = point.kind == PointName::Kind::kTime;
  if (by_time) query.set_at(NanosOf(point.time));
  ARK_ASSIGN(Survey survey, Ask(query));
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
    ARK_ASSIGN(survey, Ask(query));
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

Result<std::vector<ByteRange>> HistoryClient::Diff(const PointDescriptor& a,
                                                   const PointDescriptor& b) const {
  if (a.cluster != b.cluster || a.volume != b.volume) {
    return Error(ErrorCode::kInvalid,
                 "the points are of different volumes; export and compare them");
  }
  ARK_ASSIGN(const Survey survey, Ask(QueryFor(a.name, {})));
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
