#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>

#include "proto/dialer.h"

namespace ark {

// Repair has connections of its own, so that no guest's write queues behind a copied shard.
enum class Lane : std::uint8_t { kGuest, kRepair };

// This server's connections to another, and what it has learnt through them.
class Peer {
 public:
  Peer(Loop& loop, Network& network, std::shared_ptr<RdmaAccess> rdma, ClusterId cluster,
       Server server)
      : loop_(loop),
        network_(network),
        rdma_(std::move(rdma)),
        cluster_(cluster),
        server_(std::move(server)) {}

  ServerId id() const { return server_.id; }
  // Fails the calls in flight if the server is down or has restarted.
  void Update(const Server& server);
  Task<Result<Frame>> Call(Lane lane, Encryption encryption, FrameHeader header, Bytes meta = {},
                           const Buffer& data = {});

  // Whether the last call was served.
  bool responsive() const { return responsive_; }
  // Whether calls have kept failing, and lately, for a reason that lies with the peer or the path.
  bool unreachable() const;
  // As of its last reply, less what is on its way there.
  std::uint64_t free_bytes() const { return free_bytes_ - std::min(free_bytes_, bytes_in_flight_); }

 private:
  struct Line {
    bool IsBroken() const { return caller == nullptr || caller->broken(); }

    std::unique_ptr<Caller> caller;
    std::unique_ptr<Dialer> dialer;
  };

  Line& LineFor(Lane lane, bool encrypt);

  Loop& loop_;
  Network& network_;
  std::shared_ptr<RdmaAccess> rdma_;
  ClusterId cluster_;
  Server server_;
  // For each lane: plain, and encrypted.
  std::array<std::array<Line, 2>, 2> lines_;
  bool responsive_ = false;
  struct Failures {
    BootTime first;
    BootTime last;
  };
  std::array<std::optional<Failures>, 2> failures_;
  std::uint64_t free_bytes_ = 0;
  std::uint64_t bytes_in_flight_ = 0;
};

}  // namespace ark
