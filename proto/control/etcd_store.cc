#include "proto/control/etcd_store.h"

#include <optional>

#include "proto/access/credentials.h"
#include "proto/control/admin.pb.h"
#include "proto/control/credential.h"
#include "proto/control/etcd.pb.h"

namespace ark {
namespace {

namespace pb = etcdserverpb;

// For a commit, a renewal, a compaction and a status check at once.
constexpr int kThreads = 4;
constexpr std::size_t kQueuedCallsMax = 256;
// Short enough to renew the lease through another endpoint when one hangs.
constexpr Duration kQuickLimit = 900ms;
constexpr Duration kCommitLimit = 2s;
constexpr Duration kBulkLimit = 10s;
constexpr std::string_view kTlsScheme = "https://";

bool IsLocal(const std::string& endpoint) {
  return endpoint.starts_with("unix:") || endpoint.starts_with("localhost:") ||
         IsLoopback(endpoint);
}

// On this host, etcd speaks TLS only if its address says so. Elsewhere it always does.
std::shared_ptr<RpcChannel> Dial(std::string endpoint) {
  ChannelOptions options{.server = Role::kEtcd, .standing = true};
  if (endpoint.starts_with(kTlsScheme)) {
    endpoint.erase(0, kTlsScheme.size());
  } else if (IsLocal(endpoint)) {
    options.foreign = TlsFiles();
  }
  return RpcChannel::To(endpoint, std::move(options));
}

void InspectEndpoint(RpcChannel& channel, v1::EtcdEndpoint& endpoint) {
  const BootTime asked = SystemClock().Now();
  pb::StatusResponse status;
  const Status answered =
      channel.Call("/etcdserverpb.Maintenance/Status", pb::StatusRequest(), status, kCommitLimit);
  if (!answered) return endpoint.set_failure(answered.error().message());
  endpoint.set_answer_ns((SystemClock().Now() - asked).count());
  endpoint.set_version(status.version());
  endpoint.set_database_bytes(static_cast<std::uint64_t>(status.dbsize()));
  endpoint.set_has_leader(status.leader() != 0);
  *endpoint.mutable_alarms() = status.errors();
}

}  // namespace

EtcdStore::EtcdStore(Loop& loop, Mailbox& mailbox, const std::vector<std::string>& endpoints)
    : loop_(loop), mailbox_(mailbox) {
  for (const std::string& endpoint : endpoints) {
    channels_.push_back(Dial(endpoint));
    addresses_.emplace_back(endpoint);
  }
  for (int i = 0; i < kThreads; ++i) threads_.emplace_back([this] { Work(); });
}

EtcdStore::~EtcdStore() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void EtcdStore::Inspect(v1::Inspection& inspection) const {
  std::vector<std::jthread> askers;
  for (std::size_t i = 0; i < channels_.size(); ++i) {
    v1::EtcdEndpoint& endpoint = *inspection.add_etcd();
    const std::string& given = addresses_[i];
    endpoint.set_address(given.substr(given.starts_with(kTlsScheme) ? kTlsScheme.size() : 0));
    askers.emplace_back(InspectEndpoint, std::ref(*channels_[i]), std::ref(endpoint));
  }
}

void EtcdStore::Work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !calls_.empty(); });
    if (stopping_) return;
    const std::function<void()> call = std::move(calls_.front());
    calls_.pop_front();
    lock.unlock();
    call();
  }
}

Status EtcdStore::CallSomeEndpoint(const char* method, const RpcMessage& request,
                                   RpcMessage& response, Duration limit) {
  std::size_t index = current_;
  if (!IsLocal(addresses_[index]) && OwnCredential() == nullptr) {
    return Error(ErrorCode::kUnavailable,
                 "etcd at " + addresses_[index] +
                     " takes a credential; run 'ark cluster init' or 'ark node join' first");
  }
  const Status outcome = channels_[index]->Call(method, request, response, limit);
  if (OutcomeUnknown(outcome))
    current_.compare_exchange_strong(index, (index + 1) % channels_.size());
  // Another member will answer, once they have a leader: callers should wait, as for a slow one.
  if (outcome.Is(ErrorCode::kUnavailable) && channels_.size() > 1) {
    return Error(ErrorCode::kTimedOut, outcome.error().message()).While("calling etcd");
  }
  if (!outcome) return outcome.error().While("calling etcd");
  return {};
}

