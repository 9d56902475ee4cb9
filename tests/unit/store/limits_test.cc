#include <gtest/gtest.h>

#include <list>

#include "ark-store/point_server.h"
#include "ark-store/stream_state.h"
#include "proto/history/messages.h"
#include "tests/support/scripted_network.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

Result<StreamPosition> Append(Rig& rig, const std::vector<std::string>& batches) {
  return rig.store().Append(rig.key(), rig.store().Open(rig.facts, 0)->serial, batches);
}

TEST(StoreLimits, ASmallAppendCannotUnpackToGigabytes) {
  Rig rig;
  for (std::size_t i = 0; i < kBatchRecordsMax; ++i) rig.Note(RecordKind::kTick);
  const std::string batch = rig.TakeBatch();
  ASSERT_LT(batch.size(), kKiB);
  EXPECT_OK(Append(rig, {batch, batch}));
  EXPECT_TRUE(FailsWith(Append(rig, std::vector(40, batch)), ErrorCode::kInvalid, "1048576"));
}

TEST(StoreLimits, EndlessResizesStallAHistoryUntilTheyExpire) {
  Rig rig(1, "continuous=2s");
  Stamp stamp = rig.head;
  const auto resize = [&](std::size_t count) {
    BatchBuilder builder;
    for (std::uint64_t n = stamp.sequence + 1; n <= stamp.sequence + count; ++n) {
      builder.Add({RecordKind::kResize,
                   {stamp.epoch, n},
                   rig.clock.WallNow(),
                   0,
                   Rig::kSize + n % 2 * kKiB});
    }
    Result<StreamPosition> at = Append(rig, {builder.Finish()});
    if (at) rig.head = stamp = at->head;
    return at;
  };
  for (int i = 0; i < 3; ++i) ASSERT_OK(resize(BreakCount::kMax / 4));
  EXPECT_TRUE(FailsWith(resize(BreakCount::kMax / 4), ErrorCode::kNoSpace, "at most 65536"));
  rig.Write(0, 512);
  rig.Idle(10s);
  stamp = rig.head;
  EXPECT_OK(resize(BreakCount::kMax / 4));
}

TEST(StoreLimits, TimesThatWouldOverflowAndOversizedFactsAreRefused) {
  Rig rig;
  for (const WallTime time : {WallTime::min(), WallTime::max()}) {
    BatchBuilder builder;
    builder.Add({RecordKind::kWrite, {rig.head.epoch, 1}, time}, Buffer::Zeroed(512).bytes());
    EXPECT_TRUE(FailsWith(Append(rig, {builder.Finish()}), ErrorCode::kStale, "1970 to 2160"));
    VolumeFacts facts = rig.facts;
    facts.created = time;
    EXPECT_TRUE(FailsWith(rig.store().Open(facts, 0), ErrorCode::kInvalid, "1970 to 2160"));
  }
  VolumeFacts facts = rig.facts;
  facts.group.assign(8 * kKiB, 'x');
  EXPECT_TRUE(FailsWith(rig.store().Open(facts, 0), ErrorCode::kInvalid, "4096 bytes"));
}

TEST(StoreLimits, AHoldKeepsNothingThatTheStoreDoesNotKnow) {
  Rig rig;
  spb::KeepRequest request;
  *request.mutable_key() = ToMessage(rig.key());
  // Field 15, with 100 bytes.
  ASSERT_TRUE(request.mutable_add_hold()->ParseFromString("\x7a\x64" + std::string(100, 'x')));
  request.mutable_add_hold()->set_tag("audit");
  ASSERT_OK(rig.store().Keep(request));
  EXPECT_LT(rig.store().Query({})->histories(0).holds(0).ByteSizeLong(), 20U);
}

class PointLimits : public testing::Test {
 protected:
  PointLimits() {
    rig.Resize(kMiB);
    rig.Write(0, kMiB);
    rig.Send();
    ARK_CHECK(server.Listen(network, "127.0.0.1:1").has_value());
  }

  ScriptedPeer& Connect(std::uint64_t points = 1) {
    ScriptedPeer& peer = peers.emplace_back();
    network.accept(peer.Open());
    peer.SendFrame({.op = Op::kHello}, BytesOf(Hello{}));
    const OpenPointRequest point{rig.facts.cluster, rig.facts.volume, rig.head};
    for (std::uint64_t handle = 0; handle < points; ++handle) {
      peer.SendFrame({.op = Op::kOpenPoint, .sequence = handle}, BytesOf(point));
    }
    return peer;
  }
  void Run(Duration time) {
    for (; time > 0s; time -= 10ms) {
      for (ScriptedPeer& peer : peers) peer.Send();
      rig.clock.BlockOn(loop, loop.Sleep(10ms));
    }
  }

  Rig rig;
  Loop loop{rig.clock};
  ScriptedNetwork network;
  PointServer server{loop, rig.store()};
  std::list<ScriptedPeer> peers;
};

TEST_F(PointLimits, ReadersThatTakeNoRepliesHoldBoundedMemoryAndStarveNobody) {
  for (int deaf = 0; deaf < 24; ++deaf) {
    ScriptedPeer& peer = Connect();
    for (std::uint64_t id = 1; id <= 8; ++id) {
      peer.SendFrame({.op = Op::kRead, .request_id = id, .length = kMiB});
    }
  }
  Run(100ms);
  std::size_t held = 0;
  for (const ScriptedPeer& peer : peers) held += peer.unsent_bytes();
  EXPECT_GT(held, 32 * kMiB);
  EXPECT_LT(held, 96 * kMiB);

  ScriptedPeer& reader = Connect();
  Run(10ms);
  EXPECT_EQ(reader.ReceiveFrames().size(), 2U);
  reader.SendFrame({.op = Op::kRead, .request_id = 1, .length = kMiB});
  for (int step = 0; step < 200 && reader.unsent_bytes() == 0; ++step) Run(10ms);
  const std::vector<Frame> replies = reader.ReceiveFrames();
  ASSERT_EQ(replies.size(), 1U);
  EXPECT_TRUE(AsText(replies[0].data.bytes()) == rig.disk);
}

TEST_F(PointLimits, AConnectionOpensFewPoints) {
  ScriptedPeer& peer = Connect(5);
  Run(10ms);
  const std::vector<Frame> replies = peer.ReceiveFrames();
  ASSERT_EQ(replies.size(), 6U);
  EXPECT_EQ(replies[4].header.status, 0);
  EXPECT_EQ(AsText(replies[5].meta.bytes()), "a connection has at most 4 points open");
}

TEST_F(PointLimits, APointReadsTheSameAfterOthersHaveTakenItsCache) {
  for (int reader = 0; reader < 70; ++reader) Connect();
  for (int round = 0; round < 2; ++round) {
    for (ScriptedPeer& peer : peers)
      peer.SendFrame({.op = Op::kRead, .offset = 4096, .length = 4096});
    Run(10ms);
    for (ScriptedPeer& peer : peers) {
      EXPECT_TRUE(AsText(peer.ReceiveFrames().back().data.bytes()) == rig.disk.substr(4096, 4096));
    }
  }
}

}  // namespace
}  // namespace ark
