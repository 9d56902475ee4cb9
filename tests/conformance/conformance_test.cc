// What BlockDevice and Backend promise, whichever backend is linked in.

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <random>

#include "base/codec.h"
#include "tests/conformance/rig.h"
#include "tests/support/results.h"

namespace ark {

void PrintTo(const ByteRange& range, std::ostream* out) {
  *out << range.offset << "+" << range.length;
}
void PrintTo(const Extent& extent, std::ostream* out) {
  PrintTo(extent.range, out);
  *out << " in state " << static_cast<int>(extent.state);
}

namespace {

using enum BlockState;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr std::uint64_t kShard = Rig::kShardBytes;
constexpr std::uint64_t kBlock = kBlockBytes;
constexpr std::uint64_t kSize = 8 * kShard;

Buffer Filled(char fill, std::uint64_t length) {
  return Buffer::CopyOf(AsBytes(std::string(length, fill)));
}

// Where two texts first differ, which prints better than they do.
std::size_t Difference(const std::string& a, const std::string& b) {
  return a == b ? std::string::npos
                : static_cast<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

class Recorder final : public ReadSink {
 public:
  explicit Recorder(ByteRange range) : bytes(range.length, '?'), offset_(range.offset) {}
  void OnData(std::uint64_t offset, Bytes data) override {
    bytes.replace(offset - offset_, data.size(), AsText(data));
    parts.push_back({{offset, data.size()}, kData});
  }
  void OnHole(ByteRange range, BlockState state) override {
    bytes.replace(range.offset - offset_, range.length, range.length, '\0');
    parts.push_back({range, state});
  }
  std::string bytes;
  std::vector<Extent> parts;

 private:
  std::uint64_t offset_;
};

class Conformance : public testing::Test {
 protected:
  void Start(std::uint64_t size = kSize, bool has_parent = false) {
    options_ = {.volume = rig_->NewVolume(), .size = size, .has_parent = has_parent};
    TakeOver();
  }
  // Returns the old writer.
  std::unique_ptr<BlockDevice> TakeOver() {
    BackendOptions options = options_;
    options.writer = rig_->NextEpoch(options.volume);
    last_ = {options.writer, 0};
    Result<WritableDevice> opened = rig_->OpenWriter(options);
    EXPECT_OK(opened);
    retire_ = std::move(opened.value().retire);
    return std::exchange(disk_, std::move(opened->device));
  }
  std::unique_ptr<BlockDevice> Reader() { return rig_->Open(options_); }
  Stamp Next() {
    ++last_.sequence;
    return last_;
  }

  Status Write(ByteRange range, char fill) {
    return rig_->Await(disk_->Write(range.offset, Filled(fill, range.length), Next()));
  }
  Status Zero(ByteRange range) { return rig_->Await(disk_->Zero(range, Next())); }
  Status Resize(std::uint64_t size) {
    options_.size = size;
    return rig_->Await(disk_->Resize(size, Next()));
  }
  Status Offer(BlockDevice& device, ByteRange range, char fill) {
    return rig_->Await(
        device.WriteIfAbsent(range.offset, Blocks::OfData(Filled(fill, range.length))));
  }
  std::vector<ByteRange> Changed(Stamp since) {
    const std::unique_ptr<BlockDevice> reader = Reader();
    return rig_->Await(reader->ChangedSince(since)).value();
  }
  std::uint64_t Allocated() { return rig_->Await(disk_->AllocatedBytes()).value(); }

  std::vector<Extent> Map(BlockDevice& device, ByteRange range) {
    std::vector<Extent> all;
    for (std::uint64_t at = range.offset; at < range.end();) {
      const auto part = rig_->Await(device.BlockStatus({at, range.end() - at})).value();
      ARK_CHECK(!part.empty());
      for (const Extent& extent : part) {
        EXPECT_EQ(extent.range.offset, std::exchange(at, extent.range.end()));
        AppendExtent(all, extent);
      }
    }
    return all;
  }

  // Every byte arrives once, and in the state that the block status gives it.
  std::string Read(BlockDevice& device, ByteRange range) {
    Recorder recorder(range);
    EXPECT_OK(rig_->Await(device.Read(range, recorder)));
    std::ranges::sort(recorder.parts, {}, [](const Extent& part) { return part.range.offset; });
    std::vector<Extent> merged;
    for (const Extent& part : recorder.parts) AppendExtent(merged, part);
    EXPECT_EQ(merged, Map(device, range));
    return recorder.bytes;
  }
  void ExpectContent(const std::string& expected, std::uint64_t offset = 0) {
    const ByteRange range{offset, expected.size()};
    EXPECT_EQ(Difference(Read(*disk_, range), expected), std::string::npos);
    EXPECT_EQ(Difference(Read(*Reader(), range), expected), std::string::npos);
  }

  ByteRange RandomRange() {
    const std::uint64_t longest = std::array<std::uint64_t, 4>{1, 20, 100, 1200}[random_() % 4];
    const std::uint64_t sectors = 1 + random_() % longest;
    return {random_() % (kSize / kSectorBytes - sectors + 1) * kSectorBytes,
            sectors * kSectorBytes};
  }

  std::unique_ptr<Rig> rig_ = Rig::Create();
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat.
  BackendOptions options_;
  Stamp last_;
  std::unique_ptr<BlockDevice> disk_;
  std::function<Task<>()> retire_;
};

TEST_F(Conformance, ANewVolumeIsAbsentAndReadsAsZeros) {
  Start();
  ExpectContent(std::string(kSize, '\0'));
  EXPECT_THAT(Map(*disk_, {0, kSize}), ElementsAre(Extent{{0, kSize}, kAbsent}));
  EXPECT_THAT(Changed({}), IsEmpty());
  EXPECT_EQ(Allocated(), 0);
}

TEST_F(Conformance, OverlappingChangesTakeEffectInTheOrderOfTheCalls) {
  Start();
  std::string model(kSize, '\0');
  for (int round = 0; round < 6; ++round) {
    std::vector<Task<Status>> changes;
    for (int i = 0; i < 40; ++i) {
      const ByteRange range = RandomRange();
      const char fill = random_() % 4 == 0 ? '\0' : static_cast<char>(1 + random_() % 255);
      model.replace(range.offset, range.length, range.length, fill);
      changes.push_back(fill == '\0'
                            ? disk_->Zero(range, Next())
                            : disk_->Write(range.offset, Filled(fill, range.length), Next()));
    }
    for (Task<Status>& change : changes) ASSERT_OK(rig_->Await(std::move(change)));
    ExpectContent(model);
  }
}

TEST_F(Conformance, ManyWritesInFlightToOneShardAllArrive) {
  Start();
  std::string model;
  std::vector<Task<Status>> writes;
  for (std::uint64_t at = 0; at < kShard; at += kSectorBytes) {
    const auto fill = static_cast<char>(1 + random_() % 255);
    model.append(kSectorBytes, fill);
    writes.push_back(disk_->Write(at, Filled(fill, kSectorBytes), Next()));
  }
  for (Task<Status>& write : writes) ASSERT_OK(rig_->Await(std::move(write)));
  ExpectContent(model);
}

TEST_F(Conformance, StatusAndAllocationGoByBlocks) {
  Start();
  ASSERT_OK(Write({kShard - kBlock, 4 * kBlock}, 'a'));
  ASSERT_OK(Write({3 * kShard + 512, 512}, 'b'));
  ASSERT_OK(Zero({kShard, kBlock + 512}));
  EXPECT_THAT(Map(*disk_, {512, 4 * kShard}),
              ElementsAre(Extent{{512, kShard - kBlock - 512}, kAbsent},
                          Extent{{kShard - kBlock, kBlock}, kData}, Extent{{kShard, kBlock}, kZero},
                          Extent{{kShard + kBlock, 2 * kBlock}, kData},
                          Extent{{kShard + 3 * kBlock, 2 * kShard - 3 * kBlock}, kAbsent},
                          Extent{{3 * kShard, kBlock}, kData},
                          Extent{{3 * kShard + kBlock, kShard - kBlock + 512}, kAbsent}));
  EXPECT_EQ(Allocated(), 4 * kBlock);
}

TEST_F(Conformance, ChangedSinceNamesExactlyTheShardsWithLaterStamps) {
  Start();
  ASSERT_OK(Write({0, kSize}, 'a'));
  const Stamp full = last_;
  ASSERT_OK(Write({2 * kShard - 512, 1024}, 'b'));
  const Stamp second = last_;
  TakeOver();
  ASSERT_OK(Write({6 * kShard, 512}, 'c'));
  EXPECT_THAT(Changed({}), ElementsAre(ByteRange{0, kSize}));
  EXPECT_THAT(Changed(full),
              ElementsAre(ByteRange{kShard, 2 * kShard}, ByteRange{6 * kShard, kShard}));
  EXPECT_THAT(Changed(second), ElementsAre(ByteRange{6 * kShard, kShard}));
  EXPECT_THAT(Changed(last_), IsEmpty());
}

TEST_F(Conformance, AStampNeverFalls) {
  Start();
  const Stamp early = Next();
  ASSERT_OK(Write({0, kBlock}, 'a'));
  ASSERT_OK(rig_->Await(disk_->Write(kBlock, Filled('b', kBlock), early)));
  EXPECT_THAT(Changed(early), ElementsAre(ByteRange{0, kShard}));
}

TEST_F(Conformance, ADiscardOfAWholeShardFreesItAndKeepsItsStamp) {
  Start();
  ASSERT_OK(Write({kShard, kShard}, 'a'));
  const Stamp written = last_;
  ASSERT_OK(Zero({kShard, kShard}));
  EXPECT_EQ(Allocated(), 0);
  EXPECT_THAT(Changed(written), ElementsAre(ByteRange{kShard, kShard}));
  ASSERT_OK(Write({kShard + kBlock + 512, 512}, 'b'));
  ExpectContent(std::string(kBlock + 512, '\0') + std::string(512, 'b') + std::string(kBlock, '\0'),
                kShard);
}

TEST_F(Conformance, TheLargestVolumeCostsOnlyWhatItHolds) {
  Start(kVolumeBytesMax);
  const std::array<std::uint64_t, 3> places{0, 5 * kTiB, kVolumeBytesMax - kShard};
  for (const std::uint64_t at : places) ASSERT_OK(Write({at + kShard - 512, 512}, 'a'));
  const Stamp written = last_;
  TakeOver();
  ASSERT_OK(Zero({kShard, kVolumeBytesMax - kShard}));
  EXPECT_THAT(Changed(written),
              ElementsAre(ByteRange{places[1], kShard}, ByteRange{places[2], kShard}));
  ExpectContent(std::string(512, 'a'), kShard - 512);
  ExpectContent(std::string(512, '\0'), kVolumeBytesMax - 512);
}

TEST_F(Conformance, StatusCoversMoreShardsThanOneAnswerDoes) {
  Start(200 * kShard);
  std::vector<Extent> expected;
  for (std::uint64_t at = 0; at < options_.size; at += 2 * kShard) {
    ASSERT_OK(Write({at, kBlock}, 'a'));
    expected.push_back({{at, kBlock}, kData});
    expected.push_back({{at + kBlock, 2 * kShard - kBlock}, kAbsent});
  }
  EXPECT_EQ(Map(*Reader(), {0, options_.size}), expected);
  EXPECT_EQ(Changed({}).size(), 100);
}

TEST_F(Conformance, GrowingAfterShrinkingShowsZeros) {
  Start();
  ASSERT_OK(Write({0, kSize}, 'a'));
  const Stamp written = last_;
  const std::uint64_t kept = 2 * kShard + 512;
  ASSERT_OK(Resize(kept));
  EXPECT_EQ(disk_->size(), kept);
  EXPECT_THAT(Changed(written), ElementsAre(ByteRange{2 * kShard, 512}));
  ASSERT_OK(Resize(kSize));
  ExpectContent(std::string(kept, 'a') + std::string(kSize - kept, '\0'));
  EXPECT_EQ(Allocated(), RoundUp(kept, kBlock));
}

TEST_F(Conformance, WriteIfAbsentYieldsToWritesAndDiscardsAndLeavesNoStamp) {
  Start(kSize, true);
  ASSERT_OK(Write({kBlock, kBlock}, 'w'));
  ASSERT_OK(Zero({3 * kBlock, kBlock}));
  ASSERT_OK(Zero({kShard, kShard}));
  ASSERT_OK(Offer(*Reader(), {0, 3 * kShard}, 'f'));
  ASSERT_OK(Offer(*disk_, {0, 3 * kShard}, 'g'));
  std::string model(3 * kShard, 'f');
  model.replace(kBlock, kBlock, kBlock, 'w');
  model.replace(3 * kBlock, kBlock, kBlock, '\0');
  model.replace(kShard, kShard, kShard, '\0');
  ExpectContent(model);
  EXPECT_THAT(Changed(last_), IsEmpty());
  EXPECT_THAT(Changed({}), ElementsAre(ByteRange{0, 2 * kShard}));
}

TEST_F(Conformance, WriteIfAbsentStoresZerosAsSuchAndRefusesDamage) {
  Start(kSize, true);
  Blocks blocks = Blocks::OfData(Filled('f', 3 * kBlock));
  blocks.info()[1] = {.state = kZero};
  blocks.data = blocks.data.Slice(0, 2 * kBlock);
  ASSERT_OK(rig_->Await(disk_->WriteIfAbsent(kShard - kBlock, blocks)));
  ExpectContent(std::string(kBlock, 'f') + std::string(kBlock, '\0') + std::string(kBlock, 'f'),
                kShard - kBlock);
  EXPECT_THAT(Map(*disk_, {kShard, kBlock}), ElementsAre(Extent{{kShard, kBlock}, kZero}));

  const Blocks damaged = Blocks::OfData(Filled('f', kBlock));
  damaged.data.bytes()[7] = std::byte{0};
  EXPECT_TRUE(FailsWith(rig_->Await(disk_->WriteIfAbsent(0, damaged)), ErrorCode::kCorrupt));
  EXPECT_THAT(Map(*disk_, {0, kBlock}), ElementsAre(Extent{{0, kBlock}, kAbsent}));
}

TEST_F(Conformance, Trap8PartOfAParentsBlockIsChangedOnlyOnceItIsPresent) {
  Start(kSize, true);
  ASSERT_OK(Write({2 * kBlock, kBlock}, 'w'));
  EXPECT_TRUE(FailsWith(Write({512, 512}, 'w'), ErrorCode::kOutOfRange));
  EXPECT_TRUE(FailsWith(Zero({kBlock, 512}), ErrorCode::kOutOfRange));
  ASSERT_OK(Offer(*Reader(), {0, 2 * kBlock}, 'f'));
  ASSERT_OK(Write({512, 512}, 'w'));
  ASSERT_OK(Zero({kBlock, 512}));
  std::string model(2 * kBlock, 'f');
  model.replace(512, 512, 512, 'w');
  model.replace(kBlock, 512, 512, '\0');
  ExpectContent(model);
}

TEST_F(Conformance, AFillRacingTheWriterNeitherOverwritesItNorIsForgotten) {
  Start(kSize, true);
  const std::array fillers{Reader(), Reader()};
  std::string model(kSize, 'f');
  for (std::uint64_t at = 0; at < kSize; at += 8 * kBlock) {
    std::vector<Task<Status>> changes;
    for (std::size_t i = 0; i < fillers.size(); ++i) {
      changes.push_back(
          fillers[i]->WriteIfAbsent(at + i * 4 * kBlock, Blocks::OfData(Filled('f', 4 * kBlock))));
    }
    const ByteRange range{at + random_() % 8 * kBlock, kBlock};
    const char fill = random_() % 2 == 0 ? '\0' : 'w';
    model.replace(range.offset, kBlock, kBlock, fill);
    changes.push_back(fill == '\0' ? disk_->Zero(range, Next())
                                   : disk_->Write(range.offset, Filled(fill, kBlock), Next()));
    for (Task<Status>& change : changes) ASSERT_OK(rig_->Await(std::move(change)));
  }
  ExpectContent(model);
}

TEST_F(Conformance, AnOldWriterIsRefusedEverywhereEvenWhereNothingWasEverWritten) {
  Start(64 * kShard);
  ASSERT_OK(Write({0, kShard}, 'a'));
  Stamp stale = last_;
  const std::unique_ptr<BlockDevice> old = TakeOver();
  // All at once, or the first refusal would tell the device for the others.
  std::vector<Task<Status>> changes;
  for (std::uint64_t at = 0; at < options_.size; at += kShard) {
    ++stale.sequence;
    changes.push_back(at == 0 ? old->Zero({0, kBlock}, stale)
                              : old->Write(at, Filled('x', kBlock), stale));
  }
  for (Task<Status>& change : changes) {
    EXPECT_TRUE(FailsWith(rig_->Await(std::move(change)), ErrorCode::kFenced));
  }
  ExpectContent(std::string(kShard, 'a') + std::string(kShard, '\0'));
  EXPECT_EQ(Allocated(), kShard);
  EXPECT_OK(Write({0, kBlock}, 'b'));
}

TEST_F(Conformance, AFenceWithoutASuccessorShutsTheWriterOutToo) {
  Start();
  ASSERT_OK(Write({0, kBlock}, 'a'));
  const WriterEpoch fence = rig_->NextEpoch(options_.volume);
  ASSERT_OK(rig_->Fence(options_.volume, fence));
  EXPECT_TRUE(FailsWith(Write({0, kBlock}, 'x'), ErrorCode::kFenced));
  EXPECT_OK(rig_->Fence(options_.volume, fence));
  EXPECT_EQ(Read(*Reader(), {0, 512}), std::string(512, 'a'));
}

TEST_F(Conformance, AWriterThatStartsLateDoesNotDisplaceANewerOne) {
  Start();
  BackendOptions late = options_;
  late.writer = rig_->NextEpoch(options_.volume);
  TakeOver();
  EXPECT_TRUE(FailsWith(rig_->OpenWriter(late), ErrorCode::kFenced));
  EXPECT_OK(Write({0, kBlock}, 'a'));
}

TEST_F(Conformance, ARetiredWriterStillReadsAndItsSuccessorFindsAll) {
  Start();
  ASSERT_OK(Write({0, kBlock}, 'a'));
  if (retire_) rig_->Await(retire_());
  EXPECT_EQ(Read(*disk_, {0, 512}), std::string(512, 'a'));
  TakeOver();
  ASSERT_OK(Write({512, 512}, 'b'));
  ExpectContent(std::string(512, 'a') + std::string(512, 'b') + std::string(512, 'a'));
}

TEST_F(Conformance, ARemovedVolumeGivesErrorsAndNeverZeros) {
  Start(kSize, true);
  ASSERT_OK(Write({0, kShard}, 'a'));
  const std::unique_ptr<BlockDevice> reader = Reader();
  EXPECT_EQ(Read(*reader, {0, 512}), std::string(512, 'a'));
  rig_->Remove(options_.volume);
  Recorder recorder({0, 512});
  EXPECT_TRUE(FailsWith(rig_->Await(reader->Read({0, 512}, recorder)), ErrorCode::kNotFound));
  EXPECT_TRUE(FailsWith(rig_->Await(reader->BlockStatus({0, kSize})), ErrorCode::kNotFound));
  EXPECT_TRUE(FailsWith(rig_->Await(reader->ChangedSince({})), ErrorCode::kNotFound));
  EXPECT_TRUE(FailsWith(Offer(*reader, {kShard, kBlock}, 'f'), ErrorCode::kNotFound));
  EXPECT_FALSE(Write({0, kBlock}, 'x'));
}

}  // namespace
}  // namespace ark
