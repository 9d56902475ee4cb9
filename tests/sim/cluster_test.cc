// Particular stories on the simulated cluster. Guests check every read against the promises, so a
// story mostly has to steer the cluster into its corner, and show that it got there.

#include "tests/sim/cluster.h"

#include <algorithm>

#include "tests/support/results.h"

namespace ark {
namespace {

constexpr ByteRange kFirstBlock{0, kBlockBytes};
constexpr ByteRange kSecondBlock{kBlockBytes, kBlockBytes};

class Story : public testing::TestWithParam<std::uint64_t> {
 protected:
  void TearDown() override {
    EXPECT_TRUE(world_.violation.empty()) << "violation: " << world_.violation;
  }

  Status Do(Task<Status> task) {
    return cluster_.Await(std::move(task), "a request")
        .value_or(Error(ErrorCode::kTimedOut, "it never finished"));
  }
  Guest& Writer() {
    Guest& guest = *cluster_.Await(cluster_.NewWriter(volume_), "taking the volume").value();
    EXPECT_OK(Do(guest.Fence()));
    return guest;
  }
  // Of the first shard; 0 is its primary.
  Node& Member(std::size_t rank) {
    return cluster_.NodeOf(cluster_.GroupAt(volume_, 0).in_sync.at(rank));
  }
  void AwaitEvicted(const Node& node) {
    ASSERT_TRUE(world_.RunUntil(60s, [&] {
      return std::ranges::count(cluster_.GroupAt(volume_, 0).in_sync, node.id) == 0;
    }));
  }
  void Isolate(HostId a, HostId b) { world_.blocked.insert({{a, b}, {b, a}}); }
  template <typename Field>
  std::uint64_t Sum(Field field) {
    std::uint64_t sum = 0;
    for (Node& node : cluster_.nodes) sum += node.server()->Report().*field;
    return sum;
  }
  void Audit() {
    ASSERT_TRUE(cluster_.AwaitWhole());
    cluster_.Audit();
  }

  SimCluster cluster_{GetParam(), {}};
  World& world_ = cluster_.world;
  VolumeTruth& volume_ = *cluster_.Await(cluster_.CreateVolume(4 * kMiB), "creating").value();
  Guest& writer_ = Writer();
};

INSTANTIATE_TEST_SUITE_P(Seeds, Story, testing::Range<std::uint64_t>(0, 5));

TEST_P(Story, Trap1AReturningReplicaWithTheRightStampStillGetsTheWriteItMissed) {
  writer_.SetNextSequence(6);
  ASSERT_OK(Do(writer_.Write(kSecondBlock)));
  Node& replica = Member(2);
  replica.Kill();
  writer_.SetNextSequence(5);
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  replica.Start();
  Audit();
  const ShardInfo shard = replica.engine()->Find({volume_.id, 0}).value();
  EXPECT_EQ(shard.stamp.sequence, 6U);
  EXPECT_EQ(shard.data_blocks, 2U);
}

TEST_P(Story, Trap2AWriteFromAnOldSocketDoesNotUndoALaterOne) {
  const GroupEpoch epoch = cluster_.GroupAt(volume_, 0).epoch;
  cluster_.wires.HoldAll(20s, writer_.process.host);
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  world_.RunFor(30s);
  // So the session alone stood in its way.
  ASSERT_EQ(cluster_.GroupAt(volume_, 0).epoch, epoch);
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
}

TEST_P(Story, Trap2AWriteLeftInRdmaDoesNotUndoOneAfterTheFallBack) {
  Guest& writer = *cluster_.Await(cluster_.NewWriter(volume_), "taking the volume").value();
  writer.UseRdma(cluster_.wires);
  ASSERT_OK(Do(writer.Fence()));
  const auto has_fallen_back = [this] {
    return std::ranges::any_of(
        Member(0).server()->Report().transports,
        [](const TransportUse& use) { return use.transport == "tcp" && !use.peers.empty(); });
  };
  const GroupEpoch epoch = cluster_.GroupAt(volume_, 0).epoch;
  ASSERT_FALSE(has_fallen_back());
  cluster_.wires.HoldAll(20s, writer.process.host);
  ASSERT_OK(Do(writer.Write(kFirstBlock)));
  EXPECT_TRUE(has_fallen_back());
  ASSERT_OK(Do(writer.Write(kFirstBlock)));
  world_.RunFor(30s);
  ASSERT_EQ(cluster_.GroupAt(volume_, 0).epoch, epoch);
  EXPECT_OK(Do(writer.Read(kFirstBlock)));
  EXPECT_FALSE(has_fallen_back());
}

TEST_P(Story, Trap4AServerThatWasDownDuringTheFenceRefusesTheOldWriter) {
  Node& absent = Member(0);
  absent.Kill();
  Guest& successor = Writer();
  absent.Start();
  ASSERT_TRUE(world_.RunUntil(60s, [&] { return &Member(0) == &absent; }));
  EXPECT_TRUE(FailsWith(Do(writer_.Write(kFirstBlock)), ErrorCode::kFenced));
  EXPECT_OK(Do(successor.Read(kFirstBlock)));
}

TEST_P(Story, Trap4AServerAddedAfterTheFenceRefusesTheOldWriter) {
  Writer();
  Node& added = cluster_.AddNode();
  added.Start();
  std::uint64_t offset = 0;
  ASSERT_TRUE(world_.RunUntil(60s, [&] {
    offset = (offset + 256 * kKiB) % volume_.size;
    return cluster_.GroupAt(volume_, offset).in_sync[0] == added.id;
  }));
  EXPECT_TRUE(FailsWith(Do(writer_.Write({offset, kBlockBytes})), ErrorCode::kFenced));
}

TEST_P(Story, Trap5ADeposedPrimaryAnswersNoReader) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  Node& deposed = Member(0);
  Guest& reader = cluster_.NewReader(volume_);
  ASSERT_OK(Do(reader.Read(kFirstBlock)));
  for (const HostId host : {Control::kHost, Member(1).host, Member(2).host}) {
    Isolate(host, reader.process.host);
  }
  Isolate(Control::kHost, deposed.host);
  AwaitEvicted(deposed);
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));

  // Both go to the deposed primary first.
  Task<Status> read = reader.Read(kFirstBlock);
  auto changes = reader.device().ChangedSince({volume_.holding, 1});
  world_.RunFor(5s);
  world_.blocked.clear();
  EXPECT_OK(Do(std::move(read)));
  EXPECT_EQ(cluster_.Await(std::move(changes), "listing").value().value().size(), 1U);
}

