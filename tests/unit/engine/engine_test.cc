#include <gtest/gtest.h>

#include <algorithm>

#include "chunk-server/engine/allocator.h"
#include "chunk-server/engine/committer.h"
#include "tests/support/results.h"
#include "tests/unit/engine/rig.h"

namespace ark {
namespace {

using engine::Copy;

class EngineTest : public testing::Test, public Rig {
 protected:
  Status Apply(Mutation mutation) { return Await(engine->Apply(std::move(mutation))); }
  Status Write(std::uint64_t shard, std::uint32_t first, std::uint32_t count, std::uint64_t tag) {
    return Apply(WriteOf(KeyOf(shard), first, count, tag));
  }
  Blocks Read(std::uint64_t shard, std::uint32_t first, std::uint32_t count) {
    return Await(engine->Read(KeyOf(shard), first, count)).value();
  }
  bool Holds(std::uint64_t shard, std::uint32_t first, std::uint32_t count, std::uint64_t tag) {
    return std::ranges::equal(Read(shard, first, count).data.bytes(),
                              DataOf(tag, count).data.bytes());
  }
  // Writes single blocks until it is refused, and says how many fitted.
  std::uint32_t FillUp() {
    for (std::uint32_t block = 0;; ++block) {
      const Status status = Write(block / 256, block % 256, 1, block);
      if (!status) return status.Is(ErrorCode::kNoSpace) ? block : 0;
    }
  }
  void DamageLog(Copy copy, engine::Position position) {
    medium.FlipBit(geometry.LogOffset(copy, position) + 100);
  }
};

TEST_F(EngineTest, AChangeIsVisibleBeforeItIsDurable) {
  const auto write = engine->Apply(WriteOf(KeyOf(1), 3, 2, 7));
  auto read = engine->Read(KeyOf(1), 2, 3);
  ASSERT_TRUE(write.running());
  ASSERT_FALSE(read.running());
  const Blocks blocks = read.Take().value();
  EXPECT_EQ(blocks.info()[0].state, BlockState::kAbsent);
  EXPECT_TRUE(std::ranges::equal(blocks.data.bytes(), DataOf(7, 2).data.bytes()));
  EXPECT_TRUE(std::ranges::equal(engine->Describe(KeyOf(1), 2, 3).bytes(), blocks.infos.bytes()));
  EXPECT_EQ(engine->Find(KeyOf(1))->version.counter, 7U);
}

TEST_F(EngineTest, ABatchIsOneDataWriteOneLogWriteAndOneSync) {
  const FakeMedium::Counts before = medium.counts();
  std::vector<Task<Status>> writes;
  writes.reserve(32);
  for (std::uint32_t i = 0; i < 32; ++i)
    writes.push_back(engine->Apply(WriteOf(KeyOf(i), i, 1, i)));
  ASSERT_OK(Await(engine->Drain()));
  EXPECT_EQ(medium.counts().writes - before.writes, 2U);
  EXPECT_EQ(medium.counts().syncs - before.syncs, 1U);
  EXPECT_EQ(medium.counts().written_bytes - before.written_bytes, 33 * kBlockBytes);
}

TEST_F(EngineTest, CancellingAChangeUndoesNothing) {
  (void)engine->Apply(WriteOf(KeyOf(1), 0, 1, 7));
  ASSERT_OK(Await(engine->Drain()));
  CutPower();
  ASSERT_OK(Open());
  EXPECT_TRUE(Holds(1, 0, 1, 7));
}

TEST_F(EngineTest, MalformedCallsAreRefused) {
  EXPECT_TRUE(FailsWith(Write(0, 0, 257, 1), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(Write(0, kShardBlocksMax, 1, 1), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(Apply({.block_count = 2, .blocks = DataOf(1)}), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(Apply({.block_count = 1, .fill = BlockState::kData}), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(Await(engine->Read(KeyOf(0), UINT32_MAX, 2)), ErrorCode::kInvalid));
  EXPECT_EQ(engine->used_bytes(), 0U);
}

TEST_F(EngineTest, ListsPageThroughTheirOrders) {
  std::vector<ShardKey> expected;
  const HashRange hashes{std::uint64_t{1} << 62, std::uint64_t{3} << 62};
  for (std::uint64_t i = 0; i < 90; ++i) {
    const ShardKey key{MakeVolumeId(PoolId(static_cast<std::uint16_t>(1 + i % 3)), 1 + i % 2), i};
    ASSERT_OK(Apply({.key = key}));
    if (i % 3 == 1 && hashes.Contains(PlacementHash(key))) expected.push_back(key);
  }
  std::ranges::sort(expected, {}, PlacementHash);
  std::vector<ShardKey> listed;
  for (std::optional<ShardKey> after;; after = listed.back()) {
    const std::vector<ShardInfo> page = engine->ListByHash(PoolId(2), hashes, after, 4);
    if (page.empty()) break;
    for (const ShardInfo& shard : page) listed.push_back(shard.key);
  }
  EXPECT_EQ(listed, expected);

  const std::vector<ShardInfo> all = engine->ListByKey({}, 100);
  ASSERT_EQ(all.size(), 90U);
  EXPECT_TRUE(std::ranges::is_sorted(all, {}, &ShardInfo::key));
  EXPECT_EQ(engine->ListByKey(all[40].key, 2), (std::vector{all[40], all[41]}));
}

TEST_F(EngineTest, AFullDiskStillOverwritesZeroesAndRemoves) {
  const std::uint32_t fitted = FillUp();
  ASSERT_GT(fitted, 1024U);
  EXPECT_LT(engine->capacity_bytes() - engine->used_bytes(), 2 * kBlockBytes);

  // Far more than the spare blocks, all at once.
  for (std::uint64_t i = 0; i < 20; ++i) {
    EXPECT_TRUE(engine->Apply(WriteOf(KeyOf(i % 2), 0, 256, i)).running());
  }
  ASSERT_OK(Await(engine->Drain()));
  EXPECT_GT(engine->counts().barriers, 0U);
  ASSERT_OK(Apply({.key = KeyOf(2), .first_block = 5, .block_count = 100}));
  ASSERT_OK(Await(engine->Remove(KeyOf(3))));
  ASSERT_OK(Write(100, 0, 256, 8));
  ASSERT_OK(Write(101, 0, 90, 9));
  EXPECT_TRUE(FailsWith(Write(102, 0, 20, 10), ErrorCode::kNoSpace, "full"));
  EXPECT_FALSE(engine->Find(KeyOf(102)));

  CutPower();
  ASSERT_OK(Open());
  EXPECT_TRUE(Holds(0, 0, 256, 18) && Holds(1, 0, 256, 19) && Holds(100, 0, 256, 8));
  for (const ShardInfo& shard : engine->ListByKey({}, 100))
    ASSERT_OK(Await(engine->Remove(shard.key)));
  EXPECT_EQ(engine->used_bytes(), 0U);
  EXPECT_EQ(FillUp(), fitted);
}

TEST_F(EngineTest, EmptyShardsCanFillADiskAndItsUsageSaysSo) {
  ASSERT_OK(Write(0, 0, 256, 1));
  std::uint64_t shard = 1;
  while (Apply({.key = KeyOf(shard), .block_count = 256})) ++shard;
  EXPECT_GT(shard, 800U);
  EXPECT_GT(engine->used_bytes(), engine->capacity_bytes() / 100 * 99);
  EXPECT_OK(Apply({.key = KeyOf(0), .first_block = 63, .block_count = 2}));
}

TEST_F(EngineTest, CheckpointsBoundReplay) {
  for (std::uint32_t i = 0; i < 1000; ++i) ASSERT_OK(Write(i % 4, i / 4, 1, i));
  CutPower();
  ASSERT_OK(Open());
  EXPECT_LT(engine->counts().replayed_log_blocks, 30U);
  for (std::uint32_t i = 0; i < 1000; ++i) ASSERT_TRUE(Holds(i % 4, i / 4, 1, i));
}

TEST_F(EngineTest, TheLogIsNotReusedUntilBothSuperblocksHaveLeftIt) {
  Crash();
  EngineCounts counts;
  engine::Readers readers(loop);
  engine::Committer committer(loop, *disk, geometry, {}, readers, counts, [] {});
  // One lap that ends in a checkpoint, and one block more.
  for (std::uint64_t position = 1; position <= geometry.ring_blocks + 1; ++position) {
    engine::Batch& batch = committer.OpenBatch();
    batch.log.push_back(DataOf(position).data);
    batch.checkpoint_start = position >= geometry.ring_blocks ? 50 : 1;
    batch.closed = true;
  }
  const Buffer lapping = DataOf(geometry.ring_blocks + 1).data;
  const std::uint64_t slot = geometry.LogOffset(Copy::kFirst, 1);
  while (!std::ranges::equal(medium.Peek(slot).bytes(), lapping.bytes())) {
    ASSERT_TRUE(clock.Step(loop));
  }
  medium.CutPower();
  for (const Copy copy : {Copy::kFirst, Copy::kMirror}) {
    const Buffer block = medium.Peek(geometry.SuperblockOffset(copy));
    EXPECT_EQ(engine::Superblock::Decode(block.bytes())->start, 50U);
  }
  EXPECT_GT(counts.log_waits, 0U);
}

TEST_F(EngineTest, ALogThatStartsAtAnImpossiblePlaceIsRefused) {
  ASSERT_OK(Write(0, 0, 1, 1));
  Idle();
  const std::uint64_t offset = geometry.LogOffset(Copy::kFirst, 1);
  const Buffer intact = medium.Peek(offset);
  for (const engine::Position start : {0, 3}) {
    const Buffer block = Buffer::CopyOf(intact.bytes());
    auto header = LoadAs<engine::LogHeader>(block.bytes());
    header.checkpoint.complete_start = start;
    header.Seal(block.bytes());
    medium.Poke(offset, block);
    EXPECT_TRUE(FailsWith(Open(), ErrorCode::kCorrupt, "impossible place"));
  }
  const engine::Superblock last{
      .serial = 99, .disk_blocks = geometry.disk_blocks, .start = UINT64_MAX - 1};
  medium.Poke(0, last.Encode());
  EXPECT_TRUE(FailsWith(Open(), ErrorCode::kCorrupt, "impossible place"));
}

TEST_F(EngineTest, AnIdleEngineDoesNothing) {
  ASSERT_OK(Write(0, 0, 1, 1));
  Idle();
  EXPECT_FALSE(loop.NextDeadline());
}

TEST_F(EngineTest, Trap6RotInTheLastBatchIsKeptAndShown) {
  ASSERT_OK(Write(0, 0, 2, 7));
  Await(loop.Sleep(100ms));
  CutPower();
  ASSERT_EQ(medium.FlipBitInBlocksHolding(DataOf(7).data.bytes()), 1U);
  ASSERT_OK(Open());
  ASSERT_TRUE(engine->Find(KeyOf(0)));
  EXPECT_EQ(Read(0, 0, 2).CountDamaged(), 1U);
}

TEST_F(EngineTest, Trap6ALaterBatchProvesAnEarlierOneAtOnce) {
  ASSERT_OK(Write(0, 0, 1, 7));
  ASSERT_OK(Write(1, 0, 1, 8));
  CutPower();
  ASSERT_EQ(medium.FlipBitInBlocksHolding(DataOf(7).data.bytes()), 1U);
  ASSERT_OK(Open());
  EXPECT_EQ(Read(0, 0, 1).CountDamaged(), 1U);
  EXPECT_TRUE(Holds(1, 0, 1, 8));
}

TEST_F(EngineTest, Trap7ATornRewriteLeavesTheOldBlockOrTheNew) {
  ASSERT_OK(Write(0, 0, 1, 0));
  std::uint64_t held = 0;
  for (std::uint64_t tag = 1; tag < 100; ++tag) {
    (void)engine->Apply(WriteOf(KeyOf(0), 0, 1, tag));
    loop.RunReady();
    CutPower();
    ASSERT_OK(Open());
    if (Holds(0, 0, 1, tag)) held = tag;
    ASSERT_TRUE(Holds(0, 0, 1, held));
  }
  EXPECT_GT(medium.counts().torn_blocks, 10U);
}

TEST_F(EngineTest, RecoveryVouchesForNothingThatIsOnlyInTheDevicesCache) {
  for (std::uint32_t round = 0; round < 200; ++round) {
    const std::uint64_t syncs = medium.counts().syncs;
    (void)engine->Apply(WriteOf(KeyOf(0), round, 1, round));
    while (medium.counts().syncs == syncs) clock.Step(loop);
    Crash();
    {
      const auto opening = Engine::Open(loop, *disk);
      for (std::uint32_t step = 0; step < round % 25; ++step) clock.Step(loop);
    }
    CutPower();
    ASSERT_OK(Open());
    ASSERT_EQ(Read(0, round, 1).CountDamaged(), 0U);
  }
}

TEST_F(EngineTest, AChecksumThatIsWrongOnPurposeIsNotATornWrite) {
  const Mutation write = WriteOf(KeyOf(0), 0, 1, 7);
  write.blocks.info()[0].crc32c ^= 1;
  ASSERT_OK(Apply(write));
  CutPower();
  ASSERT_OK(Open());
  EXPECT_EQ(engine->counts().verified_log_blocks, 1U);
  EXPECT_EQ(Read(0, 0, 1).CountDamaged(), 1U);
}

TEST_F(EngineTest, ATornLogBlockIsNotCompletedByItsSuccessor) {
  const std::uint64_t offset = geometry.LogOffset(Copy::kFirst, 1);
  ASSERT_OK(Apply({.key = KeyOf(0)}));
  Crash();
  const Buffer whole = medium.Peek(offset);
  medium.FlipBit(offset + kBlockBytes - 1);
  ASSERT_OK(Open());
  ASSERT_FALSE(engine->Find(KeyOf(0)));
  // As if the next write there had landed only its last sector, which is padding.
  medium.Poke(offset, whole);
  ASSERT_OK(Open());
  EXPECT_FALSE(engine->Find(KeyOf(0)));
}

TEST_F(EngineTest, DamageToEitherCopyOfTheMetadataIsMended) {
  for (std::uint32_t i = 0; i < 8; ++i) ASSERT_OK(Write(i, 0, 1, i));
  ASSERT_OK(Await(engine->Quiesce()));
  for (const Copy copy : {Copy::kFirst, Copy::kMirror, Copy::kFirst}) {
    medium.FlipBit(geometry.SuperblockOffset(copy) + 20);
    for (engine::Position position = 1; position <= 8; ++position) DamageLog(copy, position);
    ASSERT_OK(Open());
    for (std::uint32_t i = 0; i < 8; ++i) EXPECT_TRUE(Holds(i, 0, 1, i));
  }
}

TEST_F(EngineTest, AFlipAnywhereLosesNothingSilently) {
  for (std::uint32_t i = 0; i < 40; ++i) ASSERT_OK(Write(0, i, 1, i));
  Idle();
  for (const std::uint64_t offset : medium.WrittenOffsets()) {
    const Buffer intact = medium.Peek(offset);
    medium.FlipBit(offset + offset / kBlockBytes % 56);
    ASSERT_OK(Open());
    const Blocks blocks = Read(0, 0, 40);
    ASSERT_EQ(blocks.data.size(), 40 * kBlockBytes);
    const bool data = offset >= geometry.DataOffset(0) && offset < geometry.DataOffset(40);
    ASSERT_EQ(blocks.CountDamaged(), data ? 1U : 0U);
    if (data) medium.Poke(offset, intact);
  }
}

TEST_F(EngineTest, AHoleThatALaterBatchProvesIsCorruption) {
  ASSERT_OK(Write(0, 0, 1, 1));
  ASSERT_OK(Write(0, 1, 1, 2));
  Crash();
  DamageLog(Copy::kFirst, 1);
  EXPECT_TRUE(FailsWith(Open(), ErrorCode::kCorrupt, "log block 1 was durable"));
}

TEST_F(EngineTest, LosingBothCopiesOfTheWholeLogIsCorruption) {
  ASSERT_OK(Write(0, 0, 1, 1));
  Idle();
  DamageLog(Copy::kFirst, 1);
  DamageLog(Copy::kMirror, 1);
  EXPECT_TRUE(FailsWith(Open(), ErrorCode::kCorrupt, "no copy of it is intact"));
}

TEST(Engine, RewritingTheMetadataOutlivesRotInAllOfIt) {
  Rig rig;
  for (std::uint64_t shard = 0; shard < 300; ++shard) {
    ASSERT_OK(rig.Await(rig.engine->Apply(WriteOf(KeyOf(shard), 0, 1, shard + 1))));
  }
  rig.Idle();
  for (const engine::Copy copy : {engine::Copy::kFirst, engine::Copy::kMirror}) {
    rig.medium.FlipBit(rig.geometry.SuperblockOffset(copy) + 16);
    for (engine::Position position = 0; position < rig.geometry.ring_blocks; ++position) {
      rig.medium.FlipBit(rig.geometry.LogOffset(copy, position) + 100);
    }
  }
  const Task<Status> rewriting = rig.engine->RewriteMetadata();
  ASSERT_OK(rig.Await(rig.engine->Apply(WriteOf(KeyOf(300), 0, 1, 301))));
  rig.Idle();
  ASSERT_FALSE(rewriting.running());
  rig.CutPower();
  ASSERT_OK(rig.Open());
  EXPECT_EQ(rig.engine->ListByKey(KeyOf(0), 1000).size(), 301U);
}

TEST_F(EngineTest, LosingBothSuperblocksIsCorruption) {
  medium.FlipBit(geometry.SuperblockOffset(Copy::kFirst));
  medium.FlipBit(geometry.SuperblockOffset(Copy::kMirror) + 8);
  EXPECT_TRUE(FailsWith(Open(), ErrorCode::kCorrupt, "neither superblock"));
}

TEST_F(EngineTest, FormattingDisownsTheOldLog) {
  ASSERT_OK(Write(0, 0, 1, 1));
  Idle();
  ASSERT_OK(Format());
  ASSERT_OK(Open());
  EXPECT_EQ(engine->used_bytes(), 0U);
}

TEST_F(EngineTest, AnUnknownVersionIsRefused) {
  medium.Poke(0, engine::Superblock{.version = 2}.Encode());
  EXPECT_TRUE(FailsWith(Open(), ErrorCode::kUnsupported, "version 2"));
}

TEST_F(EngineTest, AFailedSyncFailsEveryLaterChange) {
  ASSERT_OK(Write(0, 0, 1, 1));
  medium.behaviour().sync_error = 1;
  EXPECT_TRUE(FailsWith(Write(0, 1, 1, 2), ErrorCode::kIo));
  medium.behaviour().sync_error = 0;
  EXPECT_TRUE(FailsWith(Write(0, 2, 1, 3), ErrorCode::kIo));
  EXPECT_TRUE(FailsWith(Await(engine->Remove(KeyOf(0))), ErrorCode::kIo));
  EXPECT_TRUE(FailsWith(Await(engine->Drain()), ErrorCode::kIo));
  EXPECT_TRUE(FailsWith(Await(engine->Quiesce()), ErrorCode::kIo));
  ASSERT_OK(Open());
  EXPECT_TRUE(Holds(0, 0, 1, 1));
}

TEST_F(EngineTest, AFailedReadFailsNothingElse) {
  ASSERT_OK(Write(0, 0, 1, 1));
  medium.behaviour().read_error = 1;
  EXPECT_TRUE(FailsWith(Await(engine->Read(KeyOf(0), 0, 1)), ErrorCode::kIo));
  EXPECT_OK(Write(0, 0, 1, 2));
}

TEST_F(EngineTest, ReadErrorsDuringRecoveryNeverShortenTheLog) {
  int failed = 0;
  for (std::uint32_t i = 0; i < 60; ++i) {
    ASSERT_OK(Write(0, i, 1, i));
    medium.behaviour().read_error = 0.3;
    for (Status opened = Open(); !opened; opened = Open(), ++failed) {
      ASSERT_TRUE(FailsWith(opened, ErrorCode::kIo));
    }
    medium.behaviour().read_error = 0;
    ASSERT_EQ(engine->Find(KeyOf(0))->data_blocks, i + 1);
  }
  EXPECT_GT(failed, 0);
}

TEST(Allocator, GivesEveryBlockOnceAndLargeRequestsGetRuns) {
  constexpr std::uint64_t kBlocks = 20001;
  std::mt19937_64 random(kBlocks);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  engine::Allocator allocator(kBlocks);
  std::vector<engine::Entry> held(4000);
  allocator.Take(held);
  for (int i = 0; i < 50000; ++i) {
    engine::Entry& entry = held[random() % held.size()];
    const engine::Location old = entry.location;
    allocator.Take({&entry, 1});
    allocator.Free(old);
    ASSERT_LT(entry.location, 11000U);
  }
  held.resize(kBlocks);
  const std::span<engine::Entry> run = std::span(held).subspan(4000, 256);
  allocator.Take(run);
  const auto gap = [](engine::Entry a, engine::Entry b) { return b.location != a.location + 1; };
  EXPECT_EQ(std::ranges::adjacent_find(run.subspan(64), gap), run.end());

  allocator.Take(std::span(held).subspan(4256));
  std::ranges::sort(held, {}, &engine::Entry::location);
  EXPECT_EQ(std::ranges::adjacent_find(held, gap), held.end());
  EXPECT_EQ(held.back().location, kBlocks - 1);
  EXPECT_FALSE(allocator.Mark(7));
}

TEST(Allocator, AnAgedDiskStillMergesWritesAndSequentialOnesHealIt) {
  // More words than two levels of a word set hold.
  constexpr std::size_t kBlocks = 400000;
  std::mt19937_64 random(kBlocks);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  engine::Allocator allocator(kBlocks);
  std::vector<engine::Entry> held(RoundDown(kBlocks * 7 / 10, 256));
  allocator.Take(held);
  engine::Location next = 0;
  const auto blocks_per_run = [&](std::size_t length, auto place) {
    std::size_t runs = 0;
    for (std::size_t done = 0; done < held.size(); done += length) {
      const std::span<engine::Entry> part = std::span(held).subspan(place(done), length);
      const std::vector<engine::Entry> old(part.begin(), part.end());
      allocator.Take(part);
      for (const engine::Entry& entry : part) {
        runs += std::exchange(next, entry.location + 1) != entry.location ? 1 : 0;
      }
      for (const engine::Entry& entry : old) allocator.Free(entry.location);
    }
    return static_cast<double>(held.size()) / static_cast<double>(runs);
  };
  const auto anywhere = [&](std::size_t) { return random() % held.size(); };
  blocks_per_run(1, anywhere);
  blocks_per_run(1, anywhere);
  // Filling the holes in their order gives 2.1, and never heals.
  EXPECT_GT(blocks_per_run(1, anywhere), 2.8);
  blocks_per_run(256, std::identity());
  blocks_per_run(256, std::identity());
  EXPECT_GT(blocks_per_run(256, std::identity()), 32);
}

}  // namespace
}  // namespace ark
