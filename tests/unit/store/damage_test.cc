#include <gtest/gtest.h>

#include "proto/history/messages.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

// Leaves layers, closed segments and an open one.
void Fill(Rig& rig) {
  for (int second = 0; second < 8; ++second) {
    rig.Idle(1s);
    for (int i = 0; i < 10; ++i) rig.ChangeAtRandom();
    rig.Send();
  }
  rig.Write(0, 512);
  rig.Send();
}

spb::VerifyReply Verify(Rig& rig, std::size_t index, bool with_peer) {
  spb::VerifyRequest request;
  if (with_peer) request.add_peers(std::to_string(1 - index));
  return *rig.store(index).Verify(request);
}

std::string LastTable(MemoryFolder& folder) {
  auto names = *folder.List();
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(".table"); });
  return names.back();
}

// Damages one store in one of the ways that a disk or an operator can.
void Damage(Rig& rig, std::uint64_t seed) {
  MemoryFolder& folder = rig.folder();
  const auto names = *folder.List();
  const std::string& name = names[rig.random() % names.size()];
  const std::uint64_t size = folder.Contents(name).size();
  const std::uint64_t near_an_end = rig.random() % std::min<std::uint64_t>(size, 200);
  switch (seed % 6) {
    case 0:
      ASSERT_OK(folder.Remove(name));
      break;
    case 1:
      ASSERT_OK((*folder.Open(name))->Truncate(rig.random() % size));
      break;
    case 2:
      folder.FlipBit(name, near_an_end);
      break;
    case 3:
      folder.FlipBit(name, size - 1 - near_an_end);
      break;
    default:
      folder.FlipBit(name, rig.random() % size);
  }
}

TEST(Damage, IsNeverReadAsDataAndIsMendedFromTheOtherStore) {
  int failed_reads = 0;
  for (std::uint64_t seed = 1; seed <= 120; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Rig rig(2, "continuous=3s,2s=3", seed);
    Fill(rig);
    Damage(rig, seed);
    if (rig.random() % 2 == 0) rig.Restart();
    ASSERT_TRUE(rig.Matches(rig.Resolve(), rig.disk));

    auto other = std::exchange(rig.stores[1].store, nullptr);
    const auto alone = rig.Read(rig.Resolve());
    ASSERT_TRUE(!alone || *alone == rig.disk);
    failed_reads += alone ? 0 : 1;

    std::swap(other, rig.stores[1].store);
    const spb::VerifyReply report = Verify(rig, 0, true);
    ASSERT_EQ(report.lost(), 0) << report.findings(0);
    // Loading has already mended a bad copy of the manifest.
    ASSERT_TRUE(report.repaired() > 0 || rig.restarts > 2);
    rig.stores[1].store.reset();
    rig.Restart(0, true);
    ASSERT_EQ(Verify(rig, 0, false).findings_size(), 0);
    ASSERT_TRUE(rig.OffersOnlyRealPoints());
    rig.Write(0, 512);
    rig.Idle(6s);
    ASSERT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  }
  EXPECT_GT(failed_reads, 10);
}

TEST(Damage, InBothStoresIsMendedWhereItDoesNotCoincide) {
  Rig rig(2);
  rig.Write(0, 30 * kKiB);
  rig.Write(64 * kKiB, 30 * kKiB);
  rig.Send();
  rig.folder(0).FlipBit(LastTable(rig.folder(0)), 10 * kKiB);
  rig.folder(1).FlipBit(LastTable(rig.folder(1)), 50 * kKiB);
  const spb::VerifyReply alone = Verify(rig, 0, false);
  EXPECT_EQ(alone.lost(), 1);
  EXPECT_NE(alone.findings(0).find("points from"), std::string::npos);
  EXPECT_EQ(rig.store(0).Health().problems.size(), 1);
  for (const std::size_t index : {0, 1}) {
    const spb::VerifyReply report = Verify(rig, index, true);
    EXPECT_EQ(report.repaired(), 1);
    EXPECT_EQ(report.lost(), 0);
    EXPECT_TRUE(rig.store(index).Health().problems.empty());
  }
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Damage, Trap6RotInTheLastBatchIsNotTakenForATornEnd) {
  Rig rig;
  const WallTime before = rig.clock.WallNow();
  const std::string name = LastTable(rig.folder());
  const std::uint64_t position = rig.folder().Contents(name).size();
  rig.Write(0, 4096);
  rig.Send();
  rig.folder().FlipBit(name, position + sizeof(BatchHeader) + 1);
  rig.Restart();
  EXPECT_TRUE(FailsWith(rig.Resolve(), ErrorCode::kCorrupt, "ark verify"));
  EXPECT_TRUE(rig.Matches(rig.Resolve(before), rig.DiskAt(before)));
  EXPECT_TRUE(FailsWith(rig.store().Open(rig.facts, 0), ErrorCode::kCorrupt));

  // Once the loss has been reported to an operator, protection resumes.
  EXPECT_EQ(Verify(rig, 0, false).lost(), 1);
  EXPECT_EQ(rig.store().Open(rig.facts, 0)->head.sequence, 0);
}

TEST(Damage, ThatAReadMeetsIsMendedUnasked) {
  Rig rig(2);
  rig.Write(0, 30 * kKiB);
  rig.Send();
  rig.folder().FlipBit(LastTable(rig.folder()), 10 * kKiB);
  ASSERT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
  rig.store().Heal({rig.stores[1].store});
  rig.stores[1].store.reset();
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Damage, ToBothManifestsIsMendedFromTheOtherStore) {
  Rig rig(2);
  Fill(rig);
  for (const char* copy : {"-a", "-b"}) rig.folder().FlipBit(ManifestName(rig.key()) + copy, 30);
  rig.Restart();
  EXPECT_EQ(Verify(rig, 0, false).lost(), 1);
  EXPECT_EQ(Verify(rig, 0, true).repaired(), 1);
  rig.stores[1].store.reset();
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Damage, IsNotMendedFromAStoreThatIsBehind) {
  Rig rig(2);
  rig.stores[1].store.reset();
  rig.Write(0, 30 * kKiB);
  rig.Send();
  rig.Write(0, 30 * kKiB);
  rig.Send();
  rig.Restart(1);
  rig.folder().FlipBit(LastTable(rig.folder()), 10 * kKiB);
  EXPECT_EQ(Verify(rig, 0, true).lost(), 1);
  EXPECT_TRUE(rig.Matches(rig.Resolve(), rig.disk));
}

TEST(Damage, AReplacedStoreFetchesThePastFromTheOther) {
  Rig rig(2, "continuous=3s,2s=3");
  Fill(rig);
  const std::string old_disk = rig.disk;
  ASSERT_OK(rig.client().CreateSnapshot(rig.facts, "old", rig.clock.WallNow(), {}));
  rig.Write(0, 512);
  rig.Idle(6s);

  rig.stores[0].store.reset();
  rig.stores[0] = {};
  rig.Restart();
  rig.facts.writer_epoch = rig.head.epoch;
  ASSERT_OK(rig.store().Open(rig.facts, 0));
  EXPECT_EQ(rig.store().Health().work.size(), 1);
  rig.clock.Advance(1s);
  rig.store().Tick();
  rig.store().Heal({rig.stores[1].store});
  EXPECT_TRUE(rig.store().Health().work.empty());

  rig.stores[1].store.reset();
  rig.Write(0, 512);
  rig.Idle(6s);
  EXPECT_TRUE(rig.Matches(rig.Resolve("old"), old_disk));
  EXPECT_TRUE(rig.OffersOnlyRealPoints());
}

}  // namespace
}  // namespace ark
