#pragma once

// Gray releases in etcd; see docs/formats/gray.md.
//
// Every change is a compare-and-swap against the View that it was computed from, and fails with
// kStale if that is out of date. A crash at any moment leaves the old rules or the new ones.
//
// Used only on one loop's thread.

#include <memory>
#include <string>

#include "proto/control/key_value_store.h"
#include "switch-ctl/rollout/plan.h"
#include "switch-ctl/rollout/view.h"

namespace ark::gray {

std::string EncodeRecord(std::string_view payload);
// kUnsupported for another version, and kCorrupt for anything that is no record.
Result<std::string_view> DecodeRecord(std::string_view value);

class Store {
 public:
  explicit Store(KeyValueStore& etcd) : etcd_(etcd) {}

  // Rules that `known` has are not fetched again. It fails whole if any record cannot be read.
  Task<Result<View>> Read(std::shared_ptr<const View> known);

  Task<Status> Install(std::shared_ptr<const View> view, std::shared_ptr<const Rules> rules,
                       Change change);
  Task<Status> Update(Service service, Rollout next);
  Task<Status> Remove(std::shared_ptr<const View> view, Service service);
  // It is withdrawn when the lease ends.
  Task<Status> Publish(Report report, KeyValueStore::Lease lease);
  Task<Status> Withdraw(std::string sidecar);

 private:
  Task<Result<std::shared_ptr<const Rules>>> ReadRules(Parts parts);
  Task<Result<KeyValueStore::Revision>> Commit(KeyValueStore::Transaction transaction);

  KeyValueStore& etcd_;
  std::size_t uncompacted_bytes_ = 0;
};

}  // namespace ark::gray
