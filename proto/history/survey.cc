#include "proto/history/survey.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <map>
#include <random>
#include <set>

#include "base/text/times.h"
#include "proto/history/group_timeline.h"
#include "proto/history/removals.h"

namespace ark {
namespace {

using Ranges = std::vector<TimeRange>;

constexpr Duration kForecastMax = std::chrono::years(10);

void Add(Survey& survey, StoreApi& store, spb::QueryReply reply) {
  survey.all_have_unreadable = survey.all_have_unreadable && !reply.unreadable().empty();
  for (const std::string& text : reply.unreadable()) survey.unreadable.push_back(text);
  if (!reply.histories().empty() && reply.growth_bytes_per_second() > 0) {
    const auto room = static_cast<double>(reply.capacity_bytes() -
                                          std::min(reply.capacity_bytes(), reply.used_bytes()));
    const std::chrono::duration<double> left(room / reply.growth_bytes_per_second());
    if (left < survey.full_in.value_or(kForecastMax)) {
      survey.full_in = std::chrono::duration_cast<Duration>(left);
    }
  }
  for (spb::History& history : *reply.mutable_histories()) {
    const spb::Facts& facts = history.facts();
    if (facts.lanes() > kLanesMax || history.lane() >= facts.lanes()) continue;
    auto volume = std::ranges::find(survey.volumes, KeyOf(facts, 0),
                                    [](const SurveyedVolume& v) { return KeyOf(v.facts, 0); });
    if (volume == survey.volumes.end()) {
      volume = survey.volumes.insert(volume, {facts, std::vector<LaneCopies>(facts.lanes())});
    }
    if (facts.revision() > volume->facts.revision()) volume->facts = facts;
    const std::uint32_t lane = history.lane();
    if (lane < volume->lanes.size()) {
      volume->lanes[lane].push_back({&store, reply.data_address(), std::move(history)});
    }
  }
}

// A store's own lock counts for more than another store's word.
void HideRemoved(HistoryCopy& copy, const std::set<std::uint64_t>& removed) {
  const auto hide = [&](auto& list, auto is_locked) {
    const auto is_outdated = [&](const auto& item) {
      if (!removed.contains(item.id()) || is_locked(item)) return false;
      copy.outdated.push_back(item.id());
      return true;
    };
    list.erase(std::remove_if(list.begin(), list.end(), is_outdated), list.end());
  };
  hide(*copy.history.mutable_pins(), [](const spb::Pin& pin) { return pin.locked(); });
  hide(*copy.history.mutable_holds(), [](const spb::Hold& /*hold*/) { return false; });
}

Ranges Unite(Ranges ranges) {
  std::ranges::sort(ranges, {}, &TimeRange::from);
  Ranges united;
  for (const TimeRange& range : ranges) {
    if (!united.empty() &&
        (range.from <= united.back().to || range.from - Duration(1) == united.back().to)) {
      united.back().to = std::max(united.back().to, range.to);
    } else if (range.from <= range.to) {
      united.push_back(range);
    }
  }
  return united;
}

Ranges Intersect(const Ranges& some, const Ranges& others) {
  Ranges common;
  for (const TimeRange& a : some) {
    for (const TimeRange& b : others) {
      if (a.from <= b.to && b.from <= a.to) {
        common.push_back({std::max(a.from, b.from), std::min(a.to, b.to)});
      }
    }
  }
  return Unite(std::move(common));
}

// The moments outside ranges that are united.
Ranges Outside(const Ranges& ranges) {
  Ranges rest{{WallTime::min(), WallTime::max()}};
  for (const TimeRange& range : ranges) {
    rest.back().to = range.from - Duration(1);
    rest.push_back({range.to + Duration(1), WallTime::max()});
  }
  return rest;
}

TimeRange RangeOf(const spb::Run& run) { return {WallTimeOf(run.from()), WallTimeOf(run.to())}; }

// The times that the clock showed more than once, unless the disk was the same each time.
void AddRepeats(const spb::History& history, Ranges& repeats) {
  const auto& runs = history.runs();
  std::int64_t latest = INT64_MIN;
  for (int later = 0; later < runs.size(); ++later) {
    for (int earlier = 0; earlier < later && runs[later].from() < latest; ++earlier) {
      if (FromMessage(runs[earlier].first()) == FromMessage(runs[later].last())) continue;
      for (const TimeRange& both : Intersect({RangeOf(runs[earlier])}, {RangeOf(runs[later])})) {
        repeats.push_back(both);
      }
    }
    latest = std::max(latest, runs[later].to());
  }
}

// Adds the times of its runs to `held`, or to `doubtful` if the clock may have shown them in one of
// its gaps too.
void AddRuns(const SurveyedVolume& volume, const spb::History& history, Ranges& held,
             Ranges& doubtful) {
  Ranges runs;
  for (const spb::Run& run : history.runs()) {
    if (!IsFalseStart(volume, FromMessage(run.last()))) runs.push_back(RangeOf(run));
  }
  Ranges missed;
  for (const spb::Gap& gap : history.gaps()) {
    for (const spb::Stretch& shown : gap.shown()) {
      if (shown.from() >= shown.to()) continue;
      missed.push_back({WallTimeOf(shown.from() + 1), WallTimeOf(shown.to() - 1)});
    }
  }
  missed = Unite(std::move(missed));
  std::ranges::copy(Intersect(runs, Outside(missed)), std::back_inserter(held));
  std::ranges::copy(Intersect(runs, missed), std::back_inserter(doubtful));
}

using PointSet = std::map<std::pair<WallTime, std::string>, std::string>;  // To the tier.

// Adds what every lane holds. `gaps` gets every store's, also those that another store covers.
void AddVolume(const SurveyedVolume& volume, Timeline& timeline, std::vector<TimelineGap>& gaps) {
  Ranges ranges{{WallTime::min(), WallTime::max()}};
  PointSet points;
  for (const LaneCopies& copies : volume.lanes) {
    Ranges held;
    Ranges doubtful;
    Ranges repeats;
    PointSet pinned;
    const spb::History* fullest = nullptr;
    if (copies.empty()) timeline.warnings.push_back(DescribeMissingLane(volume));
    for (const HistoryCopy& copy : copies) {
      const spb::History& history = copy.history;
      AddRuns(volume, history, held, doubtful);
      AddRepeats(history, repeats);
      for (const spb::Gap& gap : history.gaps()) {
        // One that follows no point only carries the times whose first showing has expired.
        if (!gap.has_after()) continue;
        gaps.push_back({WallTimeOf(gap.from()), WallTimeOf(gap.to()), gap.reason()});
      }
      for (const spb::Pin& pin : history.pins()) {
        if (IsParentPin(pin.snapshot()) || IsFalseStart(volume, FromMessage(pin.stamp()))) continue;
        if (pin.snapshot().empty() && MayHaveMissed(history, WallTimeOf(pin.time()))) continue;
        pinned.emplace(std::pair(WallTimeOf(pin.time()), pin.snapshot()), pin.tier());
      }
      for (const spb::Hold& hold : history.holds()) {
        if (std::ranges::count(timeline.holds, hold.tag(), &TimelineHold::tag) > 0) continue;
        timeline.holds.push_back({hold.tag()});
        if (hold.since() != 0) timeline.holds.back().since = WallTimeOf(hold.since());
      }
      for (const std::string& text : std::set{history.trouble(), history.damage()}) {
        if (!text.empty()) timeline.warnings.push_back(text);
      }
      timeline.lock = std::max(timeline.lock, Duration(history.lock()));
      if (fullest == nullptr || history.stored_bytes() > fullest->stored_bytes())
        fullest = &history;
    }
    for (const TimeRange& twice : Unite(std::move(doubtful))) {
      gaps.push_back({twice.from, twice.to, "the clock may have shown these times twice"});
    }
    repeats = Unite(std::move(repeats));
    for (const TimeRange& twice : repeats) {
      gaps.insert(gaps.begin(), {twice.from, twice.to, "the clock showed these times twice"});
    }
    ranges = Intersect(Intersect(ranges, Unite(std::move(held))), Outside(repeats));
    if (&copies == &volume.lanes.front()) points = pinned;
    std::erase_if(points, [&](const auto& point) { return !pinned.contains(point.first); });
    if (fullest == nullptr) continue;
    timeline.stored_bytes += fullest->stored_bytes();
    for (const spb::Activity& bucket : fullest->activity()) {
      timeline.activity.push_back({{WallTimeOf(bucket.from()), WallTimeOf(bucket.to())},
                                   bucket.written_bytes(),
                                   bucket.stored_bytes()});
    }
  }
  timeline.ranges.insert(timeline.ranges.end(), ranges.begin(), ranges.end());
  for (const auto& [point, tier] : points)
    timeline.points.push_back({point.first, tier, point.second});
}

// One gap for each stretch between ranges that some store has a reason for.
std::vector<TimelineGap> GapsOutside(const Ranges& ranges, const std::vector<TimelineGap>& known) {
  std::vector<TimelineGap> gaps;
  for (const TimeRange& hole : Outside(ranges)) {
    const bool before_all = hole.from == WallTime::min();
    const bool after_all = hole.to == WallTime::max();
    const TimelineGap* best = nullptr;
    for (const TimelineGap& gap : known) {
      if (gap.to < hole.from || gap.from > hole.to) continue;
      // Where layers have replaced the journal, each gap stands by itself.
      if (before_all && (gaps.empty() || gap.from >= gaps.back().to)) {
        gaps.push_back({gap.from, std::min(gap.to, hole.to), gap.reason});
      }
      // The store that held out longest saw what ended the range.
      if (best == nullptr || gap.from > best->from) best = &gap;
    }
    if (before_all || (after_all && best == nullptr)) continue;
    gaps.push_back({hole.from - Duration(1), after_all ? best->to : hole.to + Duration(1),
                    best != nullptr ? best->reason : "no store holds a volume of this name then"});
  }
  return gaps;
}

void DescribeNewest(const SurveyedVolume& volume, Timeline& timeline) {
  timeline.facts = FromMessage(volume.facts);
  timeline.name = timeline.facts.name;
  timeline.newest = WallTime::max();
  for (const LaneCopies& copies : volume.lanes) {
    const auto best = std::ranges::max_element(copies, {}, NewnessOf);
    if (best == copies.end()) continue;
    timeline.newest = std::min(timeline.newest, WallTimeOf(best->history.position().time()));
    timeline.size = best->history.newest().size();
    timeline.in_gap = timeline.in_gap || best->history.position().in_gap();
  }
}

}  // namespace

bool MayHaveMissed(const spb::History& history, WallTime time, Stamp since) {
  return std::ranges::any_of(history.gaps(), [&](const spb::Gap& gap) {
    return FromMessage(gap.after()) >= since &&
           std::ranges::any_of(gap.shown(), [&](const spb::Stretch& shown) {
             return shown.from() < NanosOf(time) && NanosOf(time) < shown.to();
           });
  });
}

std::uint64_t NewKeepId() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1, kGuardedIdBit - 1)(source);
}

