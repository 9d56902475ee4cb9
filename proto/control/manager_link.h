#pragma once

// A daemon's standing connection to the leading manager. A link has threads of its own, and
// reconnects for as long as it exists. Its callbacks run on one of them, one at a time, and must
// not destroy it. Send() never blocks and is safe on any thread; only the newest unsent heartbeat
// is kept. Nothing is received before the first Send(), and a link sends nothing by itself.

#include <functional>
#include <memory>

#include "base/result.h"
#include "proto/cluster_state.h"

namespace ark {

namespace v1 {
class AgentHeartbeat;
class Catalog;
class ServerHeartbeat;
class ServerUpdate;
class StoreHeartbeat;
}  // namespace v1

class ManagerClient;
class SessionKeeper;

// A server that is silent for three of these is down. They are most of an idle cluster's work.
inline constexpr Duration kServerHeartbeatInterval = 500ms;
// For agents and stores.
inline constexpr Duration kMemberHeartbeatInterval = 1s;

// One for each server, after RegisterDevice.
class ServerLink {
 public:
  // `on_refused` is the last call: the device was removed, belongs to another cluster, or has been
  // registered again by another process. The daemon should exit.
  ServerLink(ManagerClient& client, ClusterId cluster,
             std::function<void(std::shared_ptr<const ClusterState>)> on_state,
             std::function<void(const Error&)> on_refused);
  ~ServerLink();
  void Send(const ServerReport& report);

 private:
  ClusterId cluster_;
  std::unique_ptr<SessionKeeper> keeper_;
};

// `on_catalog` always gets a whole catalog, and never an older one than before.
template <typename Heartbeat>
class CatalogLink {
 public:
  // `on_refused` is the last call. Without it, the link keeps trying.
  CatalogLink(ManagerClient& client, std::function<void(const v1::Catalog&)> on_catalog,
              std::function<void(const Error&)> on_refused = nullptr);
  ~CatalogLink();
  void Send(const Heartbeat& heartbeat);

 private:
  std::unique_ptr<SessionKeeper> keeper_;
};

using AgentLink = CatalogLink<v1::AgentHeartbeat>;
using StoreLink = CatalogLink<v1::StoreHeartbeat>;

v1::ServerHeartbeat ToMessage(const ServerReport& report);
ServerReport FromMessage(const v1::ServerHeartbeat& heartbeat);
v1::ServerUpdate ToMessage(const ClusterState& state, bool with_map);
// `last_map` stands in if the update has none.
Result<ClusterState> FromMessage(const v1::ServerUpdate& update,
                                 std::shared_ptr<const ClusterMap> last_map);

}  // namespace ark
