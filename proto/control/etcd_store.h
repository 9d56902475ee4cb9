#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/mailbox.h"
#include "proto/control/key_value_store.h"
#include "proto/control/rpc.h"

namespace ark {

namespace v1 {
class Inspection;
}

// A real etcd. Calls block threads of its own, and move to the next endpoint after a failure.
class EtcdStore final : public KeyValueStore {
 public:
  // `mailbox` leads to `loop`.
  EtcdStore(Loop& loop, Mailbox& mailbox, const std::vector<std::string>& endpoints);
  ~EtcdStore() override;

  Task<Result<std::vector<Entry>>> List(std::string prefix) override;
  Task<Result<Revision>> Commit(Transaction transaction) override;
  Task<Result<Lease>> GrantLease(Duration lifetime) override;
  Task<Status> RenewLease(Lease lease) override;
  Task<Status> Compact(Revision revision) override;

  // Adds what each endpoint says of itself. Blocks, and is safe on any thread.
  void Inspect(v1::Inspection& inspection) const;

 private:
  template <typename Response, typename Request>
  Task<Result<Response>> Call(const char* method, Request request, Duration limit);
  Status CallSomeEndpoint(const char* method, const RpcMessage& request, RpcMessage& response,
                          Duration limit);
  void Work();

  Loop& loop_;
  Mailbox& mailbox_;
  std::vector<std::string> addresses_;
  std::vector<std::shared_ptr<RpcChannel>> channels_;
  std::atomic<std::size_t> current_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> calls_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace ark