std::string DescribeMissingLane(const SurveyedVolume& volume) {
  const auto missing = std::ranges::find_if(volume.lanes, &LaneCopies::empty);
  if (missing == volume.lanes.end()) return {};
  return fmt::format(
      "lane {} of volume '{}' is in none of these stores; start another, or give its --store-dir",
      missing - volume.lanes.begin(), volume.facts.name());
}

std::tuple<bool, Stamp, std::int64_t> NewnessOf(const HistoryCopy& copy) {
  const spb::Position& at = copy.history.position();
  return {copy.history.damage().empty(), FromMessage(at.complete()), at.time()};
}

spb::QueryRequest QueryFor(const std::string& name, const HistoryClient::Live& live) {
  spb::QueryRequest query;
  query.set_name(name);
  if (live) *query.add_facts() = ToMessage(*live);
  return query;
}

Result<Survey> TakeSurvey(const std::vector<std::shared_ptr<StoreApi>>& stores, bool at_once,
                          const spb::QueryRequest& query) {
  if (stores.empty()) {
    return Error(ErrorCode::kUnavailable, "the cluster has no stores, so it keeps no history");
  }
  std::vector<std::future<Result<spb::QueryReply>>> replies;
  for (const auto& store : stores) {
    const bool thread = at_once && !replies.empty();
    replies.push_back(std::async(thread ? std::launch::async : std::launch::deferred,
                                 [&] { return store->Query(query); }));
  }
  Survey survey;
  Removals removed;
  for (std::size_t i = 0; i < stores.size(); ++i) {
    if (auto reply = replies[i].get()) {
      removed.Add(*reply);
      Add(survey, *stores[i], std::move(*reply));
    } else {
      survey.silent.push_back(reply.error().message());
    }
  }
  if (survey.silent.size() == stores.size()) {
    return Error(ErrorCode::kUnavailable,
                 fmt::format("no store answers ({}); see 'ark status'", survey.silent.front()));
  }
  for (SurveyedVolume& volume : survey.volumes) {
    for (LaneCopies& copies : volume.lanes) {
      for (HistoryCopy& copy : copies) HideRemoved(copy, removed.Of(KeyOf(volume.facts, 0)));
    }
  }
  std::ranges::stable_sort(survey.volumes, {},
                           [](const SurveyedVolume& volume) { return volume.facts.created(); });
  // Within a cluster, ids ascend whatever its clock does.
  if (std::ranges::all_of(survey.volumes, [&](const SurveyedVolume& volume) {
        return volume.facts.cluster() == survey.volumes.front().facts.cluster();
      })) {
    std::ranges::sort(survey.volumes, {}, [](const SurveyedVolume& volume) {
      return std::pair(volume.facts.removed() == 0, SerialOf(VolumeId(volume.facts.volume())));
    });
  }
  if (!survey.volumes.empty() || query.name().empty()) return survey;
  std::string why = fmt::format("no store has a history of a volume named '{}'", query.name());
  if (!survey.unreadable.empty()) {
    return Error(ErrorCode::kCorrupt,
                 fmt::format("{}, but one is unreadable ({}); run 'ark verify'", why,
                             survey.unreadable.front()));
  }
  if (!survey.silent.empty())
    why += fmt::format(", but one does not answer ({})", survey.silent[0]);
  const bool off = !query.facts().empty() && query.facts(0).policy() == "none";
  return Error(ErrorCode::kNotFound,
               why + (off ? "; its protection is off, see 'ark policy set'" : "; see 'ark ls'"));
}

