// ARK_SEEDS=FIRST:END runs the storm on other seeds.

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "proto/history/group_timeline.h"
#include "tests/sim/history/auditor.h"
#include "tests/support/results.h"

namespace ark {
namespace {

constexpr Duration kHour = 3600s;

class Storm {
 public:
  explicit Storm(std::uint64_t seed)
      : site_(seed, {.volumes = 2,
                     .stores = 2 + seed % 2,
                     .lanes = static_cast<std::uint32_t>(1 + seed % 2),
                     .policy = seed % 3 == 0 ? "" : "continuous=6s,4s=3",
                     .encrypted = seed % 5 == 0}),
        world_(site_.world),
        auditor_(site_),
        writing_(KeepWriting()) {}

  World& Run() {
    for (int step = 0; step < 40 && world_.violation.empty(); ++step) {
      world_.Chance(0.45) ? Harm() : Mend();
      world_.RunFor(world_.Between(1ms, world_.Chance(0.1) ? 12s : 1500ms));
      auditor_.CheckOffers(/*reread=*/step % 8 == 0);
      if (world_.Chance(0.15)) {
        (void)auditor_.Snapshot(world_.Below(2), "s" + std::to_string(step), 2s);
      }
    }
    writing_ = {};
    MendAll();
    for (std::size_t volume = 0; volume < 2 && world_.violation.empty(); ++volume) {
      if (site_.HasGuest(volume)) site_.AwaitGuest(volume);
      auditor_.CheckConverges(volume);
    }
    auditor_.CheckOffers();
    auditor_.CheckSnapshots();
    if (site_.options.policy.empty()) auditor_.CheckDisksAgree(0, 1);
    return world_;
  }

 private:
  Task<> KeepWriting() {
    for (;;) {
      co_await world_.loop.Sleep(world_.Between(10us, 400ms));
      const std::size_t volume = world_.Below(2);
      for (auto burst = 1 + world_.Below(world_.Chance(0.05) ? 30 : 3); burst > 0; --burst) {
        if (const auto size = site_.WritableSize(volume)) ChangeAtRandom(volume, *size);
      }
    }
  }

  void ChangeAtRandom(std::size_t volume, std::uint64_t size) {
    if (world_.Chance(0.04)) {
      return site_.Resize(volume,
                          kWindow.end() - world_.Below(kWindowSectors * 3 / 4) * kSectorBytes);
    }
    const std::size_t sectors = SectorsOf({0, size}).second;
    const std::size_t first = world_.Below(sectors);
    site_.Write(volume, first, 1 + world_.Below(std::min<std::size_t>(sectors - first, 24)),
                world_.Chance(0.15));
  }

  void Harm() {
    const std::size_t volume = world_.Below(2);
    const std::size_t host = world_.Below(Site::kHosts);
    const std::size_t index = world_.Below(site_.stores.size());
    Site::SimStore& store = site_.stores[index];
    switch (world_.Below(14)) {
      case 0:
        return site_.KillGuest(volume);
      case 1:
        if (site_.HasGuest(volume) && site_.AgentRuns(0) && site_.AgentRuns(1))
          Migrate(volume, host);
        return;
      case 2:
        return site_.KillAgent(host);
      case 3:  // Every host is lost.
        for (std::size_t each = 0; each < Site::kHosts; ++each) site_.KillAgent(each);
        for (std::size_t each = 0; each < 2; ++each) site_.KillGuest(each);
        return;
      case 4:
        return site_.FreezeAgent(host, true);
      case 5:
        return site_.KillStore(index, world_.Chance(0.5));
      case 6:
        for (Site::SimStore& each : site_.stores) each.frozen = each.frozen || world_.Chance(0.8);
        return;
      case 7:
        return store.folder->set_capacity_bytes(store.folder->used_bytes());
      case 8:
        return store.folder->FailAfter(world_.Below(30));
      case 9:
        store.reply_loss = 0.3;
        return;
      case 10:
        site_.volume(volume).failure_chance = 0.1;
        site_.volume(volume).reads_take = world_.Between(0s, 300ms);
        return;
      case 11:
        site_.volume(volume).next_change_takes = world_.Between(500ms, 4s);
        return;
      case 12:
        return site_.SetProtected(volume, false);
      default:
        return StepClock();
    }
  }

