#include <gtest/gtest.h>

#include "ark-store/orphans.h"
#include "proto/history/messages.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

using Names = std::vector<std::string>;

class Keeps : public testing::Test {
 protected:
  Status Snapshot(const std::string& name) {
    rig_.Write(0, 4096);
    rig_.Idle(1s);
    return rig_.client().CreateSnapshot(rig_.facts, name, rig_.clock.WallNow(), {});
  }
  void SetPolicy(const std::string& policy) {
    rig_.facts.policy = policy;
    ++rig_.facts.revision;
    for (const std::size_t index : {0, 1}) ASSERT_OK(rig_.store(index).Learn(rig_.facts));
  }
  void Stop(std::size_t index) { rig_.stores[index].store.reset(); }
  // As a daemon does when a store comes or goes.
  void Compare(std::size_t index) {
    std::vector<Colleague> stores;
    for (std::uint32_t id = 0; id < rig_.stores.size(); ++id) {
      const auto& store = rig_.stores[id].store;
      stores.push_back({.id = id, .up = store != nullptr, .api = id == index ? nullptr : store});
    }
    const Feeding feeding = rig_.facts.removed == WallTime() ? Feeding::kHere : Feeding::kNone;
    ASSERT_OK(CopyOrphans(rig_.store(index), stores, [&](const HistoryKey&) { return feeding; }));
  }
  // Snapshots and then holds.
  static Names Kept(const HistoryClient& client) {
    Names names;
    const Timeline timeline = client.GetTimeline("disk", {}).value_or(Timeline());
    for (const TimelinePoint& point : timeline.points) {
      if (!point.snapshot.empty()) names.push_back(point.snapshot);
    }
    for (const TimelineHold& hold : timeline.holds) names.push_back(hold.tag);
    return names;
  }
  Names KeptBy(std::size_t index) { return Kept(HistoryClient({rig_.stores[index].store})); }
  // The store lacks every point since its last.
  void LoseRecords() {
    rig_.Write(0, 512);
    rig_.Break("a test");
    rig_.Copy(rig_.head, 0, rig_.disk);
    rig_.Note(RecordKind::kValid);
    rig_.Send();
  }

  Rig rig_{2};
};

TEST_F(Keeps, WhatWasRemovedWhileAStoreWasAwayStaysRemoved) {
  for (const char* name : {"gone", "stays"}) ASSERT_OK(Snapshot(name));
  ASSERT_OK(rig_.client().CreateHold("disk", {"audit"}, {}));
  Stop(1);
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "gone"));
  ASSERT_OK(rig_.client().ReleaseHold("disk", "audit"));
  for (const std::size_t index : {0, 1}) rig_.Restart(index, /*cut_power=*/true);

  ASSERT_EQ(KeptBy(1), (Names{"gone", "stays", "audit"}));
  EXPECT_EQ(Kept(rig_.client()), Names{"stays"});
  EXPECT_TRUE(FailsWith(rig_.Resolve("gone"), ErrorCode::kNotFound));
  for (const std::size_t index : {0, 1}) {
    Compare(index);
    EXPECT_EQ(KeptBy(index), Names{"stays"});
  }
}

TEST_F(Keeps, ARemovalNeverTakesALaterOneOfTheSameName) {
  ASSERT_OK(Snapshot("name"));
  ASSERT_OK(rig_.client().CreateHold("disk", {"tag"}, {}));
  Stop(1);
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "name"));
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(rig_.client().ReleaseHold("disk", "tag"));
    ASSERT_OK(rig_.client().CreateHold("disk", {"tag"}, {}));
  }
  ASSERT_OK(rig_.client().ReleaseHold("disk", "tag"));
  Stop(0);
  rig_.Restart(1);
  ASSERT_OK(rig_.client().CreateHold("disk", {"tag"}, {}));
  rig_.Restart(0);
  // The returning store has yet to hear that the name is free.
  ASSERT_OK(Snapshot("name"));
  for (const std::size_t index : {0, 1}) Compare(index);
  for (const std::size_t index : {0, 1}) EXPECT_EQ(KeptBy(index), (Names{"name", "tag"}));
  EXPECT_TRUE(rig_.Matches(rig_.Resolve("name"), rig_.disk));
}

TEST_F(Keeps, TheLastSnapshotOfARemovedVolumeDoesNotBringItsHistoryBack) {
  ASSERT_OK(Snapshot("last"));
  rig_.facts.removed = rig_.clock.WallNow();
  SetPolicy("continuous=1s");
  rig_.Idle(3s);
  Stop(1);
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "last"));
  while (rig_.store().MergeStep()) continue;
  ASSERT_TRUE(FailsWith(rig_.Resolve(), ErrorCode::kNotFound));
  EXPECT_LT(rig_.folder().used_bytes(), kKiB);
  Compare(0);

  for (const std::size_t index : {0, 1}) rig_.Restart(index, /*cut_power=*/true);
  EXPECT_EQ(Kept(rig_.client()), Names());
  Compare(1);
  while (rig_.store(1).MergeStep()) continue;
  for (const std::size_t index : {0, 1}) {
    Compare(index);
    EXPECT_EQ(rig_.folder(index).used_bytes(), 0);
  }
}

