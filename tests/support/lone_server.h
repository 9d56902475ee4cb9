#pragma once

#include <memory>

#include "chunk-server/replication/chunk_server.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/fake_disk.h"
#include "tests/support/scripted_network.h"

namespace ark {

// One chunk server, whose callers are played by the test. It is the only member of the group of
// kVolume, and a replica in that of kReplicated.
struct LoneServer {
  static constexpr ClusterId kCluster{7};
  static constexpr VolumeId kVolume = MakeVolumeId(PoolId(1), 1);
  static constexpr VolumeId kReplicated = MakeVolumeId(PoolId(2), 2);

  static ClusterMap Map() {
    const ServerId self(1);
    const ServerId other(2);
    return {kCluster,
            1,
            {{self, "self", 1, true}, {other, "other", 1, true}},
            {{PoolId(1), 1, kMiB, {{GroupEpoch(1), {self}, {}, {self}}}},
             {PoolId(2), 2, kMiB, {{GroupEpoch(1), {other, self}, {}, {other, self}}}}}};
  }
  // As from the writer of kVolume.
  static FrameHeader Request(Op op, std::uint64_t offset = 0, std::uint32_t length = 0) {
    return {.op = op,
            .flags = kFlagAbsentIsZero,
            .request_id = 1,
            .volume = kVolume,
            .offset = offset,
            .length = length,
            .group_epoch = GroupEpoch(1),
            .writer_epoch = WriterEpoch(1),
            .sequence = 1};
  }

  LoneServer() {
    ARK_CHECK(clock.BlockOn(loop, Engine::Format(loop, disk)).has_value());
    engine = std::move(clock.BlockOn(loop, Engine::Open(loop, disk)).value());
    server = std::make_unique<ChunkServer>(loop, network, *engine,
                                           ChunkServer::Identity{kCluster, ServerId(1), 1}, [] {});
    server->SetState(std::make_shared<const ClusterState>(state));
    Run(2s);
  }

  // It has said hello.
  ScriptedPeer Connect() {
    ScriptedPeer peer;
    server->Accept(peer.Open());
    peer.SendFrame({.op = Op::kHello, .request_id = 1}, BytesOf(Hello{kCluster, ServerId(1)}));
    return peer;
  }
  void Run(Duration time) { clock.BlockOn(loop, loop.Sleep(time)); }

  FakeClock clock;
  Loop loop{clock};
  FakeMedium medium{1, 8 * kMiB};
  FakeDisk disk{loop, medium};
  ScriptedNetwork network;
  ClusterState state{.revision = 1,
                     .map = std::make_shared<const ClusterMap>(Map()),
                     .writers = {{kVolume, WriterEpoch(1)}, {kReplicated, WriterEpoch(1)}},
                     .next_volume_serial = 3};
  std::unique_ptr<Engine> engine;
  std::unique_ptr<ChunkServer> server;
};

}  // namespace ark
