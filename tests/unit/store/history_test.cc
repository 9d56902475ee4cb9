#include <gtest/gtest.h>

#include "base/codec.h"
#include "base/text/times.h"
#include "proto/history/messages.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

using std::chrono::hours;

Status AppendOne(Rig& rig, const Record& record, const std::string& data = {}) {
  BatchBuilder builder;
  builder.Add(record, AsBytes(data));
  const std::string batch = builder.Finish();
  ARK_TRY(rig.store().Append(rig.key(), rig.store().Open(rig.facts, 0)->serial, {&batch, 1}));
  return {};
}

TEST(History, RefusesEveryRecordThatDoesNotFollow) {
  Rig rig;
  rig.Write(0, 512);
  rig.Send();
  const auto before = rig.store().Open(rig.facts, 0);
  const std::string sector(512, 'x');
  const WallTime now = rig.clock.WallNow();
  const auto stamp = [](std::uint64_t epoch, std::uint64_t sequence) {
    return Stamp{WriterEpoch(epoch), sequence};
  };
  const auto refused = [&](RecordKind kind, Stamp at, std::uint64_t offset,
                           const std::string& data = {}) {
    return AppendOne(rig, {kind, at, now, offset, kind == RecordKind::kSkip ? 1U : 512U}, data);
  };
  EXPECT_TRUE(FailsWith(refused(RecordKind::kWrite, stamp(1, 3), 0, sector), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kWrite, stamp(1, 1), 0, sector), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kWrite, stamp(2, 2), 0, sector), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kWrite, stamp(0, 2), 0, sector), ErrorCode::kFenced));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kZero, stamp(1, 2), Rig::kSize), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kZero, stamp(1, 2), 100), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kSkip, stamp(1, 3), 0), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kTick, stamp(1, 2), 0), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kBegin, stamp(2, 0), 1), ErrorCode::kStale, "seal"));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kGap, stamp(1, 1), 0), ErrorCode::kStale));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kCopy, stamp(1, 1), 0, sector), ErrorCode::kStale));
  EXPECT_EQ(*rig.store().Open(rig.facts, 0), *before);

  rig.Note(RecordKind::kSeal);
  rig.Send();
  EXPECT_TRUE(FailsWith(refused(RecordKind::kZero, stamp(1, 2), 0), ErrorCode::kStale, "sealed"));
  EXPECT_TRUE(FailsWith(refused(RecordKind::kBegin, stamp(3, 0), 2), ErrorCode::kStale, "seal"));
}

TEST(History, TakesAResentAppendOnce) {
  Rig rig;
  rig.Write(0, 4096);
  const std::string batch = rig.TakeBatch();
  const auto first = rig.store().Append(rig.key(), 1, {&batch, 1});
  ASSERT_OK(first);
  const std::uint64_t used = rig.folder().used_bytes();
  EXPECT_EQ(*rig.store().Append(rig.key(), 1, {&batch, 1}), *first);
  EXPECT_EQ(rig.folder().used_bytes(), used);
  rig.Write(0, 512);
  const std::string other = rig.TakeBatch();
  EXPECT_TRUE(FailsWith(rig.store().Append(rig.key(), 1, {&other, 1}), ErrorCode::kStale));
}

TEST(History, Trap3ACopyNeverCoversANewerRecord) {
  Rig rig;
  rig.Write(0, 8192);
  rig.Send();
  const WallTime before = rig.clock.WallNow();
  const std::string old_disk = rig.disk;
  rig.Write(0, 8192);
  rig.Break("the ring was full");
  const Stamp gap = rig.head;
  const std::string read_early = rig.disk;
  rig.Write(512, 70 * kKiB);  // Fills a segment, so that the copy lies in the next.
  rig.Send();
  const WallTime inside = rig.clock.WallNow();
  rig.Copy(gap, 0, read_early);
  rig.clock.Advance(1s);
  rig.Note(RecordKind::kValid);
  rig.Send();

  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  EXPECT_TRUE(rig.Matches(rig.Resolve(before), old_disk));
  for (const std::string& named : {std::string("the ring was full"), FormatUnixSeconds(before),
                                   FormatUnixSeconds(rig.clock.WallNow())}) {
    EXPECT_TRUE(FailsWith(rig.Resolve(inside), ErrorCode::kOutOfRange, named));
  }
  EXPECT_TRUE(FailsWith(rig.store().OpenPoint(rig.key(), gap), ErrorCode::kOutOfRange));
  const auto timeline = rig.client().GetTimeline("disk", {});
  ASSERT_EQ(timeline->gaps.size(), 1);
  EXPECT_EQ(timeline->gaps[0].from, before);
  EXPECT_EQ(timeline->gaps[0].to, rig.clock.WallNow());
}