TEST_F(Keeps, AnotherStoresRemovalDoesNotShortenALock) {
  SetPolicy("continuous=1h,lock=10s");
  ASSERT_OK(Snapshot("locked"));
  Stop(1);
  rig_.Idle(11s);
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "locked"));
  rig_.Restart(1);
  for (const std::size_t index : {0, 1}) Compare(index);
  EXPECT_EQ(Kept(rig_.client()), Names{"locked"});
  EXPECT_EQ(KeptBy(0), Names());
  rig_.Idle(11s);
  Compare(1);
  EXPECT_EQ(KeptBy(1), Names());
}

TEST_F(Keeps, AFailedAttemptLeavesTheSnapshotThatHadTheName) {
  ASSERT_OK(Snapshot("name"));
  EXPECT_TRUE(
      FailsWith(rig_.client().CreateSnapshot(rig_.facts, "name", rig_.clock.WallNow(), {}, 2),
                ErrorCode::kOutOfRange, "one reading"));
  EXPECT_EQ(Kept(rig_.client()), Names{"name"});
}

TEST_F(Keeps, TakingAnotherStoresHistoryKeepsOnesOwnSnapshotsAndRemovals) {
  ASSERT_OK(Snapshot("gone"));
  const WallTime shared = rig_.clock.WallNow();
  Stop(0);
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "gone"));
  ASSERT_OK(rig_.client().CreateSnapshot(rig_.facts, "own", shared, {}));
  Stop(1);
  rig_.Restart(0);
  ASSERT_OK(Snapshot("missed"));
  rig_.Restart(1);
  LoseRecords();
  Compare(1);
  EXPECT_EQ(KeptBy(1), (Names{"own", "missed"}));
  EXPECT_EQ(rig_.store(1).Health().problems, Names());
}

TEST_F(Keeps, ASnapshotThatCannotBeCopiedIsReportedUntilItIsRemoved) {
  for (const std::size_t away : {0, 1}) {
    Stop(away);
    ASSERT_OK(Snapshot("without" + std::to_string(away)));
    rig_.Restart(away);
    LoseRecords();
  }
  for (const std::size_t index : {0, 1}) {
    Compare(index);
    EXPECT_EQ(KeptBy(index), Names{"without" + std::to_string(1 - index)});
    const Names problems = rig_.store(index).Health().problems;
    ASSERT_EQ(problems.size(), 1);
    EXPECT_NE(problems[0].find("holds the snapshot 'without" + std::to_string(index)),
              std::string::npos);
  }
  ASSERT_OK(rig_.client().RemoveSnapshot("disk", "without0"));
  Compare(0);
  EXPECT_EQ(rig_.store(0).Health().problems, Names());
}

TEST_F(Keeps, ARemovalTakesNothingOfAnotherVolumeWithTheSameId) {
  ASSERT_OK(Snapshot("kept"));
  ASSERT_OK(rig_.client().CreateHold("disk", {"audit"}, {}));
  const spb::History victim = rig_.store().Query({})->histories(0);
  VolumeFacts other = rig_.facts;
  other.volume = VolumeId(rig_.facts.volume.value + 1);
  other.name = "other";
  ASSERT_OK(rig_.store().Open(other, 0));
  for (const std::uint64_t id : {victim.pins(0).id(), victim.holds(0).id()}) {
    spb::KeepRequest request;
    *request.mutable_key() = ToMessage(rig_.key());
    request.mutable_add_snapshot()->set_snapshot("decoy");
    request.mutable_add_snapshot()->set_id(id);
    EXPECT_TRUE(FailsWith(rig_.store().Keep(request), ErrorCode::kExists, "that id"));
    request.mutable_key()->set_volume(other.volume.value);
    ASSERT_OK(rig_.store().Keep(request));
    request.set_remove_snapshot("decoy");
    ASSERT_OK(rig_.store().Keep(request));
  }
  const auto all = rig_.client().List();
  ASSERT_OK(all);
  EXPECT_EQ(all->front().holds.size(), 1);
  for (const std::size_t index : {0, 1}) {
    Compare(index);
    EXPECT_EQ(KeptBy(index), (Names{"kept", "audit"}));
  }
}

TEST_F(Keeps, AHoldIsRefusedIfALaneCannotHearOfIt) {
  VolumeFacts wide = rig_.facts;
  wide.volume = VolumeId(2);
  wide.name = "wide";
  wide.lanes = 2;
  for (const std::uint32_t lane : {0, 1}) ASSERT_OK(rig_.store(lane).Open(wide, lane));
  Stop(1);
  EXPECT_TRUE(FailsWith(rig_.client().CreateHold("wide", {"audit"}, {}), ErrorCode::kUnavailable,
                        "lane 1"));
}

}  // namespace
}  // namespace ark
