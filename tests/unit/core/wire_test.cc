#include <random>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "proto/blocks.h"
#include "proto/caller.h"
#include "proto/cluster_map.h"
#include "tests/support/hex.h"
#include "tests/support/results.h"

namespace ark {
namespace {

// Both ends of a channel, without a network: what is sent piles up, and Feed() is what arrives.
class Loopback final : public Channel::Handler {
 public:
  void Feed(std::string_view bytes, std::size_t step) {
    while (!bytes.empty()) {
      const MutableBytes space = receiver_->ReceiveSpace();
      if (space.empty()) return;
      const std::size_t length = std::min({space.size(), bytes.size(), step});
      std::memcpy(space.data(), bytes.data(), length);
      bytes.remove_prefix(length);
      receiver_->OnReceived(length);
    }
  }
  void OnFrame(Frame frame) override { frames.push_back(std::move(frame)); }
  void OnClosed(const Error& why) override { state = why; }

 private:
  struct Tap final : Stream {
    explicit Tap(Loopback& its_owner) : owner(its_owner) {}
    void Start(Receiver& receiver) override { owner.receiver_ = &receiver; }
    void SendCopy(Bytes bytes) override { owner.sent += AsText(bytes); }
    void Send(Buffer buffer) override { SendCopy(buffer.bytes()); }
    std::size_t unsent_bytes() const override { return 0; }
    void ResumeReceiving() override {}
    Loopback& owner;
  };
  Stream::Receiver* receiver_ = nullptr;