TEST(History, OneStoreCoversTheOthersGap) {
  Rig rig(2);
  auto away = std::exchange(rig.stores[1].store, nullptr);
  rig.Write(0, 512);
  rig.Idle(2s);
  std::swap(away, rig.stores[0].store);
  rig.Restart(1);
  rig.Break("the store was away");
  rig.Copy(rig.head, 0, rig.disk);
  rig.Note(RecordKind::kValid);
  rig.Send();
  EXPECT_EQ(rig.client().GetTimeline("disk", {})->gaps.size(), 1);
  rig.Restart(0);
  rig.Idle(1s);
  const auto timeline = rig.client().GetTimeline("disk", {});
  EXPECT_EQ(timeline->ranges.size(), 1);
  EXPECT_TRUE(timeline->gaps.empty());
  EXPECT_EQ(rig.Resolve()->lanes[0].homes.size(), 2);
  EXPECT_TRUE(rig.OffersOnlyRealPoints());
}

TEST(History, RefusesTimesOutsideIt) {
  Rig rig;
  rig.Idle(2s);
  EXPECT_TRUE(FailsWith(rig.Resolve(rig.facts.created - 1us), ErrorCode::kOutOfRange, "before"));
  EXPECT_TRUE(FailsWith(rig.Resolve(rig.clock.WallNow() + 1us), ErrorCode::kOutOfRange, "after"));
  // What a double makes of the range's end.
  EXPECT_EQ(rig.Resolve(rig.clock.WallNow() + Duration(119))->time, rig.clock.WallNow());
  EXPECT_TRUE(FailsWith(rig.client().GetTimeline("other", {}), ErrorCode::kNotFound, "'other'"));
}

TEST(History, RefusesATimeThatTheClockShowedTwice) {
  Rig rig;
  rig.Write(0, 512);
  const WallTime once = rig.clock.WallNow();
  const std::string first = rig.disk;
  rig.Idle(10s);
  const std::int64_t from = NanosOf(rig.clock.WallNow());
  rig.clock.StepWall(-5s);
  rig.Note(RecordKind::kClockStep, static_cast<std::uint64_t>(from));
  rig.Write(0, 512);
  rig.Idle(8s);
  EXPECT_TRUE(FailsWith(rig.Resolve(once + 7s), ErrorCode::kOutOfRange, "twice"));
  EXPECT_TRUE(rig.Matches(rig.Resolve(once + 4s), first));
  EXPECT_TRUE(rig.Matches(rig.Resolve(once + 11s), rig.disk));
  EXPECT_EQ(rig.client().GetTimeline("disk", {})->ranges.size(), 2);
}

TEST(History, ADetachedVolumeIsRestorableWhileItsEpochStands) {
  Rig rig;
  rig.Write(0, 512);
  rig.Note(RecordKind::kSeal);
  rig.Send();
  VolumeFacts live = rig.facts;
  const auto resolve_now = [&](std::uint64_t epoch) {
    rig.clock.Advance(hours(1));
    live.writer_epoch = WriterEpoch(epoch);
    live.as_of = rig.clock.WallNow();
    return rig.client().Resolve({"disk", PointName::Kind::kTime, {}, live.as_of}, live);
  };
  EXPECT_TRUE(rig.Matches(resolve_now(1), rig.disk));
  // What was offered once outlives the manager and the power.
  rig.Restart(0, true);
  EXPECT_TRUE(rig.Matches(rig.Resolve(live.as_of), rig.disk));
  EXPECT_TRUE(FailsWith(resolve_now(2), ErrorCode::kOutOfRange));
}

TEST(History, ANameSpansTheVolumesThatHeldIt) {
  Rig rig;
  rig.Write(0, 512);
  rig.Note(RecordKind::kSeal);
  rig.Send();
  rig.clock.Advance(5s);
  VolumeFacts old = rig.facts;
  old.writer_epoch = rig.head.epoch;
  old.removed = rig.clock.WallNow();
  ASSERT_OK(rig.store().Learn(old));
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));

  rig.clock.Advance(5s);
  VolumeFacts successor = rig.facts;
  successor.volume = VolumeId(2);
  successor.created = rig.clock.WallNow();
  successor.size = 1024;
  ASSERT_OK(rig.store().Open(successor, 0));
  EXPECT_TRUE(rig.Matches(rig.Resolve(), std::string(1024, '\0')));
  EXPECT_TRUE(rig.Matches(rig.Resolve(old.removed), rig.disk));
  EXPECT_TRUE(FailsWith(rig.Resolve(old.removed + 1s), ErrorCode::kOutOfRange, "gap"));
  EXPECT_EQ(rig.client().List()->size(), 1);
}

