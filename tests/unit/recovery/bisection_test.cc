#include "restore/bisection.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

namespace ark {
namespace {

constexpr WallTime At(Duration offset) { return WallTime(1'800'000'000s) + offset; }
constexpr Duration kDay = 86'400s;

// Checks moments as the search asks, and returns how many.
int Search(Bisection& search, const Timeline& timeline,
           const std::function<Verdict(WallTime)>& check) {
  int checks = 0;
  for (; const std::optional<WallTime> time = search.Next(); ++checks) {
    const auto holds = [&](const TimeRange& range) {
      return range.from <= *time && *time <= range.to;
    };
    EXPECT_TRUE(std::ranges::any_of(timeline.ranges, holds) ||
                std::ranges::count(timeline.points, *time, &TimelinePoint::at) > 0);
    search.Record(*time, check(*time));
  }
  return checks;
}

auto GoodBetween(WallTime from, WallTime to) {
  return [=](WallTime time) { return from <= time && time < to ? Verdict::kGood : Verdict::kBad; };
}

void ExpectBrackets(const Bisection& search, WallTime turn) {
  ASSERT_TRUE(search.conclusive());
  EXPECT_LT(search.last_good(), turn);
  EXPECT_GE(search.first_bad(), turn);
  EXPECT_GE(search.last_good(), search.first_bad() - 1s);
}

TEST(BisectionTest, FindsAnySecondOfADayInLogarithmicChecks) {
  const Timeline timeline{.ranges = {{At(Duration(1)), At(kDay)}}};
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int round = 0; round < 200; ++round) {
    const WallTime turn = At(1s + Duration(random() % (kDay - 1s).count()));
    Bisection told(timeline, At(1ms), At(kDay), 1s);
    EXPECT_LE(Search(told, timeline, GoodBetween(At(0s), turn)), 17);
    ExpectBrackets(told, turn);
    Bisection untold(timeline, {}, At(kDay), 1s);
    EXPECT_LE(Search(untold, timeline, GoodBetween(At(0s), turn)), 35);
    ExpectBrackets(untold, turn);
  }
}

TEST(BisectionTest, FindsAGoodStretchInAHistoryThatStartsBad) {
  const Timeline timeline{.ranges = {{At(0s), At(1000s)}}};
  Bisection search(timeline, {}, At(1000s), 1s);
  Search(search, timeline, GoodBetween(At(100s), At(150s)));
  ExpectBrackets(search, At(150s));
}

TEST(BisectionTest, ATurnInAGapOrBetweenLayersEndsAtItsNeighbours) {
  const Timeline timeline{.ranges = {{At(100s), At(200s)}, {At(300s), At(400s)}},
                          .points = {{At(Duration(7))}, {At(50s + Duration(7))}}};
  for (const auto& [turn, good, bad] :
       {std::tuple(At(290s), At(200s), At(300s)),
        std::tuple(At(60s), At(50s + Duration(7)), At(100s)),
        std::tuple(At(1s), At(Duration(7)), At(50s + Duration(7)))}) {
    Bisection search(timeline, {}, At(400s), 1s);
    Search(search, timeline, GoodBetween(At(0s), turn));
    EXPECT_TRUE(search.conclusive());
    EXPECT_EQ(search.last_good(), good);
    EXPECT_EQ(search.first_bad(), bad);
  }
}

TEST(BisectionTest, GetsRoundSkippedMomentsUnlessTheyHideTheTurn) {
  const Timeline timeline{.ranges = {{At(0s), At(1000s)}}};
  const auto skipping = [](WallTime turn) {
    return [turn](WallTime time) {
      return At(300s) < time && time < At(700s) ? Verdict::kSkip : GoodBetween(At(0s), turn)(time);
    };
  };
  Bisection beside(timeline, At(0s), At(1000s), 1s);
  Search(beside, timeline, skipping(At(750s)));
  ExpectBrackets(beside, At(750s));

  Bisection inside(timeline, At(0s), At(1000s), 1s);
  EXPECT_LT(Search(inside, timeline, skipping(At(500s))), 500);
  EXPECT_FALSE(inside.conclusive());
  EXPECT_LE(inside.last_good(), At(300s));
  EXPECT_GE(inside.first_bad(), At(700s));
}

TEST(BisectionTest, GivesUpOnACheckThatNeverPasses) {
  const Timeline timeline{.ranges = {{At(0s), At(kDay)}}};
  Bisection search(timeline, {}, At(kDay), 1s);
  EXPECT_EQ(Search(search, timeline, [](WallTime) { return Verdict::kBad; }),
            Bisection::kFruitlessChecksMax);
  EXPECT_FALSE(search.last_good());
}

}  // namespace
}  // namespace ark