  void Migrate(std::size_t volume, std::size_t host) {
    const bool was_writing = !writing_.empty();
    writing_ = {};
    site_.StopGuest(volume);
    site_.StartGuest(volume, host);
    if (was_writing) writing_ = KeepWriting();
  }

  // Only a running agent can tell when a step happened.
  void StepClock() {
    if (!site_.AgentRuns(0) || !site_.AgentRuns(1)) return;
    site_.StepClock(world_.Between(3s, 20s) * (world_.Chance(0.5) ? 1 : -1));
    world_.Reached("the clock stepped");
    world_.RunFor(1100ms);
  }

  void Mend() {
    if (world_.Chance(0.6)) MendAll();
    const std::size_t host = world_.Below(Site::kHosts);
    site_.StartAgent(host);
    for (std::size_t volume = 0; volume < 2; ++volume) {
      if (!site_.HasGuest(volume) && world_.Chance(0.7)) site_.StartGuest(volume, host);
    }
  }

  void MendAll() {
    for (std::size_t i = 0; i < site_.stores.size(); ++i) {
      site_.stores[i].folder->Revive();
      site_.stores[i].folder->set_capacity_bytes(kGiB);
      site_.stores[i].reply_loss = 0;
      site_.StartStore(i);
    }
    for (std::size_t host = 0; host < Site::kHosts; ++host) site_.StartAgent(host);
    for (std::size_t volume = 0; volume < 2; ++volume) {
      site_.volume(volume).failure_chance = 0;
      site_.volume(volume).reads_take = {};
      site_.SetProtected(volume, true);
    }
  }

  Site site_;
  World& world_;
  Auditor auditor_;
  Task<> writing_;
};

TEST(HistoryStorm, EveryOfferedPointIsAStateThatTheDiskHad) {
  unsigned first = 0;
  unsigned end = 40;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  if (const char* seeds = std::getenv("ARK_SEEDS")) {
    char* colon = nullptr;
    first = std::strtoul(seeds, &colon, 10);
    end = *colon == ':' ? std::strtoul(colon + 1, nullptr, 10) : first + 1;
  }
  std::map<std::string, std::uint64_t> reached;
  for (unsigned seed = first; seed < end; ++seed) {
    Storm storm(seed);
    const World& world = storm.Run();
    EXPECT_EQ(world.violation, "") << "ARK_SEEDS=" << seed;
    for (const auto& [what, times] : world.reached) reached[what] += times;
  }
  for (const auto& [what, times] : reached) std::printf("%10lu %s\n", times, what.c_str());
  if (end - first < 40) return;
  for (const char* what :
       {"a catch-up asked the writer", "a catch-up went by the shards' stamps",
        "a guest changed hosts", "a spool was used", "a store died while writing", "a store merged",
        "a store was full", "a store's answer was lost", "the clock stepped", "gap: a write failed",
        "gap: the agent did not keep up with the writer",
        "gap: the store was away or too slow, and the agent's spool filled",
        "gap: the writer or the agent stopped with changes unsent", "point: 4s", "point: base",
        "point: snapshot", "gap: the clock may have shown these times twice",
        "a time that was shown twice was tried on two disks"}) {
    EXPECT_GT(reached[what], 0U) << what;
  }
}

class History : public testing::Test {
 protected:
  explicit History(SiteOptions options = {}) : site_(1, std::move(options)) { site_.StartGuest(0); }
  void TearDown() override {
    auditor_.CheckOffers();
    EXPECT_EQ(site_.world.violation, "");
  }

  WallTime Now() const { return site_.world.clock.WallNow(); }
  void WriteAndWait(std::size_t volume, std::size_t first, std::size_t sectors) {
    site_.Write(volume, first, sectors);
    site_.AwaitGuest(volume);
    site_.world.RunFor(1ms);
  }
  Timeline TimelineOf(std::size_t volume) {
    return *site_.Client().GetTimeline(site_.volume(volume).facts.name, {});
  }
  // Writes more than the ring and the tee's backlog hold, beside the first 32 sectors.
  void Flood() {
    for (int i = 0; i < 8; ++i) {
      site_.Write(0, 64, 64);
      site_.world.RunFor(110ms);
    }
  }