Result<const SurveyedVolume*> NewestVolume(const Survey& survey, const HistoryClient::Live& live) {
  if (!live) {
    if (!survey.all_have_unreadable || survey.volumes.back().facts.removed() == 0) {
      return &survey.volumes.back();
    }
    return Error(ErrorCode::kCorrupt, "a newer volume of this name may be unreadable: " +
                                          survey.unreadable.front() + "; run 'ark verify'");
  }
  for (const SurveyedVolume& volume : survey.volumes) {
    if (KeyOf(volume.facts, 0) == HistoryKey{live->cluster, live->volume}) return &volume;
  }
  return Error(ErrorCode::kNotFound,
               fmt::format("the stores hold only earlier volumes named '{0}', and nothing of the "
                           "present one; see 'ark timeline {0}'",
                           live->name));
}

Timeline TimelineOf(std::span<const SurveyedVolume> volumes) {
  Timeline timeline;
  std::vector<TimelineGap> gaps;
  for (const SurveyedVolume& volume : volumes) AddVolume(volume, timeline, gaps);
  DescribeNewest(volumes.back(), timeline);
  timeline.ranges = Unite(std::move(timeline.ranges));
  timeline.gaps = GapsOutside(timeline.ranges, gaps);
  // An end that has been through a script's floating point must still lie inside.
  for (TimeRange& range : timeline.ranges) {
    const TimeRange inner{std::chrono::ceil<std::chrono::microseconds>(range.from),
                          std::chrono::floor<std::chrono::microseconds>(range.to)};
    if (inner.from <= inner.to) range = inner;
  }
  std::ranges::stable_sort(timeline.points, {}, &TimelinePoint::at);
  std::ranges::stable_sort(timeline.activity, {},
                           [](const auto& bucket) { return bucket.time.from; });
  return timeline;
}

