#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "agent/history/source.h"
#include "agent/workers.h"
#include "agent/writer_locks.h"
#include "base/mailbox.h"
#include "base/tcp.h"
#include "client/chunk/cluster_client.h"
#include "proto/agent/messages.h"
#include "proto/control/manager_client.h"

namespace ark {

// What all parts of an agent share: its identity, and its ways to the rest of the cluster. Used on
// the agent's loop, and never destroyed while that runs.
class Host {
 public:
  struct Store {
    Store(Loop& loop, Mailbox& mailbox) : workers(loop, mailbox, kThreads) {}
    // Each store has its own, so a frozen one delays no other.
    static constexpr std::size_t kThreads = 8;
    Workers workers;
    v1::StoreRecord record;
    std::shared_ptr<StoreApi> api;
  };

  Host(Reactor& loop, std::string agent_name, std::string folder, FeedBudget feed_budget,
       WriterLocks writer_locks)
      : reactor(loop),
        name(std::move(agent_name)),
        ark_dir(std::move(folder)),
        mailbox(loop),
        manager(ark_dir),
        workers(loop, mailbox, kThreads),
        slow_workers(loop, mailbox, kThreads),
        network(loop),
        wall(loop.clock(), ReadBootId()),
        budget(std::move(feed_budget)),
        locks(std::move(writer_locks)) {}

  template <typename Request, typename Response>
  Task<Result<Response>> Call(Method<Request, Response> method,
                              std::type_identity_t<Request> request,
                              Duration limit = ManagerClient::kCallLimit) {
    return workers.Run([this, method, request = std::move(request), limit] {
      return manager.Call(method, request, limit);
    });
  }

  // A fresh reading, by id if that is not zero. The map in it is learnt.
  Task<Result<v1::VolumeAndMap>> GetVolume(VolumeId id, std::string volume_name,
                                           Duration limit = kLookupLimit);
  Status LearnMap(std::string_view encoded);

  Reactor& reactor;
  const std::string name;
  const std::string ark_dir;
  Mailbox mailbox;
  ManagerClient manager;
  Workers workers;       // For the manager.
  Workers slow_workers;  // For calls that may wait for a store or another agent.
  TcpNetwork network;
  WallClock wall;
  FeedBudget budget;
  WriterLocks locks;
  std::optional<ClusterClient> cluster;  // Once a map is known.
  std::map<StoreId, Store> stores;

 private:
  static constexpr std::size_t kThreads = 32;
  static constexpr Duration kLookupLimit = 5s;
};

Settings SettingsOf(const v1::VolumeRecord& record);
VolumeInfo InfoOf(const v1::VolumeRecord& record);

}  // namespace ark