  Site site_;
  Auditor auditor_{site_};
};

TEST_F(History, Trap3CatchUpWaitsForAWriteThatMissedTheRingAndIsStillRetrying) {
  WriteAndWait(0, 0, 8);
  auditor_.CheckConverges(0);
  site_.volume(0).next_change_takes = 20s;
  site_.Write(0, 0, 8);
  Flood();
  const WallTime meanwhile = Now();
  EXPECT_EQ(site_.Sync(0, 5s).state, Protection::kCatchingUp);
  EXPECT_EQ(site_.volume(0).read_bytes, 0U);
  site_.AwaitGuest(0);
  auditor_.CheckConverges(0);
  EXPECT_GT(site_.volume(0).read_bytes, 0U);
  EXPECT_TRUE(FailsWith(site_.Resolve(0, meanwhile), ErrorCode::kOutOfRange, "gap"));
}

TEST_F(History, Trap3ACopyIsNotAppliedOverANewerRecord) {
  site_.volume(0).reads_take = 2s;
  site_.FreezeAgent(0, true);
  Flood();
  site_.FreezeAgent(0, false);
  ASSERT_TRUE(site_.world.RunUntil(5s, [&] { return site_.volume(0).read_bytes > 0; }));
  site_.world.RunFor(100ms);
  // The old bytes are on their way to the agent.
  WriteAndWait(0, 64, 64);
  auditor_.CheckConverges(0);
}

TEST_F(History, ACatchUpKeepsToWhatChangedWhenTheGuestNeverReturns) {
  WriteAndWait(0, 0, kWindowSectors / 2);
  auditor_.CheckConverges(0);
  site_.KillAgent(0);
  WriteAndWait(0, 8, 1);
  site_.KillGuest(0);
  site_.StartAgent(0);
  site_.world.RunFor(5s);
  // One shard, and once for both stores.
  EXPECT_EQ(site_.volume(0).read_bytes, kBlockBytes);
  auditor_.CheckConverges(0);
}

TEST_F(History, AMigrationLeavesNoGap) {
  for (std::size_t move = 1; move <= 4; ++move) {
    WriteAndWait(0, move, 8);
    site_.StopGuest(0);
    site_.StartGuest(0, move % 2);
  }
  auditor_.CheckConverges(0);
  EXPECT_EQ(TimelineOf(0).ranges.size(), 1U);
  EXPECT_EQ(site_.volume(0).read_bytes, 0U);
}

class Spooling : public History {
 protected:
  Spooling() : History({.memory_bytes = 1}) {}
};

TEST_F(Spooling, Trap11ASnapshotWhoseMarkIsInTheSpoolIsNeverReported) {
  WriteAndWait(0, 0, 8);
  ASSERT_OK(auditor_.Snapshot(0, "safe", 5s));
  for (Site::SimStore& store : site_.stores) store.frozen = true;
  WriteAndWait(0, 0, 16);
  const WallTime doomed = Now();
  EXPECT_TRUE(FailsWith(auditor_.Snapshot(0, "doomed", 5s), ErrorCode::kTimedOut));
  ASSERT_GT(site_.spooled_bytes(), 0U);
  WriteAndWait(0, 0, 24);

  site_.KillAgent(0);
  site_.KillGuest(0);
  for (std::size_t i = 0; i < site_.stores.size(); ++i) {
    site_.KillStore(i, /*cut_power=*/true);
    site_.StartStore(i);
  }
  site_.StartAgent(0);
  auditor_.CheckConverges(0);
  auditor_.CheckSnapshots();
  EXPECT_TRUE(FailsWith(site_.Client().CreateSnapshot(site_.volume(0).facts, "doomed", doomed, {}),
                        ErrorCode::kOutOfRange, "gap"));
  EXPECT_EQ(TimelineOf(0).points.size(), 1U);
}

TEST_F(Spooling, AStoreThatWasAwayIsFedFromTheSpoolWithoutAGap) {
  site_.KillStore(0, false);
  site_.KillStore(1, false);
  for (std::size_t i = 0; i < 5; ++i) {
    WriteAndWait(0, i, 8);
    site_.world.RunFor(500ms);
  }
  ASSERT_GT(site_.spooled_bytes(), 0U);
  site_.StartStore(0);
  site_.StartStore(1);
  auditor_.CheckConverges(0);
  EXPECT_EQ(TimelineOf(0).ranges.size(), 1U);
  EXPECT_EQ(site_.spooled_bytes(), 0U);
}

class Group : public History {
 protected:
  static constexpr std::size_t kLog = 0;
  static constexpr std::size_t kData = 1;
  Group() : History({.volumes = 2, .spool_bytes = kMiB}) { site_.StartGuest(kData); }

