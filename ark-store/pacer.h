#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "proto/caller.h"
#include "proto/cluster_map.h"
#include "proto/store_turn.h"

namespace ark {

// Paces one thread's background work by the latency guards of the chunk servers on the store's
// host, or of a few others if it has none. Servers that do not answer are done without, so with no
// cluster the work runs flat out. Made, used and destroyed on that thread.
class Pacer {
 public:
  // Null while no map is known.
  using MapSource = std::function<std::shared_ptr<const ClusterMap>()>;

  // `address` is the store's own.
  Pacer(std::string address, MapSource map);

  // See Pace. It waits for two seconds at most, whatever the servers say.
  bool Step(bool behind);
  // Call when work resumes after a pause of its own. Returns how long Step() has waited since the
  // last call.
  Duration Restart();

 private:
  struct Link {
    std::unique_ptr<Caller> caller;
    std::uint64_t incarnation = 0;
    BootTime retry_at;
  };

  Task<> AwaitTurn(bool behind);
  // The strictest of the answers.
  Task<StoreTurn> AskAll(StoreTurnRequest request);

  const std::string address_;
  MapSource map_;
  std::unique_ptr<EpollReactor> reactor_;  // Null if the process is out of descriptors.
  std::optional<TcpNetwork> network_;
  std::map<ServerId, Link> links_;
  BootTime turn_began_;
  BootTime turn_ends_;
  bool among_guests_ = false;
  Duration waited_{};
};

}  // namespace ark
