// Merging and checking in the background: their pace, and their need for room.

#include <gtest/gtest.h>

#include "tests/unit/store/rig.h"

namespace ark {
namespace {

constexpr Duration kWeek = std::chrono::hours(7 * 24);

// No segment of this is redundant before the whole merge is done.
void WriteScattered(Rig& rig) {
  constexpr std::uint64_t kStride = 8 * kBlockBytes;
  for (std::uint64_t first = 0; first < kStride; first += kBlockBytes) {
    for (std::uint64_t at = first; at < Rig::kSize; at += kStride) rig.Write(at, kBlockBytes);
    rig.Write(Rig::kSize - 512, 512);
    rig.Send();
  }
}

void Age(Rig& rig, Duration time) {
  rig.store().Tick();
  rig.clock.Advance(time);
  rig.store().Tick();
}

struct CountingPace {
  bool operator()(bool behind) {
    ++(behind ? hurried : calm);
    return true;
  }
  int calm = 0;
  int hurried = 0;
};

TEST(Upkeep, MergingGivesWayAndAsksForMoreOnceItIsBehind) {
  Rig rig(1, "continuous=40s");
  WriteScattered(rig);
  Age(rig, 51s);
  CountingPace pace;
  while (pace.calm == 0) ASSERT_TRUE(rig.store().MergeStep(std::ref(pace)));
  EXPECT_EQ(pace.hurried, 0);
  Age(rig, 11s);
  pace = {};
  while (rig.store().MergeStep(std::ref(pace))) continue;
  EXPECT_GT(pace.hurried, 0);
  EXPECT_EQ(pace.calm, 0);
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Upkeep, MergingWaitsForNobodyWhileSpaceIsShort) {
  Rig rig(1, "continuous=1s");
  rig.folder().set_capacity_bytes(768 * kKiB);
  for (int i = 0; i < 2; ++i) WriteScattered(rig);
  const std::uint64_t before = rig.folder().used_bytes();
  Age(rig, 3s);
  CountingPace pace;
  while (rig.store().MergeStep(std::ref(pace))) continue;
  EXPECT_EQ(pace.calm + pace.hurried, 0);
  EXPECT_LT(rig.folder().used_bytes(), before * 2 / 3);
}

TEST(Upkeep, AStoreThatFillsDuringALongMergeStillExpires) {
  Rig rig(1, "continuous=1s");
  rig.folder().set_capacity_bytes(kMiB);
  WriteScattered(rig);
  Age(rig, 3s);
  const std::uint64_t journal = rig.folder().used_bytes();
  while (rig.folder().used_bytes() < journal + 32 * kKiB) ASSERT_TRUE(rig.store().MergeStep());

  std::string stored;
  for (Result<StreamPosition> at = rig.store().Open(rig.facts, 0); at;) {
    stored = rig.disk;
    rig.Write(0, 8 * kKiB);
    const std::string batch = rig.TakeBatch();
    at = rig.store().Append(rig.key(), at->serial, {&batch, 1});
  }
  Age(rig, 3s);
  while (rig.store().MergeStep()) ASSERT_TRUE(rig.Matches(rig.Resolve(), stored));
  EXPECT_EQ(rig.store().Health().problems, std::vector<std::string>());
  EXPECT_LT(rig.folder().used_bytes(), 2 * Rig::kSize);
  rig.Restart(0, /*cut_power=*/true);
  EXPECT_TRUE(rig.Matches(rig.Resolve(), stored));
}

TEST(Upkeep, AFullLayerDeviceDoesNotStopExpiry) {
  Rig rig(1, "continuous=1s");
  const auto layers = rig.stores[0].layers = std::make_shared<MemoryFolder>();
  rig.Restart();
  WriteScattered(rig);
  rig.Idle(4s);
  ASSERT_GE(layers->used_bytes(), Rig::kSize);
  layers->set_capacity_bytes(layers->used_bytes());
  for (int i = 0; i < 4; ++i) WriteScattered(rig);
  rig.Idle(4s);
  EXPECT_EQ(rig.store().Health().problems, std::vector<std::string>());
  EXPECT_LT(rig.folder().used_bytes() + layers->used_bytes(), 2 * Rig::kSize);
  rig.Restart();
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Upkeep, TheWeeklyCheckGivesWayLetsMergingGoOnAndMends) {
  Rig rig(2, "continuous=1s");
  const Store::Peers peers{rig.stores[1].store};
  WriteScattered(rig);
  CountingPace pace;
  rig.store().Patrol(peers, std::ref(pace));
  ASSERT_EQ(pace.calm, 0);

  Age(rig, kWeek);
  bool merged = false;
  rig.store().Patrol(peers, [&](bool behind) {
    while (rig.store().MergeStep()) merged = true;
    return pace(behind);
  });
  EXPECT_TRUE(merged);
  EXPECT_GT(std::exchange(pace.calm, 0), 0);
  rig.store().Patrol(peers, std::ref(pace));
  EXPECT_EQ(pace.calm + pace.hurried, 0);

  const auto names = *rig.folder().List();
  const auto table =
      std::ranges::find_if(names, [](auto& name) { return name.ends_with("table"); });
  rig.folder().FlipBit(*table, 100);
  Age(rig, 2 * kWeek);
  rig.store().Patrol(peers, std::ref(pace));
  EXPECT_GT(pace.hurried, 0);
  rig.stores[1].store.reset();
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

}  // namespace
}  // namespace ark
