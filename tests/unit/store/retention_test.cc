#include <gtest/gtest.h>

#include "proto/history/messages.h"
#include "proto/history/policy.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

using std::chrono::hours;

void Work(Rig& rig, Duration time, std::uint64_t bytes_a_second = 32 * kKiB) {
  for (; time > 0s; time -= 1s) {
    rig.Write(0, bytes_a_second);
    rig.Idle(1s);
  }
}

Status Snapshot(Rig& rig, const std::string& name) {
  rig.Note(RecordKind::kTick);
  rig.Send();
  return rig.client().CreateSnapshot(rig.facts, name, rig.clock.WallNow(), {});
}

void SetPolicy(Rig& rig, const std::string& policy) {
  rig.facts.policy = policy;
  ++rig.facts.revision;
  ASSERT_OK(rig.store().Learn(rig.facts));
}

void StepClock(Rig& rig, Duration step) {
  const auto from = static_cast<std::uint64_t>(NanosOf(rig.clock.WallNow()));
  rig.clock.StepWall(step);
  rig.Note(RecordKind::kClockStep, from);
}

std::map<std::string, int> CountTiers(const Rig& rig) {
  std::map<std::string, int> counts;
  const auto timeline = rig.client().GetTimeline("disk", {});
  for (const TimelinePoint& point : timeline->points) ++counts[point.tier];
  return counts;
}

// Loses some changes, and heals while more are made; sometimes that breaks as well.
void BreakAndCatchUp(Rig& rig) {
  do {
    rig.Send();
    rig.ChangeAtRandom();
    rig.ChangeAtRandom();
    rig.Break("a test");
    const Stamp gap = rig.head;
    for (std::uint64_t offset = 0; offset < rig.disk.size(); offset += 48 * kKiB) {
      std::string copy = rig.disk.substr(offset, 48 * kKiB);
      rig.ChangeAtRandom();
      copy.resize(std::min(copy.size(), rig.disk.size() - std::min(offset, rig.disk.size())));
      if (!copy.empty()) rig.Copy(gap, offset, copy);
      rig.Send();
    }
    if (rig.random() % 3 == 0) rig.Idle(3s);
  } while (rig.random() % 4 == 0);
  rig.Note(RecordKind::kValid);
}