Timeline GroupTimeline(const std::string& group, std::span<const Timeline> disks) {
  Timeline all{.name = group, .ranges = disks.front().ranges, .newest = WallTime::max()};
  std::vector<TimelineGap> gaps;
  PointSet points;
  for (const Timeline& disk : disks) {
    all.ranges = Intersect(all.ranges, disk.ranges);
    all.stored_bytes += disk.stored_bytes;
    all.newest = std::min(all.newest, disk.newest);
    all.activity.insert(all.activity.end(), disk.activity.begin(), disk.activity.end());
    all.warnings.insert(all.warnings.end(), disk.warnings.begin(), disk.warnings.end());
    for (const TimelineGap& gap : disk.gaps) {
      gaps.push_back({gap.from, gap.to, fmt::format("{}: {}", disk.name, gap.reason)});
    }
    for (const TimelinePoint& point : disk.points) {
      // A disk that has a range there needs no point of its own, unless the point goes by a name.
      const auto has_it = [&](const Timeline& other) {
        return (point.snapshot.empty() &&
                !Intersect(other.ranges, {{point.at, point.at}}).empty()) ||
               std::ranges::any_of(other.points, [&](const TimelinePoint& theirs) {
                 return theirs.at == point.at && theirs.snapshot == point.snapshot;
               });
      };
      if (std::ranges::all_of(disks, has_it)) {
        points.emplace(std::pair(point.at, point.snapshot), point.tier);
      }
    }
  }
  for (const auto& [point, tier] : points) all.points.push_back({point.first, tier, point.second});
  std::ranges::sort(gaps, {}, &TimelineGap::from);
  all.gaps = GapsOutside(all.ranges, gaps);
  std::ranges::stable_sort(all.activity, {}, [](const auto& bucket) { return bucket.time.from; });
  return all;
}

