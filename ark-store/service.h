#pragma once

// A store's gRPC methods, and who may call them with what. Safe on any thread.

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "ark-store/store.h"
#include "proto/control/rpc.h"

namespace ark {

class ManagerClient;
namespace v1 {
class Catalog;
}
namespace v1::store {
class Facts;
class OpenRequest;
class Position;
}  // namespace v1::store

class StoreService {
 public:
  // The certificate of the store's own administrator, if it has one, lies in its folder.
  static constexpr const char* kAdministratorFile = "administrator.crt";

  StoreService(Store& store, std::string folder) : store_(store), folder_(std::move(folder)) {}

  // Returns the address.
  Result<std::string> Start(const std::string& address);
  void Stop();

  // Once the store is registered, as `id`. The manager's client must last until Stop().
  void Join(ClusterId cluster, std::uint32_t id, ManagerClient& manager);
  // After the store has taken in its volumes.
  void Learn(const v1::Catalog& catalog);
  // Another store. The cluster's administrator can set one up that lies, so under an administrator
  // of its own, this store lets no copy from there replace a locked history.
  std::shared_ptr<StoreApi> Connect(const std::string& address);

 private:
  struct KnownVolume {
    VolumeFacts facts{};
    std::string holder{};  // The node that writes in the newest epoch, if one still does.
    std::set<std::uint32_t> lanes{};  // Those that this store is a home of.
  };

  void AddAdministration();
  Result<spb::Position> Open(spb::OpenRequest request, const Identity& caller);
  Status Append(RpcCall& call);
  Result<spb::QueryReply> Query(spb::QueryRequest request, RpcCall& call);
  Status Keep(spb::KeepRequest request, RpcCall& call);
  // Facts decide what expires, so those from other callers give way to the manager's.
  // False if the manager is known to have no such volume, or has yet to tell of it.
  bool Correct(spb::Facts& facts);
  Status CheckCluster(ClusterId cluster) const;
  // Whether the caller may send records of `epoch`. Ticks alone do not count as `changes`.
  Status CheckWriter(const HistoryKey& key, std::uint64_t serial, WriterEpoch epoch, bool changes,
                     const Identity& caller);
  Status CheckNewSnapshot(const spb::KeepRequest& request, const std::string& name);
  void AwaitRevision(std::uint64_t revision, Duration limit);

  Store& store_;
  const std::string folder_;
  bool has_administrator_ = false;
  std::atomic<ClusterId> cluster_;
  std::atomic<ManagerClient*> manager_ = nullptr;
  std::atomic<BootTime> peers_trusted_until_{};

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::uint64_t revision_ = 0;
  std::uint32_t id_ = 0;
  std::map<std::uint64_t, KnownVolume> volumes_;
  std::set<std::string> needed_pins_;  // Of restores that have not finished.
  std::unique_ptr<RpcServer> server_;
};

}  // namespace ark
