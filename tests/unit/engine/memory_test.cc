#include <gtest/gtest.h>
#include <malloc.h>

#include <list>

#include "base/copy.h"
#include "base/crc32c.h"
#include "chunk-server/daemon/tuning.h"
#include "chunk-server/engine/shard_index.h"
#include "proto/admission.h"
#include "proto/channel.h"
#include "tests/support/results.h"
#include "tests/support/scripted_network.h"
#include "tests/unit/engine/rig.h"

namespace ark {
namespace {

TEST(IndexMemory, IsNeverUnderstatedAsShardsFillAtRandom) {
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  constexpr std::uint64_t kShards = 2000;
  std::mt19937_64 random(1);
  const engine::Entry entry{};
  engine::Record record{.pages = {{.first_entry = &entry}}};
  engine::Vector<engine::Location> replaced;
  engine::ShardIndex index;
  const std::size_t before = heap();
  for (std::uint64_t step = 1; step <= kShards * 1024; ++step) {
    const auto block = static_cast<std::uint16_t>(random() % 256);
    record.header = {.key = KeyOf(random() % kShards),
                     .first_block = block,
                     .block_count = 1,
                     .kind = engine::RecordKind::kWrite};
    record.pages[0].number = block / engine::kPageBlocks;
    record.pages[0].data = engine::Mask{1} << block % engine::kPageBlocks;
    replaced.clear();
    index.Apply(record, replaced);
    if (step % 4096 == 0) {
      ASSERT_LE(heap(), before + index.memory_bytes()) << step;
    }
  }
  EXPECT_LE(heap() - before, kShards * 2560);
  for (const ShardInfo& shard : index.ListByKey({}, kShards)) {
    index.Apply({.header = {.key = shard.key, .kind = engine::RecordKind::kRemove}}, replaced);
  }
  EXPECT_EQ(index.memory_bytes(), 0U);
}

TEST(IndexMemory, AtItsLimitAnEngineIsFullButStillOverwritesAndFrees) {
  Rig rig(1, 64 * kMiB);
  const auto open = [&rig](std::uint64_t limit) -> Status {
    rig.CutPower();
    ARK_ASSIGN(rig.engine, rig.Await(Engine::Open(rig.loop, *rig.disk, limit)));
    return {};
  };
  const auto write = [&rig](std::uint64_t shard, std::uint64_t tag) {
    return rig.Await(rig.engine->Apply(WriteOf(KeyOf(shard), 0, 1, tag)));
  };
  ASSERT_OK(open(1200 * kKiB));
  std::uint64_t shards = 0;
  while (write(shards, shards)) ++shards;
  EXPECT_TRUE(FailsWith(write(shards, 0), ErrorCode::kNoSpace, "memory limit"));
  EXPECT_GT(rig.engine->used_bytes(), rig.engine->capacity_bytes() / 100 * 99);
  ASSERT_OK(write(1, 77));

  EXPECT_TRUE(FailsWith(open(100 * kKiB), ErrorCode::kNoSpace, "intact"));
  // A little over its limit, it starts, and takes nothing new.
  ASSERT_OK(open(1000 * kKiB));
  EXPECT_TRUE(FailsWith(write(shards, 0), ErrorCode::kNoSpace));
  for (std::uint64_t shard = 0; shard < shards; ++shard) {
    const Blocks blocks = rig.Await(rig.engine->Read(KeyOf(shard), 0, 1)).value();
    ASSERT_EQ(blocks.info()[0], DataOf(shard == 1 ? 77 : shard).info()[0]);
    ASSERT_OK(rig.Await(rig.engine->Apply({.key = KeyOf(shard), .block_count = 256})));
    if (shard % 2 == 0) {
      ASSERT_OK(rig.Await(rig.engine->Remove(KeyOf(shard))));
    }
  }
  ASSERT_OK(write(shards, 0));

  ASSERT_OK(rig.Format());
  ASSERT_OK(open(10 * engine::ShardIndex::kMemoryPerMiB));
  EXPECT_EQ(rig.engine->capacity_bytes(), 10 * kMiB);
}

TEST(MemoryPlan, AHigherLimitShrinksNothingAndIsNeverExceeded) {
  for (const std::uint64_t threads : {1U, 3U}) {
    for (const std::uint64_t share : {256 * kMiB, 64 * kGiB, 4096 * kGiB}) {
      MemoryPlan last;
      for (std::uint64_t limit = 57 * kMiB; limit < 64 * kGiB; limit += limit / 500) {
        if (!CheckMemoryLimit(limit, threads)) continue;
        const MemoryPlan plan = PlanMemory(limit, threads, share);
        const Allowances& requests = plan.requests;
        ASSERT_GE(plan.index_bytes, std::max(last.index_bytes, kMiB)) << limit;
        ASSERT_GE(requests.guest_bytes, last.requests.guest_bytes) << limit;
        ASSERT_LT(plan.index_bytes + plan.idle_buffer_bytes + plan.settling_copies * kMiB +
                      requests.guest_bytes + requests.peer_bytes + requests.fill_bytes,
                  limit / threads);
        last = plan;
      }
      EXPECT_EQ(last.requests.guest_bytes, 96 * kMiB);
    }
  }
}

// What lies between a caller and the server's stream.
struct Wire {
  std::vector<std::byte> incoming;
  std::size_t unsent = 0;
  bool frozen = false;  // The caller takes no replies.
};

class WireStream final : public Stream {
 public:
  WireStream(Loop& loop, Wire& wire) : wire_(wire), read_(loop, [this] { Read(); }) {}
  void Start(Receiver& receiver) override {
    receiver_ = &receiver;
    read_.Schedule();
  }
  void SendCopy(Bytes bytes) override {
    if (wire_.frozen) wire_.unsent += bytes.size();
  }
  void Send(Buffer buffer) override { SendCopy(buffer.bytes()); }
  std::size_t unsent_bytes() const override { return wire_.unsent; }
  void ResumeReceiving() override { read_.Schedule(); }

