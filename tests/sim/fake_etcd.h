#pragma once

#include <cstdint>
#include <map>
#include <random>

#include "base/loop.h"
#include "proto/control/key_value_store.h"

namespace ark {

// An etcd cluster, which outlives the managers that use it. It needs no loop: what falls due, such
// as a lease or a late transaction, happens when it is next called.
class FakeEtcd {
 public:
  struct Behaviour {
    Duration delay_max = 2ms;  // Each way.
    // Chances for each call. The caller of a lost one times out.
    double lose_request = 0;
    double lose_reply = 0;
    // The caller times out, and the transaction arrives up to ten seconds after that.
    double delay_commit = 0;
  };
  struct Counts {
    std::uint64_t commits = 0;
    std::uint64_t refused_commits = 0;
    std::uint64_t late_commits = 0;
    std::uint64_t lost_requests = 0;
    std::uint64_t lost_replies = 0;
    std::uint64_t calls_in_outage = 0;
    std::uint64_t expired_leases = 0;
    std::uint64_t compactions = 0;
  };

  FakeEtcd(const Clock& clock, std::uint64_t seed) : clock_(clock), random_(seed) {}

  Behaviour& behaviour() { return behaviour_; }
  const Counts& counts() const { return counts_; }
  // Down, or without a quorum. Leases start afresh when it returns, as etcd's do.
  void SetAvailable(bool available);
  // Bypasses the faults.
  std::vector<KeyValueStore::Entry> List(const std::string& prefix);
  Result<KeyValueStore::Revision> Commit(const KeyValueStore::Transaction& transaction);

 private:
  friend class FakeEtcdClient;
  struct Value {
    std::string bytes;
    KeyValueStore::Revision modified;
    KeyValueStore::Lease lease;
  };
  struct Grant {
    Duration lifetime;
    BootTime ends;
  };

  void CatchUp();
  Result<KeyValueStore::Revision> Apply(const KeyValueStore::Transaction& transaction);
  bool Chance(double probability);
  Duration UpTo(Duration limit);

  const Clock& clock_;
  std::mt19937_64 random_;
  Behaviour behaviour_;
  Counts counts_;
  bool available_ = true;
  KeyValueStore::Revision revision_ = 1;
  KeyValueStore::Lease last_lease_ = 0;
  std::map<std::string, Value> values_;
  std::map<KeyValueStore::Lease, Grant> leases_;
  std::multimap<BootTime, KeyValueStore::Transaction> late_;
};

// One manager's connection to it.
class FakeEtcdClient final : public KeyValueStore {
 public:
  FakeEtcdClient(Loop& loop, FakeEtcd& etcd) : loop_(loop), etcd_(etcd) {}
  // Partitions this manager alone from etcd.
  void SetCutOff(bool cut_off) { cut_off_ = cut_off; }

  Task<Result<std::vector<Entry>>> List(std::string prefix) override;
  Task<Result<Revision>> Commit(Transaction transaction) override;
  Task<Result<Lease>> GrantLease(Duration lifetime) override;
  Task<Status> RenewLease(Lease lease) override;
  Task<Status> Compact(Revision revision) override;

 private:
  // The way there, and the way back.
  Task<Status> Arrive();
  Task<Status> Return();
  Task<Status> TimeOut();

  Loop& loop_;
  FakeEtcd& etcd_;
  bool cut_off_ = false;
};

}  // namespace ark
