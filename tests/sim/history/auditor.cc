#include "tests/sim/history/auditor.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/times.h"

namespace ark {

Result<DiskState> Auditor::Read(const Result<PointDescriptor>& point) {
  if (!point) return point.error();
  PointDescriptor timeless = *point;
  timeless.time = {};
  const auto [known, is_new] = states_.try_emplace(EncodePoint(timeless));
  if (is_new) known->second = site_.Read(point);
  return known->second;
}

void Auditor::CheckTime(std::size_t volume, WallTime time, bool is_pin) {
  const Result<DiskState> state = Read(site_.Resolve(volume, time));
  const std::string what = fmt::format("disk{}@{}", volume, FormatUnixSeconds(time));
  // A tier's point may bear a time that the clock then showed again.
  if (state.Is(ErrorCode::kOutOfRange) && site_.MomentsOf(time).size() > 1) return;
  // Nobody knows when inside a gap the clock was stepped.
  if (is_pin && !state && state.error().message().starts_with("the clock may have shown")) return;
  if (!state) return site_.world.Violation(what + " is offered, but " + state.error().message());
  if (std::ranges::none_of(site_.MomentsOf(time), [&](BootTime moment) {
        return site_.volume(volume).CouldHaveBeen(*state, moment);
      })) {
    site_.world.Violation(what + " is not what the disk was then");
  }
  site_.world.Reached("a point was checked");
}

void Auditor::CheckDisksAgree(std::size_t one, std::size_t other) {
  for (const SimVolume::Change& change : site_.volume(one).changes) {
    const WallTime time = site_.TimesOf(change.submitted).front();
    const std::vector<BootTime> moments = site_.MomentsOf(time);
    if (moments.size() == 1) continue;
    const Result<DiskState> first = Read(site_.Resolve(one, time));
    const Result<DiskState> second = Read(site_.Resolve(other, time));
    site_.world.Reached("a time that was shown twice was tried on two disks");
    if (!first || !second || std::ranges::any_of(moments, [&](BootTime moment) {
          return site_.volume(one).CouldHaveBeen(*first, moment) &&
                 site_.volume(other).CouldHaveBeen(*second, moment);
        })) {
      continue;
    }
    site_.world.Violation("two disks give different moments for " + FormatUnixSeconds(time));
  }
}

void Auditor::CheckOffers(bool reread) {
  if (reread) states_.clear();
  for (std::size_t volume = 0; volume < site_.options.volumes; ++volume) {
    const auto timeline = site_.Client().GetTimeline(site_.volume(volume).facts.name, {});
    if (!timeline) continue;
    for (const TimelineGap& gap : timeline->gaps) site_.world.Reached("gap: " + gap.reason);
    for (const TimelinePoint& point : timeline->points) {
      CheckTime(volume, point.at, /*is_pin=*/true);
      site_.world.Reached("point: " + point.tier);
    }
    for (const TimeRange& range : timeline->ranges) {
      CheckTime(volume, range.from);
      CheckTime(volume, range.to);
    }
    const auto check_if_new = [&](BootTime moment) {
      for (const WallTime time : site_.TimesOf(moment)) {
        const bool offered = std::ranges::any_of(timeline->ranges, [time](const TimeRange& range) {
          return range.from <= time && time <= range.to;
        });
        if (offered && checked_.emplace(volume, time).second) CheckTime(volume, time);
      }
    };
    for (const SimVolume::Change& change : site_.volume(volume).changes) {
      check_if_new(change.submitted - 2us);
      if (change.acknowledged != BootTime::max()) check_if_new(change.acknowledged + 2us);
    }
  }
}

void Auditor::CheckConverges(std::size_t volume) {
  const ProtectionReport report = site_.Sync(volume);
  if (report.state != Protection::kCurrent) {
    return site_.world.Violation("protection did not resume: " + report.reason);
  }
  const PointName latest{.volume = site_.volume(volume).facts.name,
                         .kind = PointName::Kind::kLatest};
  const Result<DiskState> state = site_.Read(site_.Client().Resolve(latest, {}));
  if (!state) return site_.world.Violation("there is no newest point: " + state.error().message());
  if (*state != site_.volume(volume).Present()) {
    site_.world.Violation("the newest point differs from the disk");
  }
}

Result<DiskState> Auditor::ReadSnapshot(std::size_t volume, const std::string& name) {
  return site_.Read(site_.Client().Resolve({.volume = site_.volume(volume).facts.name,
                                            .kind = PointName::Kind::kSnapshot,
                                            .snapshot = name},
                                           {}));
}

Status Auditor::Snapshot(std::size_t volume, const std::string& name, Duration limit) {
  const BootTime moment = site_.world.clock.Now();
  const WallTime time = site_.world.clock.WallNow();
  const ProtectionReport report = site_.Sync(volume, limit);
  if (report.state != Protection::kCurrent) return Error(ErrorCode::kTimedOut, report.reason);
  ARK_TRY(site_.Client().CreateSnapshot(site_.volume(volume).facts, name, time, {}));
  const Result<DiskState> state = ReadSnapshot(volume, name);
  if (!state || !site_.volume(volume).CouldHaveBeen(*state, moment)) {
    site_.world.Violation(fmt::format("the snapshot {} is not what the disk was then", name));
  }
  snapshots_[{volume, name}] = state.value_or(DiskState());
  return {};
}

void Auditor::CheckSnapshots() {
  for (const auto& [key, state] : snapshots_) {
    const Result<DiskState> now = ReadSnapshot(key.first, key.second);
    if (!now || *now != state) {
      site_.world.Violation(fmt::format("the snapshot {} has changed or gone", key.second));
    }
  }
}

}  // namespace ark
