#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "base/loop.h"
#include "base/network.h"
#include "client/chunk/keyring.h"
#include "proto/dialer.h"

namespace ark {

// The cluster map and one connection to each server in use, shared by all volumes on a loop;
// two if some of their pools are encrypted and some are not.
// A server that the map calls up but that cannot be reached is tried through the others in turn.
class ClusterClient {
 public:
  // Newer maps come from the servers. `want_map` is called as well, whenever one is sought, for the
  // case that all of them have moved; whoever has a map answers with OfferMap(), at any time.
  // Without a `keyring`, it shows the process's own ticket.
  ClusterClient(Loop& loop, Network& network, ClusterMap map, std::function<void()> want_map = {},
                Keyring* keyring = nullptr);
  ClusterClient(const ClusterClient&) = delete;
  ClusterClient& operator=(const ClusterClient&) = delete;
  ~ClusterClient();

  // Before the first call. Null leaves it on TCP.
  void UseRdma(std::shared_ptr<RdmaAccess> rdma) { rdma_ = std::move(rdma); }
  // Keeps it only if it is newer.
  void OfferMap(ClusterMap map);
  // Valid until the caller next waits.
  const ClusterMap& map() const { return map_; }
  Loop& loop() const { return loop_; }

  Keyring* keyring() const { return keyring_; }

  // One attempt. A refused ticket is kUnavailable, since a new one may come.
  Task<Result<Frame>> Call(ServerId server, FrameHeader header, Bytes meta = {},
                           const Buffer& data = {});
  // Waits before attempt number `attempt + 1` of a request that was routed by map `version`.
  Task<> AwaitRetry(std::uint64_t version, int attempt);
  // Passes a guest's wait on to the server's latency guard, with the next request that is
  // likewise a read, or likewise not.
  void NoteLatency(ServerId server, Op op, Duration latency);

 private:
  struct Link {
    std::unique_ptr<Caller> caller;
    std::unique_ptr<Dialer> dialer;  // Of its direct connections.
    std::uint64_t incarnation = 0;
    BootTime opened;
    std::size_t failures = 0;  // Connections in a row that were never answered.
    bool relayed = false;
    bool probing = false;  // ReturnToDirect() is running.
    std::size_t calls = 0;
    bool progressed = false;
  };
  struct Route {
    ServerId server;
    bool encrypted = false;
    friend auto operator<=>(const Route&, const Route&) = default;
  };

  Route RouteTo(const Server& server, VolumeId volume) const;
  Link& LinkTo(const Server& server, Route route);
  std::unique_ptr<Caller> Dial(Route route, std::uint8_t flags, Network& network,
                               const std::string& address, std::string_view note);
  const Server* ChooseRelay(const Server& server, std::size_t failures) const;
  Task<> ReturnToDirect(Route route);
  void SeekMap();
  Task<> AskForMap(ServerId server);
  void CheckProgress();

  Loop& loop_;
  Network& network_;
  std::shared_ptr<RdmaAccess> rdma_;
  ClusterMap map_;
  std::function<void()> want_map_;
  Keyring* keyring_;
  std::map<Route, Link> links_;  // Never erased from: calls in flight refer to their link.
  // Of other requests, and of reads.
  std::map<ServerId, std::array<std::vector<std::uint32_t>, 2>> latencies_us_;
  std::uint64_t last_session_ = 0;
  std::size_t next_to_ask_ = 0;
  std::set<ServerId> asking_;
  BootTime next_seek_;
  BootTime next_want_;
  WaitQueue map_changed_;
  Timer progress_;
  TaskScope tasks_;
};

}  // namespace ark