TEST_P(Story, ALeaseEndsBeforeAnotherPrimaryServes) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  Node& deposed = Member(0);
  Guest& reader = cluster_.NewReader(volume_);
  ASSERT_OK(Do(reader.Read(kFirstBlock)));
  for (const HostId host : {Control::kHost, Member(1).host, Member(2).host}) {
    Isolate(host, reader.process.host);
  }
  Isolate(Control::kHost, deposed.host);
  // The reader keeps the lease fresh. Nobody writes, which would tell the primary the news.
  for (int round = 0; &Member(0) == &deposed; ++round) {
    ASSERT_LT(round, 10000);
    const Task<Status> renewal = reader.Read(kFirstBlock);
    world_.RunFor(5ms);
  }
  ASSERT_OK(Do(Writer().Write(kFirstBlock)));
  Task<Status> read = reader.Read(kFirstBlock);
  world_.RunFor(1s);
  world_.blocked.clear();
  EXPECT_OK(Do(std::move(read)));
}

TEST_P(Story, ALeaseDelaysNoWriterWhileItsPrimaryStays) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  world_.RunFor(1s);
  ASSERT_OK(Do(cluster_.NewReader(volume_).Read(kFirstBlock)));
  // A new term, with the same primary.
  const BootTime leased = world_.clock.Now();
  const auto version = [&] { return Member(0).engine()->Find({volume_.id, 0})->version; };
  const Version before = version();
  Task<Status> write = writer_.Write(kFirstBlock);
  ASSERT_TRUE(world_.RunUntil(1s, [&] { return version() != before; }));
  for (int i = 0; i < 20; ++i) cluster_.wires.ResetOne(Member(0).host);
  ASSERT_OK(Do(std::move(write)));
  EXPECT_EQ(version().counter, before.counter + 2) << "the write was not retried";
  EXPECT_LT(world_.clock.Now() - leased, 100ms);
}