TEST(Retention, EveryOfferedPointIsRealThroughMergesGapsAndCrashes) {
  const char* wanted = std::getenv("ARK_STORE_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  const std::uint64_t seeds = wanted != nullptr ? std::stoull(wanted) : 30;
  int restarts = 0;
  int layered = 0;
  for (std::uint64_t seed = 1; seed <= seeds; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Rig rig(1, "continuous=3s,2s=3,8s=2", seed);
    if (seed % 3 == 0) rig.stores[0].layers = std::make_shared<MemoryFolder>();
    if (seed % 4 == 0) rig.stores[0].quota_bytes = 16 * kMiB;
    rig.Restart();
    std::map<std::string, std::string> snapshots;
    for (int second = 0; second < 40; ++second) {
      rig.folder().FailAfter(rig.random() % 60, rig.random() % 2 == 0 ? 1 : UINT64_MAX);
      for (auto changes = rig.random() % 12; changes > 0; --changes) {
        rig.ChangeAtRandom();
        if (rig.random() % 3 == 0) rig.Send();
      }
      if (rig.random() % 10 == 0) BreakAndCatchUp(rig);
      if (rig.random() % 10 == 0) {
        rig.Note(RecordKind::kSeal);
        rig.Begin();
      }
      rig.Idle(1s);
      ASSERT_FALSE(HasFatalFailure());
      rig.folder().Revive();
      const std::string name = "s" + std::to_string(rig.random() % 30);
      if (snapshots.erase(name) > 0) {
        ASSERT_OK(rig.client().RemoveSnapshot("disk", name));
      } else if (name.size() == 2 && Snapshot(rig, name)) {
        snapshots[name] = rig.disk;
      }
      if (rig.random() % 10 == 0) rig.Restart(0, true);
      ASSERT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
      if (second % 4 == 0) {
        ASSERT_TRUE(rig.OffersOnlyRealPoints());
      }
    }
    for (const auto& [name, disk] : snapshots) ASSERT_TRUE(rig.Matches(rig.Resolve(name), disk));
    const auto report = rig.store().Verify({});
    ASSERT_EQ(report->lost(), 0) << report->findings(0);
    restarts += rig.restarts - 2;
    layered += CountTiers(rig)["2s"] > 0 ? 1 : 0;
  }
  EXPECT_GT(restarts, 5 * seeds);
  EXPECT_GT(layered, seeds / 2);
}

TEST(Retention, KeepsWhatThePolicySaysAndFreesTheRest) {
  Rig rig(1, "continuous=5s,10s=6,60s=3");
  Work(rig, 400s);
  const std::map<std::string, int> wanted{{"10s", 6}, {"60s", 2}, {"base", 1}};
  EXPECT_EQ(CountTiers(rig), wanted);
  const TimeRange range = rig.client().GetTimeline("disk", {})->ranges.at(0);
  EXPECT_GE(range.to - range.from, 5s);
  EXPECT_LE(range.to - range.from, 9s);
  EXPECT_TRUE(rig.OffersOnlyRealPoints());
  EXPECT_TRUE(FailsWith(rig.Resolve(range.from - 15500ms), ErrorCode::kOutOfRange, "later point"));
  EXPECT_LT(rig.folder().used_bytes(), 25 * 32 * kKiB);

  rig.Zero(0, Rig::kSize);
  rig.Idle(300s);
  EXPECT_LT(rig.folder().used_bytes(), 8 * kKiB);
}

TEST(Retention, AnOpenPointOutlivesItsExpiry) {
  Rig rig(1, "continuous=1s");
  Work(rig, 1s);
  const std::string wanted = rig.disk.substr(0, 4096);
  const auto point = rig.Resolve();
  const auto reader = rig.store().OpenPoint(rig.key(), point->lanes[0].stamp);
  Work(rig, 10s);
  ASSERT_TRUE(FailsWith(rig.Read(point), ErrorCode::kOutOfRange, "expired"));
  EXPECT_EQ(std::memcmp((*reader)->Read({0, 4096})->data.data(), wanted.data(), 4096), 0);
}

TEST(Retention, ClockStepsAndOutagesExpireNothing) {
  for (const Duration step : {Duration(hours(-1)), Duration(hours(30 * 24))}) {
    Rig rig(1, "continuous=20s,10s=6");
    Work(rig, 5s);
    const WallTime early = rig.clock.WallNow();
    const std::string disk = rig.disk;
    StepClock(rig, step);
    Work(rig, 5s);
    rig.store().Flush();
    rig.stores[0].store.reset();
    rig.clock.Advance(600s);
    rig.Restart();
    Work(rig, 5s);
    EXPECT_TRUE(rig.Matches(rig.Resolve(early), disk));
    Work(rig, 30s);
    // The outage brought sixty slots at once, and the point before them has not aged by that.
    EXPECT_TRUE(rig.Matches(rig.Resolve(rig.facts.created), std::string(Rig::kSize, '\0')));
    EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  }
}

TEST(Retention, AGroupsDiskRefusesARepeatedTimeWhoseFirstShowingHasExpired) {
  for (const bool grouped : {false, true}) {
    Rig rig;
    if (grouped) rig.facts.group = "guest";
    SetPolicy(rig, "continuous=20s,4s=20");
    Work(rig, 20s);
    const WallTime step = rig.clock.WallNow();
    StepClock(rig, -15s);
    Work(rig, 13s);
    const std::string second = rig.disk;
    const WallTime twice = rig.clock.WallNow() - 500ms;
    ASSERT_LT(twice, step);
    Work(rig, 15s);
    rig.Restart(0, true);
    if (grouped) {
      EXPECT_TRUE(FailsWith(rig.Resolve(twice), ErrorCode::kOutOfRange, "has expired"));
      const auto timeline = rig.client().GetTimeline("disk", {});
      for (const TimeRange& range : timeline->ranges) EXPECT_GT(range.from, twice);
      for (const TimelinePoint& point : timeline->points) EXPECT_TRUE(rig.Resolve(point.at));
      ASSERT_OK(rig.client().CreateSnapshot(rig.facts, "held", twice, {}, 1));
    }
    EXPECT_TRUE(rig.Matches(grouped ? rig.Resolve("held") : rig.Resolve(twice), second));
    EXPECT_TRUE(rig.Resolve(step + 1s));
  }
}

TEST(Retention, AnIdleDiskOfAGroupLosesOnlySecondsInAPowerCut) {
  Rig rig;
  rig.facts.group = "guest";
  SetPolicy(rig, "continuous=12h");
  Work(rig, 1s);
  for (int cut = 0; cut < 5; ++cut) {
    rig.Idle(301s + cut * 1s);
    rig.Restart(0, true);
    EXPECT_TRUE(rig.Matches(rig.Resolve(rig.clock.WallNow() - 5s), rig.disk));
  }
}

TEST(Retention, AHoldStopsMergingUntilReleased) {
  Rig rig(1, "continuous=2s");
  Work(rig, 1s);
  const WallTime before = rig.clock.WallNow();
  Work(rig, 1s);
  const WallTime held = rig.clock.WallNow();
  ASSERT_OK(rig.client().CreateHold("disk", {"audit", held}, {}));
  Work(rig, 20s);
  EXPECT_TRUE(rig.Matches(rig.Resolve(held), rig.DiskAt(held)));
  EXPECT_FALSE(rig.Resolve(before - 500ms));
  ASSERT_OK(rig.client().ReleaseHold("disk", "audit"));
  Work(rig, 2s);
  EXPECT_TRUE(FailsWith(rig.Resolve(held), ErrorCode::kOutOfRange));
  EXPECT_TRUE(FailsWith(rig.client().ReleaseHold("disk", "audit"), ErrorCode::kNotFound));
}

TEST(Retention, NothingFromTheClusterShortensALock) {
  Rig rig(1, "continuous=1s,lock=60s");
  Work(rig, 2s);
  const WallTime early = rig.clock.WallNow();
  ASSERT_OK(Snapshot(rig, "kept"));
  EXPECT_TRUE(FailsWith(rig.client().RemoveSnapshot("disk", "kept"), ErrorCode::kDenied, "lock"));
  SetPolicy(rig, "continuous=1s,lock=1s");
  SetPolicy(rig, "none");
  rig.facts.removed = rig.clock.WallNow();
  rig.facts.staged = true;
  SetPolicy(rig, "continuous=1s");
  Work(rig, 50s, 512);
  EXPECT_TRUE(rig.Matches(rig.Resolve(early - 500ms), rig.DiskAt(early - 500ms)));
  Work(rig, 40s, 512);
  EXPECT_OK(rig.client().RemoveSnapshot("disk", "kept"));
}

TEST(Retention, CallingAVolumeRemovedDoesNotUnlockWhatIsWrittenAfterwards) {
  Rig rig(1, "continuous=1s,lock=20s");
  rig.facts.removed = rig.clock.WallNow();
  SetPolicy(rig, rig.facts.policy);
  Work(rig, 18s, 512);
  rig.Restart(0, /*cut_power=*/true);
  rig.Idle(10s);
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  rig.clock.Advance(15s);
  rig.store().Tick();
  while (rig.store().MergeStep()) continue;
  EXPECT_TRUE(FailsWith(rig.Resolve(), ErrorCode::kNotFound));
}

TEST(Retention, ARemovedVolumeGoesOnceItsSnapshotsHave) {
  Rig rig(1, "continuous=2s,2s=2");
  Work(rig, 2s);
  ASSERT_OK(Snapshot(rig, "last"));
  EXPECT_TRUE(FailsWith((rig.clock.Advance(1s), Snapshot(rig, "last")), ErrorCode::kExists));
  rig.facts.removed = rig.clock.WallNow();
  SetPolicy(rig, rig.facts.policy);
  rig.Idle(20s);
  EXPECT_TRUE(rig.Matches(rig.Resolve("last"), rig.disk));
  ASSERT_OK(rig.client().RemoveSnapshot("disk", "last"));
  while (rig.store().MergeStep()) continue;
  EXPECT_TRUE(FailsWith(rig.Resolve(), ErrorCode::kNotFound));
  rig.store().ForgetRemovals({});
  EXPECT_EQ(rig.folder().used_bytes(), 0);
}

TEST(Retention, APowerCutDoesNotBringBackHalfOfAnErasedHistory) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    Rig rig(1, "continuous=1s", seed);
    rig.Write(0, kBlockBytes);
    rig.Send();
    rig.facts.removed = rig.clock.WallNow();
    SetPolicy(rig, rig.facts.policy);
    rig.clock.Advance(2s);
    rig.store().Tick();
    while (rig.store().MergeStep()) continue;
    ASSERT_EQ(rig.folder().used_bytes(), 0);
    rig.Restart(0, /*cut_power=*/true);
    EXPECT_EQ(rig.store().Health().problems, std::vector<std::string>()) << seed;
  }
}

