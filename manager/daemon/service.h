#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/mailbox.h"
#include "manager/manager.h"
#include "proto/control/etcd_store.h"
#include "proto/control/rpc.h"

namespace ark {

// Serves a Manager over gRPC. Handlers run on gRPC's threads, and reach the manager only through
// the mailbox. It lives for as long as the process.
class Service {
 public:
  // A manager that is `alone` sends no keepalives, since its peers have no other to turn to.
  Service(Loop& loop, Mailbox& mailbox, RpcServer& server, bool alone);
  // On the loop's thread, before the loop runs.
  void Start(EtcdStore& store, const ManagerOptions& options);

 private:
  // One stream from a server, agent or store.
  struct Session {
    std::function<void()> refresh{};  // On the loop's thread: calls Offer() if there is news.
    std::mutex mutex{};
    std::condition_variable changed{};
    bool ended = false;
    bool hang_up = false;  // Otherwise the reader ends the call, with a reason.
    // Run by the stream's writer, so that a slow reader gets only the newest.
    std::function<bool(RpcStream&)> send{};

    void Offer(std::function<bool(RpcStream&)> next);
    void End(bool and_hang_up);
    void Pump(RpcStream& stream, const RpcMessage& keepalive, Duration interval);
  };
  struct Snapshot {
    std::shared_ptr<const ClusterState> state{};
    std::shared_ptr<const v1::ServerUpdate> update{};  // Without the map.
    std::shared_ptr<const std::string> map{};
    std::shared_ptr<const v1::Catalog> catalog{};  // Likewise.
  };

  template <typename Request, typename Response, typename Member>
  void Add(const char* path, Member member);
  template <typename Heartbeat>
  Status Converse(RpcCall& stream, const RpcMessage& keepalive);
  Status Hear(const v1::ServerHeartbeat& heartbeat);
  template <typename Heartbeat>
  Status Hear(const Heartbeat& heartbeat) {
    return manager_->Report(heartbeat);
  }
  std::function<void()> Refresher(Session& session, const v1::ServerHeartbeat& first);
  std::function<void()> Refresher(Session& session, const v1::AgentHeartbeat& first);
  std::function<void()> Refresher(Session& session, const v1::StoreHeartbeat& first);
  std::function<void()> CatalogRefresher(Session& session, const std::string& agent);
  void Broadcast();
  v1::Inspection Inspect(const v1::InspectRequest& request);

  Loop& loop_;
  Mailbox& mailbox_;
  RpcServer& server_;
  const Duration keepalive_interval_;
  // The rest is for the loop's thread.
  const EtcdStore* etcd_ = nullptr;
  std::unique_ptr<Manager> manager_;
  Snapshot snapshot_;
  bool snapshot_stale_ = true;
  // The newest session of each peer. An older one's end means nothing.
  std::map<std::string, std::shared_ptr<Session>> sessions_;
  Deferred broadcast_;
  TaskScope tasks_;
};

}  // namespace ark
