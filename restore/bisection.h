#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "proto/history/history.h"

namespace ark {

enum class Verdict : std::uint8_t { kGood, kBad, kSkip };

// Chooses the moments to check, so as to find where a history last turned from good to bad.
//
// Histories often start bad too, with a disk that is empty. So until a good moment is known, the
// search goes back from the bad end in growing steps, and then looks between those.
class Bisection {
 public:
  // The search gives up after this many checks in a row that did not narrow it.
  static constexpr int kFruitlessChecksMax = 48;

  // `good` and `bad` are taken on trust. Only moments that `timeline` can restore are proposed.
  Bisection(const Timeline& timeline, std::optional<WallTime> good, WallTime bad,
            Duration resolution);

  // Nothing once the search is over.
  std::optional<WallTime> Next() const;
  // Of the moment that Next() gave.
  void Record(WallTime time, Verdict verdict);

  std::optional<WallTime> last_good() const { return good_; }
  WallTime first_bad() const { return bad_; }
  // The two are within the resolution, or the history has nothing between them.
  bool conclusive() const;

 private:
  // The restorable moment nearest to `target` that lies strictly between the bounds.
  std::optional<WallTime> Nearest(WallTime target, WallTime after, WallTime before) const;
  std::optional<WallTime> StepBack() const;
  std::optional<WallTime> SplitWidest() const;

  std::vector<TimeRange> restorable_;
  Duration resolution_;
  std::optional<WallTime> good_;
  WallTime bad_;
  std::map<WallTime, Verdict> checked_;
  int fruitless_ = 0;
};

}  // namespace ark
