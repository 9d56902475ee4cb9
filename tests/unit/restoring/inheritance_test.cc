// The history of a restored volume, which starts with the files of its parent's.

#include "proto/history/messages.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

void Churn(Rig& rig, int changes) {
  for (int i = 0; i < changes; ++i) {
    rig.ChangeAtRandom();
    if (i % 5 == 0) rig.Send();
  }
  rig.Send();
}

// As `ark revert` does. The stores hear of the new volume with the next Send().
void Revert(Rig& rig, WallTime time) {
  const PointDescriptor point = rig.Resolve(time).value();
  const std::string pin = NewParentPin(rig.clock.WallNow(), rig.random());
  ASSERT_OK(rig.client().PinParent(point, pin));
  rig.disk = rig.DiskAt(time);
  rig.clock.Advance(1ms);
  VolumeFacts& facts = rig.facts;
  facts.removed = rig.clock.WallNow();
  ++facts.revision;
  ASSERT_OK(rig.store().Learn(facts));
  rig.clock.Advance(1ms);
  rig.head = {WriterEpoch(point.lanes[0].stamp.epoch.value + 1), 0};
  facts.volume = VolumeId(facts.volume.value + 1);
  facts.created = rig.clock.WallNow();
  facts.removed = {};
  facts.size = facts.created_size = point.size;
  facts.writer_epoch = facts.first_epoch = rig.head.epoch;
  facts.restored = true;
  facts.parent_pin = pin;
}

void ReleaseParents(Rig& rig) {
  ASSERT_OK(rig.client().ReleaseParents([](const std::string&) { return true; }));
}

TEST(Inheritance, Trap9EveryGenerationOutlivesItsParentThroughMergesAndPowerCuts) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Rig rig(1, "continuous=4s,2s=2", seed);
    for (int generation = 0; generation < 4; ++generation) {
      Churn(rig, 30);
      const WallTime time = rig.clock.WallNow();
      Churn(rig, 10);
      Revert(rig, time);
      const std::string start = rig.disk;
      rig.Begin();
      rig.Send();
      ASSERT_TRUE(rig.Matches(rig.Resolve(rig.facts.created), start));
      ReleaseParents(rig);
      for (int second = 0; second < 14; ++second) {
        if (rig.random() % (1 + seed % 8) == 0) Churn(rig, 2);
        rig.Idle(1s);
        if (rig.random() % 5 == 0) rig.Restart(0, true);
        ASSERT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
      }
    }
    rig.Idle(20s);
    EXPECT_EQ(rig.store().Query({}).value().histories_size(), 1);
    EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  }
}

TEST(Inheritance, SharedFilesCountOnceAndStaySharedWhileLittleChanges) {
  Rig rig(1, "continuous=2s");
  rig.Write(0, Rig::kSize);
  rig.Send();
  Revert(rig, rig.clock.WallNow());
  rig.Begin();
  rig.Write(0, kSectorBytes);
  rig.Send();
  const auto holds_one_copy = [&rig] {
    const std::uint64_t counted = rig.store().Health().used_bytes;
    EXPECT_GT(counted, Rig::kSize);
    EXPECT_LT(counted, Rig::kSize * 5 / 4);
    EXPECT_LT(rig.folder().used_bytes(), Rig::kSize * 5 / 4);
  };
  holds_one_copy();
  rig.Restart();
  holds_one_copy();
  ReleaseParents(rig);
  rig.Idle(10s);
  holds_one_copy();
  EXPECT_LT(rig.client().GetTimeline("disk", {}).value().stored_bytes, Rig::kSize / 4);
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Inheritance, ACrashAtAnyStepLeavesTheWholePointOrNoneAndTheParentIntact) {
  int whole = 0;
  int none = 0;
  for (std::uint64_t step = 0; whole < 3; ++step) {
    SCOPED_TRACE(step);
    Rig rig(1, {}, step);
    Churn(rig, 20);
    const WallTime time = rig.clock.WallNow();
    Revert(rig, time);
    rig.folder().FailAfter(step);
    (void)rig.store().Open(rig.facts, 0);
    rig.Restart(0, true);
    if (rig.store().Open(rig.facts, 0).value().head == Stamp{}) {
      EXPECT_FALSE(rig.Resolve().has_value());
      ++none;
    } else {
      EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
      whole += none > 0 ? 1 : 0;
    }
    EXPECT_TRUE(rig.Matches(rig.Resolve(time), rig.disk));
    ASSERT_LT(step, 200U);
  }
}

}  // namespace
}  // namespace ark
