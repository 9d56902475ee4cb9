#pragma once

// Issues, renews and revokes the cluster's credentials: the service Access of access.proto.
//
// Every manager serves it, leading or not. Each change is one transaction in etcd, guarded by the
// standing that it was computed from, so nothing is renewed after its revocation. Calls block, on
// gRPC's threads. It lives for as long as the process.

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "base/mailbox.h"
#include "proto/control/credential.h"
#include "proto/control/key_value_store.h"
#include "proto/control/rpc.h"

namespace ark {

class Authority {
 public:
  // A manager that is not `alone` looks in etcd every second for the others' changes.
  Authority(Mailbox& mailbox, KeyValueStore& store, RpcServer& server, bool alone);

 private:
  struct Edit {
    std::optional<apb::Standing> standing{};
    std::vector<apb::Record> records{};
    std::vector<std::uint64_t> forgotten{};
  };
  struct Stored {
    apb::Record record{};
    KeyValueStore::Revision modified = 0;
  };

  Result<apb::News> Watch(const apb::WatchRequest& request, RpcCall& call);
  // These need the mutex, and are run again if another manager was quicker.
  Result<apb::Issued> Refresh(const apb::RefreshRequest& request, RpcCall& call);
  Result<apb::Issued> Join(const apb::JoinRequest& request, RpcCall& call);
  Result<apb::Issued> Issue(const apb::IssueRequest& request, RpcCall& call);
  Result<apb::Registry> List(const apb::ListRequest& request, RpcCall& call);
  Result<apb::Registry> Change(const apb::ChangeRequest& request, RpcCall& call);

  // So do these.
  Status Acknowledge(const Identity& caller, std::uint64_t revision);
  Status ChangeHolders(const apb::ChangeRequest& request, const Identity& caller, Edit& edit);
  Status Certify(const apb::Record& record, const std::string& public_key, apb::Issued& into) const;
  Status LoadStanding();
  // All, or that of one serial.
  Status LoadRecords(std::uint64_t serial = 0);
  Status Commit(const Edit& edit);
  Result<std::vector<KeyValueStore::Entry>> Read(const std::string& prefix);
  std::string KeyOf(std::uint64_t serial) const;

  Mailbox& mailbox_;
  KeyValueStore& store_;
  TaskScope tasks_;  // For the loop's thread.
  std::string prefix_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Status reachable_ = Error(ErrorCode::kUnavailable, "etcd has not been asked yet");
  apb::Standing standing_;
  KeyValueStore::Revision standing_modified_ = 0;
  std::map<std::uint64_t, Stored> records_;
};

}  // namespace ark
