#pragma once

// Chooses between RDMA and TCP for the successive connections to one server.
//
// Invariant: a change of transport is always a new connection, made by the owner's `dial` after the
// last has broken. So it has a higher session, and whatever is still in the old one is refused.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "proto/caller.h"
#include "proto/cluster_map.h"
#include "proto/transport_use.h"

namespace ark {

// What a host that is set up for RDMA has, on one loop.
struct RdmaAccess {
  std::unique_ptr<Network> network{};
  bool fallback = true;
  std::string caller{};   // Names this process in the status.
  std::string absence{};  // Why a chunk server does not listen on it.
};

// A caller with RdmaAccess puts this after its Hello; see docs/formats/rdma.md.
std::string EncodeTransportNote(std::string_view transport, std::string_view caller,
                                std::string_view reason);
// One connection's. Nothing if there is no such note.
std::optional<TransportUse> DecodeTransportNote(std::string_view note);

class Dialer {
 public:
  using Dial = std::function<std::unique_ptr<Caller>(Network& network, const std::string& address,
                                                     std::string_view note)>;

  // Without `rdma` it is always TCP. After a fall back it tries RDMA now and then, on a connection
  // of its own, and calls `on_mended` when that works: the owner then closes its Caller.
  Dialer(Loop& loop, Network& tcp, std::shared_ptr<RdmaAccess> rdma, Dial dial,
         std::function<void()> on_mended);
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;
  ~Dialer() = default;

  // `last` is the owner's broken connection, if it has one.
  std::unique_ptr<Caller> Redial(const Server& server, const Caller* last);
  // Whether the last was over RDMA. If so, its failure says nothing of TCP.
  bool on_rdma() const { return on_rdma_; }
  bool can_fall_back() const { return on_rdma_ && rdma_->fallback; }
  // The last connection was ended for a reason that is not its transport's.
  void Forget();

 private:
  std::unique_ptr<Caller> DialRdma(const Server& server);
  Task<> AwaitMending(Server server);

  Loop& loop_;
  Network& tcp_;
  std::shared_ptr<RdmaAccess> rdma_;
  Dial dial_;
  std::function<void()> on_mended_;
  bool on_rdma_ = false;
  BootTime dialed_;
  std::string failure_;  // Of RDMA, until it is mended.
  Duration pause_{};
  Task<> mending_;
};

}  // namespace ark
