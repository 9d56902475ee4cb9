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

namespace v1 {
class Catalog;
}
namespace v1::store {
class Facts;
}

class StoreService {
 public:
  // The certificate of the store's own administrator, if it has one, lies in its folder.
  static constexpr const char* kAdministratorFile = "administrator.crt";

  StoreService(Store& store, std::string folder) : store_(store), folder_(std::move(folder)) {}

  // Returns the address.
  Result<std::string> Start(const std::string& address);
  void Stop();

  void set_cluster(ClusterId cluster) { cluster_ = cluster; }
  // After the store has taken in its volumes.
  void Learn(const v1::Catalog& catalog);
  // Another store. The cluster's administrator can set one up that lies, so under an administrator
  // of its own, this store lets no copy from there replace a locked history.
  std::shared_ptr<StoreApi> Connect(const std::string& address);

 private:
  void AddAdministration();
  Result<spb::QueryReply> Query(spb::QueryRequest request, RpcCall& call);
  Status Keep(spb::KeepRequest request, RpcCall& call);
  // Facts decide what expires, so those from other callers give way to the manager's.
  void Correct(spb::Facts& facts, const Identity& caller);
  void AwaitRevision(std::uint64_t revision, Duration limit);

  Store& store_;
  const std::string folder_;
  bool has_administrator_ = false;
  std::atomic<ClusterId> cluster_;
  std::atomic<BootTime> peers_trusted_until_{};

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::uint64_t revision_ = 0;
  std::map<std::uint64_t, VolumeFacts> volumes_;
  std::set<std::string> needed_pins_;  // Of restores that have not finished.
  std::unique_ptr<RpcServer> server_;
};

}  // namespace ark
