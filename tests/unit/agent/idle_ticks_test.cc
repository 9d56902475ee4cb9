#include "agent/idle_ticks.h"

#include <gtest/gtest.h>

#include <set>

namespace ark {
namespace {

std::vector<IdleTicks::Sighting> Volumes(std::uint64_t count) {
  std::vector<IdleTicks::Sighting> volumes;
  for (std::uint64_t id = 0; id < count; ++id) volumes.push_back({.volume = VolumeId(id)});
  return volumes;
}

TEST(IdleTicks, ThinOutAfterAVolumesLastWrite) {
  IdleTicks ticks;
  std::vector<int> seconds;
  for (int second = 0; second < 50; ++second) {
    if (!ticks.Choose(Volumes(1)).empty()) seconds.push_back(second);
  }
  EXPECT_EQ(seconds, (std::vector{2, 4, 8, 16, 32, 48}));
}

TEST(IdleTicks, ReachEveryVolumeOfAnIdleHostAtABoundedRateAndFavourABusyGroup) {
  IdleTicks ticks;
  std::vector<IdleTicks::Sighting> volumes = Volumes(200);
  std::multiset<VolumeId> chosen;
  for (int second = 0; second < 1100; ++second) {
    for (const VolumeId id : ticks.Choose(volumes)) chosen.insert(id);
  }
  EXPECT_LE(chosen.size(), 225U);
  for (const auto& volume : volumes) EXPECT_TRUE(chosen.contains(volume.volume));

  volumes[70].group = volumes[150].group = "guest";
  chosen.clear();
  for (int second = 0; second < 20; ++second) {
    ++volumes[70].progress;
    for (const VolumeId id : ticks.Choose(volumes)) chosen.insert(id);
  }
  EXPECT_EQ(chosen.count(VolumeId(70)), 0U);
  EXPECT_EQ(chosen.count(VolumeId(150)), 10U);
}

}  // namespace
}  // namespace ark