template <typename Response, typename Request>
Task<Result<Response>> EtcdStore::Call(const char* method, Request request, Duration limit) {
  // Shared with the thread, as this task may be destroyed first.
  struct Exchange {
    Request request;
    Response response{};
    std::optional<Status> outcome{};
  };
  const auto exchange = std::make_shared<Exchange>(Exchange{std::move(request)});
  const auto done = std::make_shared<WaitQueue>(loop_);
  {
    const std::lock_guard lock(mutex_);
    if (calls_.size() >= kQueuedCallsMax) co_return Error(ErrorCode::kTimedOut, "etcd is too slow");
    calls_.emplace_back([this, method, limit, exchange, waiter = std::weak_ptr(done)] {
      if (waiter.expired()) return;
      const Status outcome = CallSomeEndpoint(method, exchange->request, exchange->response, limit);
      mailbox_.Post([exchange, waiter, outcome] {
        exchange->outcome = outcome;
        if (const auto queue = waiter.lock()) queue->WakeAll();
      });
    });
  }
  changed_.notify_one();
  co_await done->Wait();
  ARK_CO_TRY(*exchange->outcome);
  co_return std::move(exchange->response);
}

Task<Result<std::vector<KeyValueStore::Entry>>> EtcdStore::List(std::string prefix) {
  const Duration limit = prefix.ends_with('/') ? kBulkLimit : kQuickLimit;
  pb::RangeRequest request;
  request.set_key(prefix);
  ++prefix.back();
  request.set_range_end(prefix);
  ARK_CO_ASSIGN(const auto response,
                co_await Call<pb::RangeResponse>("/etcdserverpb.KV/Range", request, limit));
  std::vector<Entry> entries;
  for (const pb::KeyValue& found : response.kvs()) {
    entries.push_back({found.key(), found.value(), found.mod_revision()});
  }
  co_return entries;
}

Task<Result<KeyValueStore::Revision>> EtcdStore::Commit(Transaction transaction) {
  pb::TxnRequest request;
  for (const Guard& guard : transaction.guards) {
    pb::Compare& compare = *request.add_compare();
    compare.set_target(pb::Compare::MOD);
    compare.set_key(guard.key);
    compare.set_mod_revision(guard.modified);
  }
  for (Write& write : transaction.writes) {
    if (write.value.empty()) {
      request.add_success()->mutable_request_delete_range()->set_key(write.key);
      continue;
    }
    pb::PutRequest& put = *request.add_success()->mutable_request_put();
    put.set_key(write.key);
    put.set_value(std::move(write.value));
    put.set_lease(write.lease);
  }
  ARK_CO_ASSIGN(const auto response,
                co_await Call<pb::TxnResponse>("/etcdserverpb.KV/Txn", request, kCommitLimit));
  if (!response.succeeded()) co_return Error(ErrorCode::kStale, "another manager was quicker");
  co_return response.header().revision();
}

Task<Result<KeyValueStore::Lease>> EtcdStore::GrantLease(Duration lifetime) {
  pb::LeaseGrantRequest request;
  request.set_ttl(std::chrono::ceil<std::chrono::seconds>(lifetime).count());
  ARK_CO_ASSIGN(const auto response, co_await Call<pb::LeaseGrantResponse>(
                                         "/etcdserverpb.Lease/LeaseGrant", request, kCommitLimit));
  co_return response.id();
}

Task<Status> EtcdStore::RenewLease(Lease lease) {
  pb::LeaseKeepAliveRequest request;
  request.set_id(lease);
  // A streaming method, but a stream of one message is a unary call on the wire.
  ARK_CO_ASSIGN(const auto response,
                co_await Call<pb::LeaseKeepAliveResponse>("/etcdserverpb.Lease/LeaseKeepAlive",
                                                          request, kQuickLimit));
  if (response.ttl() <= 0) co_return Error(ErrorCode::kNotFound, "its lease in etcd expired");
  co_return Status();
}

Task<Status> EtcdStore::Compact(Revision revision) {
  pb::CompactionRequest request;
  request.set_revision(revision);
  ARK_CO_TRY(
      co_await Call<pb::CompactionResponse>("/etcdserverpb.KV/Compact", request, kBulkLimit));
  co_return Status();
}

}  // namespace ark