  // Both disks number their writes, and the log gets each number first.
  void Commit() {
    WriteAndWait(kLog, 0, 1);
    times_.push_back(Now());
    WriteAndWait(kData, 1, 1);
    times_.push_back(Now());
  }
  // Returns at how many of the times both disks have a point.
  int ExpectNoDataWithoutItsLog() {
    auditor_.CheckConverges(kLog);
    auditor_.CheckConverges(kData);
    const std::array disks{TimelineOf(kLog), TimelineOf(kData)};
    const Timeline group = GroupTimeline("group", disks);
    int shared = 0;
    for (const WallTime time : times_) {
      const auto log = site_.Read(site_.Resolve(kLog, time));
      const auto data = site_.Read(site_.Resolve(kData, time));
      if (std::ranges::any_of(group.ranges,
                              [&](auto& r) { return r.from <= time && time <= r.to; })) {
        EXPECT_TRUE(log && data);
      }
      if (!log || !data) continue;
      ++shared;
      EXPECT_TRUE(std::ranges::any_of(site_.MomentsOf(time), [&](BootTime moment) {
        return site_.volume(kLog).CouldHaveBeen(*log, moment) &&
               site_.volume(kData).CouldHaveBeen(*data, moment);
      }));
      EXPECT_GE(log->sectors[0], data->sectors[1]);
    }
    return shared;
  }