TEST(Retention, APublishedHistoryCannotBeHiddenAgain) {
  Rig rig;
  rig.facts.staged = true;
  SetPolicy(rig, rig.facts.policy);
  EXPECT_EQ(rig.client().List()->size(), 1U);
}

TEST(Retention, AFullStoreStopsNewHistoryAndNothingElse) {
  for (const bool by_quota : {true, false}) {
    Rig rig;
    if (by_quota) rig.stores[0].quota_bytes = 2 * kMiB;
    if (!by_quota) rig.folder().set_capacity_bytes(2 * kMiB);
    rig.Restart();
    std::string batch;
    Result<StreamPosition> position = rig.store().Open(rig.facts, 0);
    std::uint64_t serial = 0;
    while (position) {
      serial = position->serial;
      rig.Write(0, 32 * kKiB);
      batch = rig.TakeBatch();
      position = rig.store().Append(rig.key(), serial, {&batch, 1});
    }
    EXPECT_TRUE(FailsWith(position, ErrorCode::kNoSpace, "is full"));
    EXPECT_EQ(rig.store().Health().problems.size(), 1);
    EXPECT_EQ(rig.client().GetTimeline("disk", {})->ranges.at(0).from, rig.facts.created);
    EXPECT_TRUE(rig.OffersOnlyRealPoints());

    SetPolicy(rig, "continuous=1s");
    for (int second = 0; second < 4; ++second) {
      rig.clock.Advance(1s);
      rig.store().Tick();
      while (rig.store().MergeStep()) ASSERT_LE(rig.folder().used_bytes(), 2 * kMiB);
    }
    EXPECT_TRUE(rig.store().Health().problems.empty());
    EXPECT_OK(rig.store().Append(rig.key(), serial, {&batch, 1}));
    EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  }
}

TEST(Policy, ParsesWhatItPrintsAndRefusesNonsense) {
  EXPECT_EQ(FormatPolicy(*ParsePolicy("")), kDefaultPolicy);
  EXPECT_EQ(FormatPolicy(*ParsePolicy("lock=1h, 60s=3,10s=6,continuous=5s")),
            "continuous=5s,10s=6,60s=3,lock=1h");
  for (const char* text :
       {"hourly=3", "continuous", "continuous=0s", "continuous=1h,", "none",
        "continuous=1h,hourly=0", "continuous=1h,hourly=-1", "continuous=1h,often=2",
        "continuous=1h,hourly=2,60m=2", "continuous=1h,continuous=2h", "continuous=1h,weekly=9999",
        "continuous=1h,daily=2x"}) {
    EXPECT_TRUE(FailsWith(ParsePolicy(text), ErrorCode::kInvalid, text));
  }
}

}  // namespace
}  // namespace ark