Error RefuseTime(const Timeline& timeline, WallTime time) {
  std::optional<WallTime> before;
  std::optional<WallTime> after;
  const auto consider = [&](WallTime point) {
    if (point < time) before = std::max(before.value_or(point), point);
    if (point > time) after = std::min(after.value_or(point), point);
  };
  for (const TimeRange& range : timeline.ranges) {
    consider(range.from);
    consider(range.to);
  }
  for (const TimelinePoint& point : timeline.points) consider(point.at);

  std::string why = "only single points are kept of that time";
  if (!before) why = "that is before its history starts";
  if (!after) why = "that is after its history ends";
  for (const TimelineGap& gap : timeline.gaps) {
    if (gap.from < time && time <= gap.to) why = fmt::format("that is in a gap ({})", gap.reason);
  }
  const auto show = [](WallTime point) {
    return fmt::format("{} ({})", FormatTime(point), FormatUnixSeconds(point));
  };
  std::string text =
      fmt::format("volume '{}' has no point at {}: {}", timeline.name, show(time), why);
  if (before) text += fmt::format(". The nearest earlier point is {}", show(*before));
  if (after) text += fmt::format(". The nearest later point is {}", show(*after));
  return {ErrorCode::kOutOfRange, fmt::format("{}. See 'ark timeline {}'", text, timeline.name)};
}

}  // namespace ark