TEST_P(Story, Trap6RotAtTheEndOfThePrimarysLogDoesNotSettleReplicasBackwards) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  world_.RunFor(1s);
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  Node& primary = Member(0);
  const Buffer newest = Buffer::Allocate(kBlockBytes);
  MemorySink sink(0, newest.bytes());
  ASSERT_OK(Do(writer_.device().Read(kFirstBlock, sink)));
  for (Node& node : cluster_.nodes) node.CutPower();
  ASSERT_EQ(primary.medium.FlipBitInBlocksHolding(newest.bytes()), 1U);

  // Alone, it must not be believed.
  primary.Start();
  Task<Status> read = writer_.Read(kFirstBlock);
  world_.RunFor(20s);
  ASSERT_GT(primary.engine()->counts().torn_log_blocks, 0U);
  for (Node& node : cluster_.nodes) node.Start();
  EXPECT_OK(Do(std::move(read)));
  Audit();
}

TEST_P(Story, Trap7ATornSectorWriteSparesTheRestOfItsBlock) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  Guest* writer = &writer_;
  std::uint64_t torn = 0;
  for (int round = 0; round < 100 && torn < 10; ++round) {
    {
      const Task<Status> write = writer->Write({kSectorBytes, kSectorBytes});
      world_.RunFor(world_.Between(200us, 1500us));
    }
    cluster_.KillGuest(*writer);
    torn = 0;
    for (Node& node : cluster_.nodes) {
      node.CutPower();
      node.Start();
      torn += node.medium.counts().torn_blocks;
    }
    writer = &Writer();
    ASSERT_OK(Do(writer->Read(kFirstBlock)));
  }
  EXPECT_GE(torn, 10U);
}

TEST_P(Story, IoGoesOnWithoutTheManagerAndEtcdAndAFailureOnlyPausesIt) {
  cluster_.control.KillManager();
  cluster_.control.KillManager();
  cluster_.control.SetEtcdDown(true);
  world_.RunFor(30s);
  cluster_.wires.ResetOne(Member(0).host);
  ASSERT_OK(Do(writer_.Write({0, volume_.size})));

  Member(1).Kill();
  Task<Status> write = writer_.Write(kFirstBlock);
  world_.RunFor(30s);
  EXPECT_TRUE(write.running());
  cluster_.control.SetEtcdDown(false);
  cluster_.control.StartManagers();
  EXPECT_OK(Do(std::move(write)));
}

TEST_P(Story, AReturningServerReceivesOnlyWhatChanged) {
  ASSERT_OK(Do(writer_.Write({0, volume_.size})));
  Node& away = Member(1);
  away.Kill();
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  away.Start();
  Audit();
  EXPECT_EQ(Sum(&ServerReport::repaired_bytes), cluster_.shape.shard_bytes);
}

TEST_P(Story, WritesToAShardThatIsHalfCopiedReachTheJoiningServer) {
  Node& away = Member(1);
  away.Kill();
  ASSERT_OK(Do(writer_.Write({0, cluster_.shape.shard_bytes})));
  // Only a busy guest makes the copy go in pieces.
  for (int i = 0; i < 300; ++i) ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  away.Start();
  // The audit compares the replicas, so the last write must be one that overtook the copy.
  const auto half_copied = [&] {
    const auto shard = away.server() ? away.engine()->Find({volume_.id, 0}) : std::nullopt;
    return shard && shard->version.epoch == GroupEpoch();
  };
  for (int writes = 0; !half_copied(); ++writes) {
    ASSERT_LT(writes, 10000);
    ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  }
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  Audit();
}

TEST_P(Story, TheDataOutlivesTheLastServerStanding) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  const std::array members{&Member(0), &Member(1), &Member(2)};
  for (Node* node : {members[2], members[1]}) {
    node->Kill();
    AwaitEvicted(*node);
  }
  members[0]->CutPower();
  members[1]->Start();
  cluster_.AddNode().Start();
  ASSERT_OK(Do(cluster_.control.RemoveDevice(members[0]->device)));
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
}

TEST_P(Story, AClientThatCannotReachAPrimaryGoesThroughAnotherServer) {
  world_.blocked.insert({Member(0).host, writer_.process.host});
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
}

TEST_P(Story, AOneWayPartitionBetweenServersIsSurvived) {
  world_.blocked.insert({Member(1).host, Member(0).host});
  ASSERT_OK(Do(writer_.Write({0, volume_.size})));
  world_.blocked.clear();
  Audit();
}

