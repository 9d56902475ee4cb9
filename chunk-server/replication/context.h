#pragma once

#include <functional>
#include <map>
#include <memory>

#include "chunk-server/replication/chunk_server.h"
#include "chunk-server/replication/latency_guard.h"
#include "chunk-server/replication/local_copy.h"
#include "chunk-server/replication/peers.h"
#include "chunk-server/replication/promises.h"

namespace ark {

// What the parts of one ChunkServer share.
struct Context {
  Context(Loop& its_loop, Network& its_network, Engine& engine, ChunkServer::Identity identity,
          std::function<void()> news, std::function<void()> on_trouble)
      : loop(its_loop),
        network(its_network),
        self(identity),
        on_news(std::move(news)),
        local(its_loop, engine, std::move(on_trouble)),
        guard(its_loop),
        changed(its_loop),
        promises(its_loop) {}

  // Waits a little for `check` to stop saying kBehind or kUnavailable, and returns what it says.
  // The news usually reaches every server within moments, and this saves the caller a round of
  // retries.
  template <typename Check>
  Task<Status> AwaitReady(Check check) {
    std::optional<BootTime> deadline;
    for (;;) {
      if (local.failure() || local.stalled()) {
        co_return Error(ErrorCode::kUnavailable, "the server's device has failed or hangs");
      }
      Status status =
          state != nullptr ? check() : Error(ErrorCode::kBehind, "the server is starting");
      if (!status.Is(ErrorCode::kBehind) && !status.Is(ErrorCode::kUnavailable)) co_return status;
      if (!deadline) deadline = loop.Now() + 500ms;
      if (loop.Now() >= *deadline) co_return status;
      co_await changed.WaitFor(*deadline - loop.Now());
    }
  }

  // Requires a state.
  Status CheckEpoch(GroupKey key, GroupEpoch epoch) const {
    const Group* group = state->map->FindGroup(key);
    if (group != nullptr && group->epoch == epoch) return {};
    if (group != nullptr && group->epoch > epoch) {
      return Error(ErrorCode::kStale, "the placement group has a newer epoch");
    }
    return Error(ErrorCode::kBehind, "the server has not heard of this epoch of the group");
  }

  Loop& loop;
  Network& network;
  std::shared_ptr<RdmaAccess> rdma;  // Null unless the host is set up for it.
  const ChunkServer::Identity self;
  const std::function<void()> on_news;
  std::shared_ptr<const ClusterState> state;
  LocalCopy local;
  LatencyGuard guard;
  std::map<ServerId, Peer> peers;  // Never erased from: terms refer to them.
  WaitQueue changed;               // The state has, or a group has begun to serve.
  Promises promises;
  std::size_t settling_copies_left = SIZE_MAX;
  WaitQueue settling_copy_ended{loop};
  std::uint64_t last_attempt = 0;
  std::uint64_t mended_blocks = 0;
  std::uint64_t lost_blocks = 0;
  std::map<VolumeId, std::uint64_t> losses;  // As in ServerReport.
  std::uint64_t repaired_bytes = 0;
};

}  // namespace ark