 private:
  void Read() {
    while (taken_ < wire_.incoming.size()) {
      const MutableBytes space = receiver_->ReceiveSpace();
      const std::size_t count =
          std::min({space.size(), wire_.incoming.size() - taken_, 1 + random_() % 100'000});
      if (count == 0) return;
      CopyBytes(std::span(wire_.incoming).subspan(taken_, count), space.data());
      taken_ += count;
      receiver_->OnReceived(count);
    }
  }

  Wire& wire_;
  Receiver* receiver_ = nullptr;
  std::size_t taken_ = 0;
  std::minstd_rand random_{1};
  Deferred read_;
};

// A connection that keeps its requests until it is told to answer.
struct Served final : Channel::Handler {
  void OnFrame(Frame frame) override { frames.push_back(std::move(frame)); }
  void OnClosed(const Error& /*why*/) override { closed = true; }
  void Answer() {
    for (const Frame& frame : std::exchange(frames, {})) {
      channel->Reply(frame.header, Frame{.data = Buffer::Allocate(frame.header.length)});
      ++answered;
    }
  }

  Wire wire;
  std::vector<Frame> frames;
  std::size_t answered = 0;
  bool closed = false;
  std::optional<Channel> channel;
};

class AdmissionTest : public testing::Test {
 protected:
  Served& Connect(Op op, std::uint32_t bytes, std::uint64_t count, std::size_t cut_off = 0) {
    Served& served = connections.emplace_back();
    for (std::uint64_t id = 1; id <= count; ++id) {
      const bool reads = op == Op::kRead;
      FrameHeader header{
          .op = op, .data_bytes = reads ? 0 : bytes, .request_id = id, .length = reads ? bytes : 0};
      header.crc32c = Crc32c(BytesOf(header).subspan(offsetof(FrameHeader, version)));
      std::vector<std::byte>& wire = served.wire.incoming;
      wire.insert(wire.end(), BytesOf(header).begin(), BytesOf(header).end());
      wire.resize(wire.size() + header.data_bytes, static_cast<std::byte>(id));
    }
    served.wire.incoming.resize(served.wire.incoming.size() - cut_off);
    served.channel.emplace(admission.Wrap(std::make_unique<WireStream>(loop, served.wire)), served,
                           kRequestMetaBytesMax);
    loop.RunReady();
    return served;
  }

  FakeClock clock;
  Loop loop{clock};
  Admission admission{loop, {3 * kMiB, 3 * kMiB, 3 * kMiB, 24}};
  std::list<Served> connections;
};

TEST_F(AdmissionTest, ConnectionsTakeTurnsInsideTheAllowanceAndGetEveryByte) {
  for (std::uint32_t i = 0; i < 24; ++i) Connect(i % 2 ? Op::kRead : Op::kWrite, 4096 << i % 9, 9);
  EXPECT_EQ(admission.Wrap(nullptr), nullptr);
  const auto unfinished = [](const Served& each) { return each.answered < 9; };
  for (int round = 0; std::ranges::any_of(connections, unfinished); ++round) {
    ASSERT_LT(round, 100);
    std::uint64_t held = 0;
    for (Served& served : connections) {
      std::uint64_t id = served.answered;
      for (const Frame& frame : served.frames) {
        ASSERT_EQ(frame.header.request_id, ++id);
        ASSERT_EQ(std::ranges::count(frame.data.bytes(), static_cast<std::byte>(id)),
                  frame.header.data_bytes);
        held += frame.data.size() + frame.header.length;
      }
      served.Answer();
    }
    EXPECT_LE(held, 3 * kMiB);
    loop.RunReady();
  }
}

TEST_F(AdmissionTest, WaitingGuestsAndFillsHoldUpNeitherPeersNorEachOther) {
  for (const Op op : {Op::kWriteIfAbsent, Op::kWrite}) {
    for (const std::size_t admitted : {1U, 1U, 0U}) {
      EXPECT_EQ(Connect(op, kMiB, 5).frames.size(), admitted);
    }
  }
  EXPECT_EQ(Connect(Op::kPing, 0, 1).frames.size(), 1U);
  EXPECT_EQ(Connect(Op::kReplicate, kMiB, 5).frames.size(), 1U);
}

TEST_F(AdmissionTest, AGuestWhoseRequestsNeverEndLeavesHalfToTheOthers) {
  const Served& stuck = Connect(Op::kWrite, 4096, 500);
  EXPECT_EQ(stuck.frames.size(), 127U);
  Served& other = Connect(Op::kRead, kMiB, 5);
  for (int round = 0; round < 5; ++round) {
    other.Answer();
    loop.RunReady();
  }
  EXPECT_EQ(other.answered, 5U);
}

TEST_F(AdmissionTest, SmallRequestsPassWhileLargeOnesHoldAndAwaitTheAllowance) {
  for (int guest = 0; guest < 4; ++guest) Connect(Op::kWrite, kMiB, 3);
  Served& small = Connect(Op::kRead, 64 * kKiB, 30);
  for (int round = 0; round < 10; ++round) {
    small.Answer();
    loop.RunReady();
  }
  EXPECT_EQ(small.answered, 30U);
}

TEST_F(AdmissionTest, FrozenCallersAreDisconnectedOnlyWhenOthersWait) {
  Served& deaf = Connect(Op::kRead, kMiB, 1);
  deaf.wire.frozen = true;
  deaf.Answer();
  const Served& mute = Connect(Op::kWrite, kMiB, 1, 100);
  clock.BlockOn(loop, loop.Sleep(10s));
  EXPECT_FALSE(deaf.closed || mute.closed);

  const Served& waiting = Connect(Op::kWrite, kMiB, 1);
  Connect(Op::kWrite, kMiB, 1);
  EXPECT_TRUE(waiting.frames.empty());
  clock.BlockOn(loop, loop.Sleep(1s));
  EXPECT_TRUE(deaf.closed && mute.closed && !waiting.closed);
  EXPECT_EQ(waiting.frames.size(), 1U);
}

TEST_F(AdmissionTest, ATrickleOfBytesHoldsNoRoomButASlowLinkDoes) {
  const std::string write = ScriptedPeer::Encode({.op = Op::kWrite}, {}, Buffer::Zeroed(kMiB));
  std::array<ScriptedPeer, 2> peers;
  std::array<Served, 2> served;
  for (const std::size_t i : {0, 1}) {
    served[i].channel.emplace(admission.Wrap(peers[i].Open()), served[i], 0);
    peers[i].Send(AsBytes(write).first(100));
  }
  const Served& waiting = Connect(Op::kWrite, kMiB, 1);
  Connect(Op::kWrite, kMiB, 1);
  EXPECT_TRUE(waiting.frames.empty());
  for (int step = 0; step < 20; ++step) {
    peers[0].Send(Buffer::Zeroed(100).bytes());
    peers[1].Send(Buffer::Zeroed(20 * kKiB).bytes());
    clock.BlockOn(loop, loop.Sleep(100ms));
  }
  EXPECT_TRUE(served[0].closed);
  EXPECT_FALSE(served[1].closed);
  served[0].channel.reset();
  loop.RunReady();
  EXPECT_EQ(waiting.frames.size(), 1U);
}

TEST_F(AdmissionTest, ASilentConnectionMakesWayForANewOneButOneThatWaitsDoesNot) {
  for (int i = 0; i < 22; ++i) Connect(Op::kRead, 512, 1);
  const Served& mute = Connect(Op::kWrite, 512, 1, 100);
  clock.Advance(1s);
  Served& idle = Connect(Op::kRead, 512, 1);
  idle.Answer();
  EXPECT_EQ(admission.Wrap(nullptr), nullptr);
  clock.Advance(10s);
  EXPECT_EQ(Connect(Op::kRead, 512, 1).frames.size(), 1U);
  EXPECT_TRUE(mute.closed && !idle.closed);
  EXPECT_EQ(Connect(Op::kRead, 512, 1).frames.size(), 1U);
  EXPECT_TRUE(idle.closed);
  EXPECT_EQ(admission.Wrap(nullptr), nullptr);
  EXPECT_EQ(std::ranges::count(connections, true, &Served::closed), 2);
}

}  // namespace
}  // namespace ark