TEST_P(Story, AHungOrFailedDeviceIsEvictedUnderALiveDaemon) {
  Node& hung = Member(0);
  hung.medium.behaviour().hung = true;
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  EXPECT_TRUE(hung.server()->Report().stalled);
  hung.medium.behaviour().hung = false;
  Audit();

  Node& failing = Member(0);
  failing.medium.behaviour().sync_error = 1;
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  EXPECT_NE(failing.server()->Report().failure, "");
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
}

TEST_P(Story, RotIsMendedByReadsAndScrubsAndIsAnErrorWhenEverywhere) {
  ASSERT_OK(Do(writer_.Write({0, 2 * kBlockBytes})));
  const Buffer data = Buffer::Allocate(kBlockBytes);
  MemorySink sink(0, data.bytes());
  ASSERT_OK(Do(writer_.device().Read(kFirstBlock, sink)));
  world_.RunFor(1s);

  ASSERT_EQ(Member(0).medium.FlipBitInBlocksHolding(data.bytes()), 1U);
  ASSERT_EQ(Member(1).medium.FlipBitInBlocksHolding(data.bytes()), 1U);
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
  EXPECT_EQ(Sum(&ServerReport::mended_blocks), 1U);
  EXPECT_EQ(cluster_.Await(cluster_.control.Scrub(), "scrub").value().value(), 0U);
  EXPECT_EQ(Member(1).server()->Report().mended_blocks, 1U);

  for (Node& node : cluster_.nodes) ASSERT_GE(node.medium.FlipBitInBlocksHolding(data.bytes()), 1U);
  volume_.may_be_corrupt = [] { return true; };
  EXPECT_TRUE(FailsWith(Do(writer_.Read(kFirstBlock)), ErrorCode::kCorrupt, "every replica"));
  EXPECT_OK(Do(writer_.Read(kSecondBlock)));
  EXPECT_EQ(cluster_.Await(cluster_.control.Scrub(), "scrub").value().value(), 1U);
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  EXPECT_OK(Do(writer_.Read(kFirstBlock)));
}

TEST_P(Story, AFullPoolRefusesOnlyWritesThatNeedSpace) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  VolumeTruth& hog = *cluster_.Await(cluster_.CreateVolume(64 * kMiB), "creating").value();
  hog.may_be_full = volume_.may_be_full = true;
  Guest& filler = *cluster_.Await(cluster_.NewWriter(hog), "taking").value();
  ASSERT_OK(Do(filler.Fence()));
  Node& away = Member(2);
  away.Kill();
  std::uint64_t filled = 0;
  while (Do(filler.Write({filled, 256 * kKiB}))) filled += 256 * kKiB;

  EXPECT_TRUE(FailsWith(Do(writer_.Write({kMiB, kMiB})), ErrorCode::kNoSpace, "pool is full"));
  EXPECT_OK(Do(writer_.Write(kFirstBlock)));
  away.Start();
  Audit();
  ASSERT_OK(Do(filler.Zero({0, hog.size})));
  EXPECT_OK(Do(writer_.Write({kMiB, kMiB})));
}

TEST_P(Story, WriteIfAbsentFillsOnlyAbsentBlocksAndChangesNoStamp) {
  ASSERT_OK(Do(writer_.Write(kFirstBlock)));
  ASSERT_OK(Do(writer_.Zero(kSecondBlock)));
  const Stamp stamp = Member(0).engine()->Find({volume_.id, 0})->stamp;
  const ByteRange range{0, kMiB};
  const Buffer offered = DiskModel::DataOf(1, range);
  Guest& filler = cluster_.NewReader(volume_);
  ASSERT_OK(Do(filler.device().WriteIfAbsent(0, Blocks::OfData(offered))));

  EXPECT_OK(Do(writer_.Read({0, 2 * kBlockBytes})));
  const Buffer read = Buffer::Allocate(range.length);
  MemorySink sink(0, read.bytes());
  ASSERT_OK(Do(writer_.device().Read(range, sink)));
  EXPECT_TRUE(std::ranges::equal(read.bytes().subspan(2 * kBlockBytes),
                                 offered.bytes().subspan(2 * kBlockBytes)));
  EXPECT_TRUE(cluster_.Await(filler.device().ChangedSince(stamp), "listing").value()->empty());
}

}  // namespace
}  // namespace ark
