#include "tests/sim/fake_etcd.h"

namespace ark {
namespace {

constexpr Duration kCallLimit = 900ms;
constexpr Duration kLateMax = 10s;

}  // namespace

bool FakeEtcd::Chance(double probability) {
  return probability > 0 && std::bernoulli_distribution(probability)(random_);
}

Duration FakeEtcd::UpTo(Duration limit) {
  return Duration(std::uniform_int_distribution<Duration::rep>(0, limit.count())(random_));
}

void FakeEtcd::SetAvailable(bool available) {
  CatchUp();
  if (available && !available_) {
    for (auto& [lease, grant] : leases_) grant.ends = clock_.Now() + grant.lifetime;
  }
  available_ = available;
}

void FakeEtcd::CatchUp() {
  if (!available_) return;
  for (auto grant = leases_.begin(); grant != leases_.end();) {
    if (grant->second.ends > clock_.Now()) {
      ++grant;
      continue;
    }
    if (std::erase_if(values_, [&](const auto& key) { return key.second.lease == grant->first; })) {
      ++revision_;
      ++counts_.expired_leases;
    }
    grant = leases_.erase(grant);
  }
  while (!late_.empty() && late_.begin()->first <= clock_.Now()) {
    ++counts_.late_commits;
    (void)Apply(late_.extract(late_.begin()).mapped());
  }
}

std::vector<KeyValueStore::Entry> FakeEtcd::List(const std::string& prefix) {
  CatchUp();
  std::vector<KeyValueStore::Entry> entries;
  for (auto key = values_.lower_bound(prefix);
       key != values_.end() && key->first.starts_with(prefix); ++key) {
    entries.push_back({key->first, key->second.bytes, key->second.modified});
  }
  return entries;
}

Result<KeyValueStore::Revision> FakeEtcd::Commit(const KeyValueStore::Transaction& transaction) {
  CatchUp();
  return Apply(transaction);
}

Result<KeyValueStore::Revision> FakeEtcd::Apply(const KeyValueStore::Transaction& transaction) {
  std::size_t bytes = 0;
  for (const auto& write : transaction.writes) {
    bytes += write.key.size() + write.value.size();
    if (write.lease != 0 && !leases_.contains(write.lease)) {
      return Error(ErrorCode::kNotFound, "etcd: no such lease");
    }
  }
  if (bytes > KeyValueStore::kTransactionBytesMax ||
      transaction.writes.size() > KeyValueStore::kOperationsMax) {
    return Error(ErrorCode::kInvalid, "etcd: the request is too large");
  }
  for (const auto& guard : transaction.guards) {
    const auto found = values_.find(guard.key);
    if ((found == values_.end() ? 0 : found->second.modified) != guard.modified) {
      ++counts_.refused_commits;
      return Error(ErrorCode::kStale, "etcd: a guard does not hold");
    }
  }
  ++revision_;
  ++counts_.commits;
  for (const auto& write : transaction.writes) {
    values_.erase(write.key);
    if (!write.value.empty()) values_[write.key] = {write.value, revision_, write.lease};
  }
  return revision_;
}

Task<Status> FakeEtcdClient::TimeOut() {
  co_await loop_.Sleep(kCallLimit);
  co_return Error(ErrorCode::kTimedOut, "etcd: no answer in time");
}

Task<Status> FakeEtcdClient::Arrive() {
  co_await loop_.Sleep(etcd_.UpTo(etcd_.behaviour_.delay_max));
  if (!etcd_.available_) {
    ++etcd_.counts_.calls_in_outage;
    if (etcd_.Chance(0.5)) co_return Error(ErrorCode::kUnavailable, "etcd: connection refused");
    co_return co_await TimeOut();
  }
  if (cut_off_ || etcd_.Chance(etcd_.behaviour_.lose_request)) {
    ++etcd_.counts_.lost_requests;
    co_return co_await TimeOut();
  }
  etcd_.CatchUp();
  co_return Status();
}

Task<Status> FakeEtcdClient::Return() {
  co_await loop_.Sleep(etcd_.UpTo(etcd_.behaviour_.delay_max));
  if (cut_off_ || !etcd_.available_ || etcd_.Chance(etcd_.behaviour_.lose_reply)) {
    ++etcd_.counts_.lost_replies;
    co_return co_await TimeOut();
  }
  co_return Status();
}

Task<Result<std::vector<KeyValueStore::Entry>>> FakeEtcdClient::List(std::string prefix) {
  ARK_CO_TRY(co_await Arrive());
  std::vector<Entry> entries = etcd_.List(prefix);
  ARK_CO_TRY(co_await Return());
  co_return entries;
}

Task<Result<KeyValueStore::Revision>> FakeEtcdClient::Commit(Transaction transaction) {
  if (etcd_.Chance(etcd_.behaviour_.delay_commit)) {
    etcd_.late_.emplace(etcd_.clock_.Now() + kCallLimit + etcd_.UpTo(kLateMax), transaction);
    ARK_CO_TRY(co_await TimeOut());
  }
  ARK_CO_TRY(co_await Arrive());
  Result<Revision> outcome = etcd_.Commit(transaction);
  ARK_CO_TRY(co_await Return());
  co_return outcome;
}

Task<Result<KeyValueStore::Lease>> FakeEtcdClient::GrantLease(Duration lifetime) {
  ARK_CO_TRY(co_await Arrive());
  const Lease lease = ++etcd_.last_lease_;
  etcd_.leases_[lease] = {lifetime, etcd_.clock_.Now() + lifetime};
  ARK_CO_TRY(co_await Return());
  co_return lease;
}

Task<Status> FakeEtcdClient::RenewLease(Lease lease) {
  ARK_CO_TRY(co_await Arrive());
  const auto found = etcd_.leases_.find(lease);
  const bool alive = found != etcd_.leases_.end();
  if (alive) found->second.ends = etcd_.clock_.Now() + found->second.lifetime;
  ARK_CO_TRY(co_await Return());
  if (!alive) co_return Error(ErrorCode::kNotFound, "its lease in etcd expired");
  co_return Status();
}

Task<Status> FakeEtcdClient::Compact(Revision /*revision*/) {
  ARK_CO_TRY(co_await Arrive());
  ++etcd_.counts_.compactions;
  co_return co_await Return();
}

}  // namespace ark
