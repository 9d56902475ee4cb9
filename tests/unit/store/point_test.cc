#include <gtest/gtest.h>

#include "ark-store/point_server.h"
#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "client/point/point_device.h"
#include "proto/caller.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

class Point : public testing::Test {
 protected:
  Point() {
    for (const std::size_t index : {0, 1}) Serve(index);
  }

  void Serve(std::size_t index) {
    servers.at(index) = std::make_unique<PointServer>(*reactor, rig.store(index));
    rig.store(index).set_data_address(*servers.at(index)->Listen(network, "127.0.0.1:0"));
  }

  Task<Result<PointDescriptor>> Revive() {
    Serve(0);
    co_return rig.Resolve();
  }

  std::unique_ptr<BlockDevice> Open(PointOptions options = {}) {
    rig.Send();
    return reactor->BlockOn(OpenPoint(*reactor, network, *rig.Resolve(), std::move(options)))
        .value();
  }

  Result<std::string> Read(BlockDevice& device, ByteRange range) {
    std::string bytes(range.length, '?');
    MemorySink sink(range.offset, std::as_writable_bytes(std::span(bytes)));
    ARK_TRY(reactor->BlockOn(device.Read(range, sink)));
    return bytes;
  }

  Rig rig{2};
  std::unique_ptr<EpollReactor> reactor = *EpollReactor::Create();
  TcpNetwork network{*reactor};
  std::array<std::unique_ptr<PointServer>, 2> servers;
};

TEST_F(Point, ReadsAnyRangeAndRefusesChanges) {
  rig.Resize(40 * kMiB + 512);
  rig.Write(kMiB - 1536, 3 * kMiB);
  rig.Write(40 * kMiB, 512);
  const auto device = Open();
  EXPECT_TRUE(*Read(*device, {0, device->size()}) == rig.disk);
  EXPECT_TRUE(*Read(*device, {kMiB - 2048, 2560}) == rig.disk.substr(kMiB - 2048, 2560));
  EXPECT_TRUE(FailsWith(reactor->BlockOn(device->Zero({0, 512}, {})), ErrorCode::kReadOnly));
}

TEST_F(Point, MapsASparse64TiBVolumeInOneRequest) {
  rig.Write(512, 1024);
  rig.Send();
  BatchBuilder builder;
  const std::string sector(512, 'x');
  const WallTime now = rig.clock.WallNow();
  builder.Add({RecordKind::kResize, {rig.head.epoch, 2}, now, 0, kVolumeBytesMax});
  builder.Add({RecordKind::kZero, {rig.head.epoch, 3}, now, kTiB, 63 * kTiB});
  builder.Add({RecordKind::kWrite, {rig.head.epoch, 4}, now, kVolumeBytesMax - 512},
              std::as_bytes(std::span(sector)));
  const std::string batch = builder.Finish();
  ASSERT_OK(rig.store().Append(rig.key(), 2, {&batch, 1}));
  const auto device = Open();
  const std::vector<Extent> wanted{{{0, 512}, BlockState::kAbsent},
                                   {{512, 1024}, BlockState::kData},
                                   {{1536, kTiB - 1536}, BlockState::kAbsent},
                                   {{kTiB, 63 * kTiB - 512}, BlockState::kZero},
                                   {{kVolumeBytesMax - 512, 512}, BlockState::kData}};
  EXPECT_EQ(*reactor->BlockOn(device->BlockStatus({0, kVolumeBytesMax})), wanted);
  EXPECT_EQ(*Read(*device, {kVolumeBytesMax - 512, 512}), sector);
}

TEST_F(Point, TurnsToTheOtherHomeAndFindsAStoreThatMoved) {
  rig.Write(0, 32 * kKiB);
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): it never suspends.
  const auto relocate = [this]() -> Task<Result<PointDescriptor>> { co_return rig.Resolve(); };
  const auto device = Open({.relocate = relocate});
  rig.folder(0).FlipBit(rig.folder(0).List()->front(), 10 * kKiB);
  EXPECT_TRUE(*Read(*device, {0, Rig::kSize}) == rig.disk);
  servers[1].reset();
  EXPECT_TRUE(FailsWith(Read(*device, {0, Rig::kSize}), ErrorCode::kCorrupt, "checksum"));
  servers[0].reset();
  Serve(1);
  EXPECT_TRUE(*Read(*device, {0, Rig::kSize}) == rig.disk);
}

TEST_F(Point, FailsWhenNoHomeComesBack) {
  const auto device = Open({.stall_limit = 1ms});
  servers = {};
  EXPECT_TRUE(FailsWith(Read(*device, {0, 512}), ErrorCode::kUnavailable, "volume 'disk'"));
  EXPECT_TRUE(FailsWith(reactor->BlockOn(OpenPoint(*reactor, network, *rig.Resolve())),
                        ErrorCode::kUnavailable));
}

TEST_F(Point, WithoutAStallLimitAReadWaitsForAHome) {
  const auto device = Open({.stall_limit = {}, .relocate = [this] { return Revive(); }});
  servers = {};
  EXPECT_TRUE(Read(*device, {0, Rig::kSize}).value_or("") == rig.disk);
}

TEST_F(Point, ServerRefusesBadRequestsAndGoesOn) {
  const PointDescriptor point = *rig.Resolve();
  Caller caller(*reactor, network, point.lanes[0].homes[0], {}, 5s);
  const auto call = [&](const FrameHeader& header, Bytes meta = {}) {
    return reactor->BlockOn(caller.Call(header, meta));
  };
  OpenPointRequest request{point.cluster, point.volume, {WriterEpoch(9), 9}};
  EXPECT_TRUE(FailsWith(call({.op = Op::kRead, .length = 512}), ErrorCode::kNotFound));
  EXPECT_TRUE(FailsWith(call({.op = Op::kOpenPoint}), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(call({.op = Op::kOpenPoint}, BytesOf(request)), ErrorCode::kOutOfRange));
  request.stamp = rig.head;
  ASSERT_OK(call({.op = Op::kOpenPoint}, BytesOf(request)));
  EXPECT_TRUE(FailsWith(call({.op = Op::kRead, .length = 2 * kMiB}), ErrorCode::kInvalid));
  EXPECT_TRUE(
      FailsWith(call({.op = Op::kRead, .offset = ~0ULL, .length = 512}), ErrorCode::kInvalid));
  EXPECT_TRUE(FailsWith(call({.op = Op::kWrite}), ErrorCode::kUnsupported));
  EXPECT_OK(call({.op = Op::kRead, .length = 512}));
}

}  // namespace
}  // namespace ark
