#pragma once

#include <functional>
#include <memory>

#include "base/loop.h"
#include "base/network.h"
#include "chunk-server/engine/engine.h"
#include "proto/access/visitor.h"
#include "proto/cluster_state.h"

namespace ark {

struct RdmaAccess;

// One server of the cluster map: serves an engine to clients, and keeps its groups' replicas equal.
// It makes no system calls, and is used only on its loop's thread.
class ChunkServer {
 public:
  struct Identity {
    ClusterId cluster;
    ServerId server;
    std::uint64_t incarnation = 0;  // As given by the manager at this start.
  };

  // `on_news` is called, often in bursts, when Report() has something that should not wait for the
  // next heartbeat. It must not call back into the server.
  ChunkServer(Loop& loop, Network& network, Engine& engine, Identity identity,
              std::function<void()> on_news);
  ChunkServer(const ChunkServer&) = delete;
  ChunkServer& operator=(const ChunkServer&) = delete;
  ~ChunkServer();

  // Otherwise each group that settles copies several shards at a time, whatever the others do.
  void LimitSettlingCopies(std::size_t copies);
  // For its calls to other servers. Before the first state.
  void UseRdma(std::shared_ptr<RdmaAccess> rdma);
  void Accept(std::unique_ptr<Stream> stream, Visitor visitor = {});
  // Older revisions, and those from before this incarnation, are ignored.
  void SetState(std::shared_ptr<const ClusterState> state);
  ServerReport Report();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace ark
