#include "restore/bisection.h"

#include <algorithm>

namespace ark {

// Whole microseconds, which survive a script that reads them as doubles.
using Tick = std::chrono::microseconds;

Bisection::Bisection(const Timeline& timeline, std::optional<WallTime> good, WallTime bad,
                     Duration resolution)
    : resolution_(resolution), good_(good), bad_(bad), checked_{{bad, Verdict::kBad}} {
  if (good) checked_[*good] = Verdict::kGood;
  for (const TimeRange& range : timeline.ranges) {
    const TimeRange inner{std::chrono::ceil<Tick>(range.from), std::chrono::floor<Tick>(range.to)};
    restorable_.push_back(inner.from <= inner.to ? inner : TimeRange{range.to, range.to});
  }
  for (const TimelinePoint& point : timeline.points) restorable_.push_back({point.at, point.at});
}

std::optional<WallTime> Bisection::Nearest(WallTime target, WallTime after, WallTime before) const {
  target = std::chrono::floor<Tick>(target);
  std::optional<WallTime> best;
  for (const TimeRange& range : restorable_) {
    const WallTime time = std::clamp(target, range.from, range.to);
    if (time <= after || time >= before) continue;
    if (!best || std::chrono::abs(time - target) < std::chrono::abs(*best - target)) best = time;
  }
  return best;
}

std::optional<WallTime> Bisection::StepBack() const {
  const WallTime earliest = checked_.begin()->first;
  const Duration step = std::max<Duration>(bad_ - earliest, 1s);
  return Nearest(earliest - step, WallTime::min(), earliest);
}

std::optional<WallTime> Bisection::SplitWidest() const {
  // Finer than the resolution, so as to get round moments that were skipped.
  Duration widest = resolution_ / 8;
  std::optional<WallTime> choice;
  for (auto left = good_ ? checked_.find(*good_) : checked_.begin(); left->first < bad_; ++left) {
    const WallTime right = std::next(left)->first;
    const Duration width = right - left->first;
    if (width <= widest) continue;
    if (const auto middle = Nearest(left->first + width / 2, left->first, right)) {
      widest = width;
      choice = middle;
    }
  }
  return choice;
}

std::optional<WallTime> Bisection::Next() const {
  if (conclusive() || fruitless_ >= kFruitlessChecksMax) return std::nullopt;
  const std::optional<WallTime> earlier = good_ ? std::nullopt : StepBack();
  return earlier ? earlier : SplitWidest();
}

void Bisection::Record(WallTime time, Verdict verdict) {
  checked_[time] = verdict;
  if (verdict == Verdict::kGood) good_ = time;
  fruitless_ = good_ && verdict != Verdict::kSkip ? 0 : fruitless_ + 1;
  if (!good_) return;
  bad_ = std::find_if(checked_.find(*good_), checked_.end(), [](const auto& check) {
           return check.second == Verdict::kBad;
         })->first;
}

bool Bisection::conclusive() const {
  return good_ &&
         (bad_ - *good_ <= resolution_ || !Nearest(*good_ + (bad_ - *good_) / 2, *good_, bad_));
}

}  // namespace ark