  std::vector<WallTime> times_;
};

TEST_F(Group, DisksShareEveryPoint) {
  for (int i = 0; i < 200; ++i) Commit();
  EXPECT_EQ(ExpectNoDataWithoutItsLog(), 400);
}

TEST_F(Group, Trap10AClockSteppedBackNeverGivesTheDataWithoutItsLog) {
  Commit();
  site_.world.RunFor(20s);
  for (int i = 0; i < 20; ++i) {
    Commit();
    site_.world.RunFor(200ms);
  }
  // The log is busy across the step, and the data disk idle.
  for (int i = 0; i < 10; ++i) {
    if (i == 5) site_.StepClock(-10s);
    WriteAndWait(kLog, 0, 1);
  }
  for (int i = 0; i < 80; ++i) {
    Commit();
    site_.world.RunFor(200ms);
  }
  const int shared = ExpectNoDataWithoutItsLog();
  EXPECT_GT(shared, 20);
  EXPECT_LT(shared, std::ssize(times_));
  EXPECT_TRUE(FailsWith(site_.Resolve(kData, times_[10]), ErrorCode::kOutOfRange, "twice"));
}

// The log's gap holds the first readings and the step, and the data's the step and the second ones.
TEST_F(Group, Trap10AStepInsideGapsDoesNotGiveTheDisksDifferentReadings) {
  const auto commit_for = [this](int seconds) {
    for (int i = 0; i < 5 * seconds; ++i) {
      Commit();
      site_.world.RunFor(200ms);
    }
  };
  commit_for(15);
  site_.SetProtected(kLog, false);
  commit_for(12);
  site_.SetProtected(kData, false);
  commit_for(2);
  site_.StepClock(-10s);
  commit_for(2);
  site_.SetProtected(kLog, true);
  commit_for(12);
  site_.SetProtected(kData, true);
  commit_for(15);
  EXPECT_GT(ExpectNoDataWithoutItsLog(), 50);

  // Four seconds before the data's gap.
  const WallTime twice = times_[2 * 5 * 23];
  ASSERT_EQ(site_.MomentsOf(twice).size(), 2U);
  for (const std::size_t disk : {kLog, kData}) {
    EXPECT_TRUE(FailsWith(site_.Resolve(disk, twice), ErrorCode::kOutOfRange, "twice"));
    EXPECT_OK(site_.Client().CreateSnapshot(site_.volume(disk).facts, "known", twice, {}, 1));
  }
  // As for the present: the data's last reading is the one that it missed.
  EXPECT_FALSE(site_.Client().CreateSnapshot(site_.volume(kData).facts, "last", twice, {}));
}

TEST_F(History, AStepIsNoticedThoughNoAgentRanAndCostsOnlyTheTimesShownTwice) {
  const auto step_unseen = [this](Duration step) {
    site_.KillAgent(0);
    WriteAndWait(0, 0, 1);
    site_.KillGuest(0);
    site_.StepClock(step);
    site_.StartAgent(0);
    auditor_.CheckConverges(0);
    site_.StartGuest(0);
    site_.world.RunFor(60s);
  };
  site_.world.RunFor(60s);
  const WallTime broke = Now();
  site_.world.RunFor(10s);
  site_.KillAgent(0);
  site_.world.RunFor(20s);
  // Back to ten seconds into the gap.
  step_unseen(-10s);
  EXPECT_OK(site_.Resolve(0, broke - 5s));
  EXPECT_TRUE(FailsWith(site_.Resolve(0, broke + 25s), ErrorCode::kOutOfRange, "twice"));
  EXPECT_OK(site_.Resolve(0, broke + 35s));

  // The times that a wrong clock skipped are good once it has been set right.
  step_unseen(kHour);
  site_.StepClock(-kHour);
  WriteAndWait(0, 0, 1);
  site_.world.RunFor(10s);
  const WallTime right = Now();
  auditor_.CheckConverges(0);
  EXPECT_OK(site_.Resolve(0, right));
}

TEST_F(History, AClockStepDoesNotVouchForChangesThatWereLost) {
  WriteAndWait(0, 0, 8);
  site_.volume(0).next_change_takes = 5s;
  site_.Write(0, 0, 8);
  Flood();
  const WallTime meanwhile = Now();
  site_.world.RunFor(2s);
  site_.StepClock(kHour);
  site_.world.RunFor(1s);
  site_.Write(0, 8, 8);
  site_.AwaitGuest(0);
  auditor_.CheckConverges(0);
  EXPECT_TRUE(FailsWith(site_.Resolve(0, meanwhile), ErrorCode::kOutOfRange, "gap"));
}

TEST_F(History, EitherReadingOfARepeatedTimeCanBeNamed) {
  site_.world.RunFor(kHour);
  WriteAndWait(0, 0, 1);
  const WallTime twice = Now();
  site_.world.RunFor(10s);
  site_.StepClock(-kHour / 2);
  WriteAndWait(0, 0, 1);
  site_.world.RunFor(kHour);
  auditor_.CheckConverges(0);
  ASSERT_TRUE(FailsWith(site_.Resolve(0, twice), ErrorCode::kOutOfRange, "twice"));
  const VolumeFacts& facts = site_.volume(0).facts;
  for (const int reading : {1, 2}) {
    const std::string name = "reading" + std::to_string(reading);
    ASSERT_OK(site_.Client().CreateSnapshot(facts, name, twice, {}, reading));
    const PointName point{
        .volume = facts.name, .kind = PointName::Kind::kSnapshot, .snapshot = name};
    EXPECT_EQ(site_.Read(site_.Client().Resolve(point, {}))->sectors[0], unsigned(reading));
  }
  EXPECT_TRUE(FailsWith(site_.Client().CreateSnapshot(facts, "third", twice, {}, 3),
                        ErrorCode::kOutOfRange, "only 2 readings"));
}

TEST_F(Group, Trap12AGarbledRingHarmsNeitherThePastNorAnotherVolume) {
  for (int i = 0; i < 5; ++i) Commit();
  ASSERT_EQ(ExpectNoDataWithoutItsLog(), 10);
  site_.FreezeAgent(0, true);
  const RingMemory& ring = site_.RingOf(kLog);
  const std::uint64_t position = ring.header().head;
  WriteAndWait(kLog, 0, 1);
  ring.CopyIn(position + offsetof(RingRecord, length), BytesOf(kVolumeBytesMax));
  site_.FreezeAgent(0, false);
  EXPECT_NE(site_.Sync(kLog, 2s).state, Protection::kCurrent);

  WriteAndWait(kData, 2, 1);
  auditor_.CheckConverges(kData);
  site_.KillGuest(kLog);
  EXPECT_EQ(ExpectNoDataWithoutItsLog(), 10);
}

}  // namespace
}  // namespace ark