 public:
  std::string sent;
  std::vector<Frame> frames;
  Status state;
  Channel channel{std::make_unique<Tap>(*this), *this, kRequestMetaBytesMax};
};

std::string SampleFrame() {
  Loopback link;
  const Buffer data = Buffer::CopyOf(AsBytes("data"));
  link.channel.Send({.op = Op::kWrite,
                     .flags = kFlagAbsentIsZero,
                     .request_id = 3,
                     .volume = MakeVolumeId(PoolId(1), 4),
                     .offset = 512,
                     .length = 4,
                     .latency_us = 5,
                     .group_epoch = GroupEpoch(6),
                     .writer_epoch = WriterEpoch(7),
                     .sequence = 8},
                    ChecksumPieces(512, data.bytes()).bytes(), data);
  return link.sent;
}

ClusterMap SampleMap() {
  const ServerId a(1);
  const ServerId b(2);
  return {ClusterId(9),
          5,
          {{a, "[::1]:7", 3, true}, {b, "x", 4, false}},
          {{PoolId(1), 3, kMiB, {{GroupEpoch(6), {a}, {b}, {b, a}, {}}}}}};
}

TEST(Wire, ChecksumIsTheStandardCrc32c) {
  EXPECT_EQ(Crc32c(AsBytes("123456789")), 0xe3069283);
  EXPECT_EQ(Crc32c(AsBytes("6789"), Crc32c(AsBytes("12345"))), 0xe3069283);
}

TEST(Wire, GoldenFrame) {
  EXPECT_EQ(Hex(AsBytes(SampleFrame())),
            "41524b578fee7ecb01000a0200000000080000000400000003000000000000000400000000000100"
            "00020000000000000400000005000000060000000000000007000000000000000800000000000000"
            "d17dd8ae0200000064617461");
}

TEST(Wire, FramesSurviveAnyChopping) {
  for (const std::size_t step : {1, 7, 80, 81, 1000}) {
    Loopback link;
    link.Feed(SampleFrame() + SampleFrame(), step);
    ASSERT_EQ(link.frames.size(), 2U);
    EXPECT_EQ(link.frames[1].header.sequence, 8U);
    EXPECT_EQ(AsText(link.frames[1].data.bytes()), "data");
  }
}

TEST(Wire, NoFlippedBitOfHeaderOrMetaIsDelivered) {
  const std::string good = SampleFrame();
  for (std::size_t bit = 0; bit < (good.size() - 4) * 8; ++bit) {
    std::string bad = good;
    bad[bit / 8] = static_cast<char>(bad[bit / 8] ^ 1 << bit % 8);
    Loopback link;
    link.Feed(bad + std::string(kRequestMetaBytesMax, '\0'), 4096);
    EXPECT_TRUE(link.frames.empty()) << bit;
    EXPECT_FALSE(link.state) << bit;
  }
}

TEST(Wire, AnUnknownVersionOrOversizedFrameIsRefusedByName) {
  std::string future = SampleFrame();
  future[offsetof(FrameHeader, version)] = 2;
  Loopback first;
  first.Feed(future, 1000);
  EXPECT_TRUE(FailsWith(first.state, ErrorCode::kUnsupported, "version 2"));
  EXPECT_NE(first.sent.find("version 2"), std::string::npos);

  std::string huge = SampleFrame();
  huge[offsetof(FrameHeader, data_bytes) + 3] = 0x7f;
  Loopback second;
  second.Feed(huge, 1000);
  EXPECT_TRUE(FailsWith(second.state, ErrorCode::kInvalid, "too large"));
}

class Echo final : public Channel::Handler {
 public:
  void OnFrame(Frame frame) override {
    if (!mute) channel->Reply(frame.header, frame);
  }
  void OnClosed(const Error& /*why*/) override {}
  std::optional<Channel> channel;
  bool mute = false;
};

class OverTcp : public testing::Test {
 protected:
  std::unique_ptr<EpollReactor> reactor_ = std::move(*EpollReactor::Create());
  TcpNetwork network_{*reactor_};
  Echo echo_;
  std::unique_ptr<Listener> listener_ =
      std::move(*network_.Listen("127.0.0.1:0", [this](std::unique_ptr<Stream> stream) {
        echo_.channel.emplace(std::move(stream), echo_, kRequestMetaBytesMax);
      }));
};

TEST_F(OverTcp, ManyCallsOfAllSizesComeBackIntact) {
  Caller caller(*reactor_, network_, listener_->address(), {}, 60s);
  std::mt19937_64 random(1);
  std::vector<std::pair<Buffer, Task<Result<Frame>>>> calls;
  for (int i = 0; i < 400; ++i) {
    const Buffer data = Buffer::Allocate(kFrameDataBytesMax >> random() % 16);
    for (std::uint64_t& word : data.As<std::uint64_t>()) word = random();
    calls.emplace_back(data, caller.Call({.op = Op::kRead}, {}, data));
  }
  for (auto& [data, call] : calls) {
    const Result<Frame> reply = reactor_->BlockOn(std::move(call));
    ASSERT_OK(reply);
    EXPECT_TRUE(AsText(reply->data.bytes()) == AsText(data.bytes()));
  }
}

TEST_F(OverTcp, ASilentAbsentOrMisnamedPeerFailsTheCall) {
  const std::string address = listener_->address();
  const auto call = [&](const std::string& to) {
    Caller caller(*reactor_, network_, to, {}, 40ms);
    return reactor_->BlockOn(caller.Call({.op = Op::kRead}));
  };
  echo_.mute = true;
  EXPECT_TRUE(FailsWith(call(address), ErrorCode::kUnavailable, "does not answer"));
  listener_.reset();
  EXPECT_TRUE(FailsWith(call(address), ErrorCode::kUnavailable, "refused"));
  EXPECT_TRUE(FailsWith(call("nonsense"), ErrorCode::kUnavailable, "numeric HOST:PORT"));
}

TEST(ClusterMapFormat, GoldenBytes) {
  const std::string bytes = EncodeMap(SampleMap());
  EXPECT_EQ(Hex(AsBytes(bytes)),
            "41524b4d010000000900000000000000050000000000000002000000010000000300000000000000"
            "01070000005b3a3a315d3a3702000000040000000000000000010000007801000000010003000010"
            "00010000000600000000000000010100000001020000000202000000010000000046cb3785");
  EXPECT_EQ(DecodeMap(bytes).value(), SampleMap());
}

TEST(ClusterMapFormat, ExtrasAreKeptAndUnknownOnesSkipped) {
  ClusterMap map = SampleMap();
  map.pools[0].encryption = Encryption::kOff;
  map.pools.push_back({.id = PoolId(2), .shard_bytes = kMiB, .external = "e"});
  map.servers[1].rdma_address = "r";
  std::string bytes = EncodeMap(map);
  EXPECT_EQ(DecodeMap(bytes).value(), map);
  bytes.resize(bytes.size() - sizeof(std::uint32_t));
  EXPECT_TRUE(Hex(AsBytes(bytes))
                  .ends_with("01010000000100000002"
                             "02020000000100000065"
                             "03020000000100000072"));
  Encoder later;
  later.PutBytes(AsBytes(bytes));
  later.Put(std::uint8_t{200}, std::uint32_t{1});
  later.PutString("from a later release");
  later.Put(Crc32c(later.bytes()));
  EXPECT_EQ(DecodeMap(later.Take()).value(), map);
}

TEST(ClusterMapFormat, DamageAndUnknownVersionsAreRefused) {
  const std::string good = EncodeMap(SampleMap());
  for (std::size_t at = 0; at < good.size(); ++at) {
    std::string bad = good;
    bad[at] = static_cast<char>(bad[at] ^ 0x40);
    EXPECT_FALSE(DecodeMap(bad)) << at;
    EXPECT_FALSE(DecodeMap(good.substr(0, at))) << at;
  }
  std::string future = good;
  future[4] = 2;
  EXPECT_TRUE(FailsWith(DecodeMap(future), ErrorCode::kUnsupported, "format 2"));
}

TEST(ClusterMapFormat, TheGroupsOfAllPoolsTogetherAreBounded) {
  ClusterMap map = SampleMap();
  map.pools[0].groups = std::vector<Group>(256 * kKiB);
  EXPECT_TRUE(DecodeMap(EncodeMap(map)));
  map.pools.push_back({PoolId(2), 1, kMiB, std::vector<Group>(1)});
  EXPECT_FALSE(DecodeMap(EncodeMap(map)));
}

TEST(Placement, GoldenHash) {
  EXPECT_EQ(PlacementHash({MakeVolumeId(PoolId(1), 4), 7}), 0x64fe0add8145a0f6U);
}

TEST(Placement, ASplitSendsEachShardToAChildOfItsGroup) {
  Pool parent{.groups = std::vector<Group>(1)};
  while (parent.groups.size() <= 1024) {
    const Pool child{.groups = std::vector<Group>(parent.groups.size() * 2)};
    for (std::uint64_t index = 0; index < 200; ++index) {
      const ShardKey key{VolumeId(3), index};
      EXPECT_EQ(child.GroupOf(key) / 2, parent.GroupOf(key));
      EXPECT_TRUE(parent.HashesOf(parent.GroupOf(key)).Contains(PlacementHash(key)));
      EXPECT_FALSE(child.HashesOf(child.GroupOf(key) ^ 1).Contains(PlacementHash(key)));
    }
    parent = child;
  }
}

}  // namespace
}  // namespace ark