TEST(History, AnIdleVolumeIsRarelySynced) {
  Rig rig;
  rig.Idle(hours(1));
  const std::uint64_t before = rig.folder().syncs();
  rig.Idle(hours(1));
  EXPECT_LE(rig.folder().syncs() - before, 10);
}

TEST(History, OpeningAPointReadsAlmostNothing) {
  Rig rig;
  for (int batch = 0; batch < 40; ++batch) {
    for (int i = 0; i < 8; ++i) rig.Write(rig.random() % 16 * 8192, 8192);
    rig.Send();
  }
  rig.Restart();
  const std::uint64_t before = rig.folder().read_bytes();
  const auto point = rig.Resolve(rig.clock.WallNow() - 150ms);
  ASSERT_OK((*rig.store().OpenPoint(rig.key(), point->lanes[0].stamp))->Read({0, 4096}));
  EXPECT_LT(rig.folder().read_bytes() - before, rig.folder().used_bytes() / 50);
}

TEST(History, DiffListsWhatChanged) {
  Rig rig;
  rig.Write(0, 65536);
  rig.Send();
  const auto before = rig.Resolve();
  rig.Write(1024, 512);
  rig.Zero(1536, 512);
  rig.Write(8192, 4096);
  rig.Resize(2 * Rig::kSize);
  rig.Send();
  const std::vector<ByteRange> wanted{{1024, 1024}, {8192, 4096}, {Rig::kSize, Rig::kSize}};
  EXPECT_EQ(*rig.client().Diff(*rig.Resolve(), *before), wanted);
}

TEST(History, APointNeedsEveryLane) {
  Rig rig;
  rig.facts.name = "wide";
  rig.facts.volume = VolumeId(2);
  rig.facts.lanes = 2;
  const WallTime start = rig.facts.created;
  for (const std::uint32_t lane : {0, 1}) {
    BatchBuilder builder;
    builder.Add({.kind = RecordKind::kMark, .time = start + (lane + 1) * 10s});
    const std::string batch = builder.Finish();
    ASSERT_OK(rig.store().Open(rig.facts, lane));
    ASSERT_OK(rig.store().Append({rig.facts.cluster, rig.facts.volume, lane}, 0, {&batch, 1}));
  }
  EXPECT_EQ(rig.Resolve()->time, start + 10s);
  EXPECT_EQ(rig.Resolve()->lanes.size(), 2);
  EXPECT_TRUE(FailsWith(rig.Resolve(start + 15s), ErrorCode::kOutOfRange));
}

TEST(History, LanesAreNeverJoinedFromDifferentReadingsOfOneTime) {
  Rig rig;
  rig.facts.name = "wide";
  rig.facts.volume = VolumeId(2);
  rig.facts.lanes = 2;
  const WallTime start = rig.facts.created;
  const Stamp begun{WriterEpoch(1), 0};
  const Stamp later{WriterEpoch(1), 9};
  // One lane stops at 20 s. The other has a gap, in which the clock went back, and ends it at 10 s.
  std::array<BatchBuilder, 2> lanes;
  for (BatchBuilder& lane : lanes) lane.Add({RecordKind::kBegin, begun, start, 0, Rig::kSize});
  lanes[0].Add({RecordKind::kMark, begun, start + 20s});
  lanes[1].Add({RecordKind::kGap, later, start + 10s, 0, Rig::kSize});
  lanes[1].Add({RecordKind::kValid, later, start + 10s});
  for (const std::uint32_t lane : {0, 1}) {
    const std::string batch = lanes.at(lane).Finish();
    ASSERT_OK(rig.store().Open(rig.facts, lane));
    ASSERT_OK(rig.store().Append({rig.facts.cluster, rig.facts.volume, lane}, 0, {&batch, 1}));
  }
  EXPECT_TRUE(FailsWith(rig.Resolve(start + 10s), ErrorCode::kOutOfRange, "twice"));
}

}  // namespace
}  // namespace ark
