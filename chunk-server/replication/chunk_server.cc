#include "chunk-server/replication/chunk_server.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "base/codec.h"
#include "chunk-server/replication/client_service.h"
#include "chunk-server/replication/connection.h"
#include "chunk-server/replication/reclaimer.h"
#include "chunk-server/replication/replica.h"

namespace ark {

struct ChunkServer::Parts {
  Parts(Loop& loop, Network& network, Engine& engine, Identity identity,
        std::function<void()> on_news)
      : context(loop, network, engine, identity, std::move(on_news), [this] { OnDeviceTrouble(); }),
        reap(loop, [this] { std::erase_if(connections, std::mem_fn(&Connection::finished)); }) {}

  Task<Result<Frame>> Serve(Frame request, std::uint64_t session) {
    const Op op = request.header.op;
    if (op >= Op::kRead && op <= Op::kListShards) return clients.Serve(std::move(request), session);
    if (op == Op::kRepair && context.state != nullptr && context.local.free_bytes() == 0) {
      reclaimer.Reconsider();
    }
    if (op >= Op::kPeer && op <= Op::kRemove) return replica.Serve(std::move(request));
    if (op == Op::kStoreTurn) return AnswerStore(std::move(request));
    return Answer(request.header);
  }

  Task<Result<Frame>> AnswerStore(Frame request) {
    ARK_CO_ASSIGN(const auto wanted, request.MetaAs<StoreTurnRequest>());
    const StoreTurn turn = context.guard.AnswerStore(wanted);
    co_return FrameOf(BytesOf(turn));
  }

  Task<Result<Frame>> Answer(FrameHeader header) {
    // A primary takes a joiner into its term once that answers a ping, and guests would then wait.
    if (header.op == Op::kPing) co_await context.promises.OutlastForgotten();
    Frame reply;
    reply.header.offset = context.local.free_bytes();
    if (header.op == Op::kPing) co_return reply;
    if (header.op != Op::kGetMap) {
      co_return Error(ErrorCode::kUnsupported, fmt::format("a chunk server has no operation {}",
                                                           static_cast<int>(header.op)));
    }
    if (context.state != nullptr && context.state->map->version > header.sequence) {
      if (encoded_map.empty())
        encoded_map = Buffer::CopyOf(AsBytes(EncodeMap(*context.state->map)));
      reply.meta = encoded_map;
    }
    co_return reply;
  }

  void OnDeviceTrouble() {
    if (context.state != nullptr) primary.Reconsider();
    context.changed.WakeAll();
    context.on_news();
  }

  bool IsSettledEverywhere() const {
    for (const Pool& pool : context.state->map->pools) {
      for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
        const Group& group = pool.groups[index];
        if (std::ranges::count(group.standby, context.self.server) > 0) return false;
        if (std::ranges::count(group.in_sync, context.self.server) > 0 &&
            !primary.HasServed({pool.id, index}) &&
            !replica.IsSettled({pool.id, index}, group.epoch)) {
          return false;
        }
      }
    }
    return true;
  }

  // What this server lacks explains more than what its callers say.
  void ReportTransports(ServerReport& report) const {
    const std::string_view absence = context.rdma == nullptr
                                         ? "the server's host is not set up for RDMA"
                                         : std::string_view(context.rdma->absence);
    for (const Connection& connection : connections) {
      std::optional<TransportUse> use = connection.Transport();
      if (!use) continue;
      if (!absence.empty()) use->reason = absence;
      AddTransportUse(report.transports, *use);
    }
  }

  Context context;
  Primary primary{context};
  Replica replica{context};
  ClientService clients{context, primary};
  Reclaimer reclaimer{context};
  Buffer encoded_map;
  Task<Status> rewriting;  // The metadata's part of a scrub.
  bool settled = false;
  Connection::Service service = [this](Frame request, std::uint64_t session) {
    return Serve(std::move(request), session);
  };
  Deferred reap;
  std::list<Connection> connections;
};

ChunkServer::ChunkServer(Loop& loop, Network& network, Engine& engine, Identity identity,
                         std::function<void()> on_news)
    : parts_(std::make_unique<Parts>(loop, network, engine, identity, std::move(on_news))) {}

ChunkServer::~ChunkServer() = default;

void ChunkServer::LimitSettlingCopies(std::size_t copies) {
  parts_->context.settling_copies_left = copies;
}

void ChunkServer::UseRdma(std::shared_ptr<RdmaAccess> rdma) {
  parts_->context.rdma = std::move(rdma);
}

void ChunkServer::Accept(std::unique_ptr<Stream> stream, Visitor visitor) {
  parts_->connections.emplace_back(parts_->context, std::move(stream), std::move(visitor),
                                   parts_->service, parts_->reap);
}

void ChunkServer::SetState(std::shared_ptr<const ClusterState> state) {
  Context& context = parts_->context;
  // An epoch from before this start may have had versions given out in it that were lost here.
  const Server* self = state->map->FindServer(context.self.server);
  if (state->map->cluster != context.self.cluster ||
      (context.state == nullptr
           ? self == nullptr || self->incarnation != context.self.incarnation
           : state->revision < context.state->revision ||
                 (self != nullptr && self->incarnation != context.self.incarnation))) {
    return;
  }
  if (context.state != nullptr && state->scrub > context.state->scrub) {
    parts_->rewriting = context.local.RewriteMetadata();
  }
  context.state = std::move(state);
  parts_->encoded_map = {};
  for (const Server& server : context.state->map->servers) {
    context.peers
        .try_emplace(server.id, context.loop, context.network, context.rdma, context.self.cluster,
                     server)
        .first->second.Update(server);
  }
  context.guard.Configure(context.state->latency_limit, context.state->repair_paused);
  parts_->primary.Reconsider();
  parts_->clients.Prune();
  parts_->reclaimer.Reconsider();
  context.changed.WakeAll();
  context.on_news();
}

ServerReport ChunkServer::Report() {
  const Context& context = parts_->context;
  if (context.state != nullptr) parts_->settled = parts_->settled || parts_->IsSettledEverywhere();
  ServerReport report{.server = context.self.server,
                      .incarnation = context.self.incarnation,
                      .revision = context.state != nullptr ? context.state->revision : 0,
                      .capacity_bytes = context.local.capacity_bytes(),
                      .used_bytes = context.local.index().used_bytes(),
                      .settled = parts_->settled,
                      .freeing = parts_->reclaimer.busy(),
                      .failure = context.local.failure().value_or(""),
                      .stalled = context.local.stalled(),
                      .mended_blocks = context.mended_blocks,
                      .lost_blocks = context.lost_blocks,
                      .repaired_bytes = context.repaired_bytes,
                      .losses = context.losses};
  parts_->primary.Report(report);
  parts_->ReportTransports(report);
  return report;
}

}  // namespace ark
