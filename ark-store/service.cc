#include "ark-store/service.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "proto/control/access_client.h"
#include "proto/control/credential.h"
#include "proto/history/cluster_history.h"
#include "proto/history/messages.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

constexpr int kRequestBytesMax = 64 << 20;
// A caller may have heard of a new volume before this store has.
constexpr Duration kCatalogLimit = 1s;
// Or of a change. This is less than callers wait for a store that the manager calls down.
constexpr Duration kChangeLimit = 150ms;
constexpr Duration kTrustMax = std::chrono::days(7);
constexpr Role kFeeders = Role::kHypervisor | Role::kAdministrator;

class DoubtedPeer final : public StoreApi {
 public:
  DoubtedPeer(const std::string& address, std::function<bool(const HistoryKey&)> guarded)
      : peer_(ConnectStore(address)), guarded_(std::move(guarded)) {}

  Result<StreamPosition> Open(const VolumeFacts& facts, std::uint32_t lane) override {
    return peer_->Open(facts, lane);
  }
  Result<StreamPosition> Append(const HistoryKey& key, std::uint64_t serial,
                                std::span<const std::string> batches) override {
    return peer_->Append(key, serial, batches);
  }
  Result<spb::QueryReply> Query(const spb::QueryRequest& request) override {
    return peer_->Query(request);
  }
  Status Keep(const spb::KeepRequest& request) override { return peer_->Keep(request); }
  Result<spb::VerifyReply> Verify(const spb::VerifyRequest& request) override {
    return peer_->Verify(request);
  }
  Result<spb::DiffReply> Diff(const spb::DiffRequest& request) override {
    return peer_->Diff(request);
  }
  // Bytes at a stamp mend only a damaged piece, and only if they give it its old checksum.
  Result<spb::FetchReply> Fetch(const spb::FetchRequest& request) override {
    if (request.has_stamp() || !guarded_(FromMessage(request.key()))) return peer_->Fetch(request);
    return Error(ErrorCode::kDenied,
                 "it is locked, so a copy replaces it only after this store's administrator has "
                 "run 'ark store trust-peers'");
  }

 private:
  const std::shared_ptr<StoreApi> peer_;
  const std::function<bool(const HistoryKey&)> guarded_;
};

Status Append(Store& store, RpcCall& call) {
  spb::AppendRequest request;
  if (!call.Read(request)) return Error(ErrorCode::kInvalid, "the request is malformed");
  std::vector<std::string> batches;
  for (std::string& batch : *request.mutable_batches()) batches.push_back(std::move(batch));
  ARK_ASSIGN(const auto position,
             store.Append(FromMessage(request.key()), request.serial(), batches));
  call.Write(ToMessage(position));
  return {};
}

Error Refusal(const Identity& caller, std::string_view what, std::string_view roles) {
  return {ErrorCode::kDenied,
          fmt::format("permission denied: '{}' has the role {}, and {} takes {}", caller.name,
                      NameOf(caller.role, " and "), what, roles)};
}

}  // namespace

Result<std::string> StoreService::Start(const std::string& address) {
  const std::string path = folder_ + "/" + kAdministratorFile;
  Result<std::string> administrator = ReadSmallFile(path);
  has_administrator_ = !administrator.Is(ErrorCode::kNotFound);
  if (has_administrator_) {
    ARK_TRY(administrator);
    const Result<Identity> identity = ReadIdentity(*administrator);
    if (!identity || identity->role != Role::kStoreAdministrator ||
        administrator->find("-----BEGIN") != administrator->rfind("-----BEGIN")) {
      return Error(ErrorCode::kInvalid,
                   path + " is not the .crt file that 'ark store new-admin' wrote");
    }
  }
  server_ = RpcServer::Create(
      {.request_bytes_max = kRequestBytesMax, .store_administrator = administrator.value_or("")});
  server_->AddUnary<spb::OpenRequest>(
      store_rpc::kOpen, kFeeders,
      [this](spb::OpenRequest request, RpcCall& call) -> Result<spb::Position> {
        // Ports get reused.
        if (const ClusterId own = cluster_;
            own.value != 0 && own.value != request.facts().cluster()) {
          return Error(ErrorCode::kUnavailable, "this store belongs to another cluster");
        }
        Correct(*request.mutable_facts(), call.caller());
        ARK_ASSIGN(const auto position, store_.Open(FromMessage(request.facts()), request.lane()));
        return ToMessage(position);
      });
  server_->AddStream(store_rpc::kAppend, kFeeders,
                     [this](RpcCall& call) { return Append(store_, call); });
  server_->AddUnary<spb::QueryRequest>(
      store_rpc::kQuery, Role::kAnyMember | Role::kStoreAdministrator,
      [this](const spb::QueryRequest& request, RpcCall& call) { return Query(request, call); });
  server_->AddUnary<spb::KeepRequest>(
      store_rpc::kKeep, kFeeders,
      [this](const spb::KeepRequest& request, RpcCall& call) -> Result<spb::Done> {
        ARK_TRY(Keep(request, call));
        return spb::Done();
      });
  server_->AddUnary<spb::VerifyRequest>(
      store_rpc::kVerify, Role::kAdministrator,
      [this](const spb::VerifyRequest& request) { return store_.Verify(request); });
  server_->AddUnary<spb::DiffRequest>(
      store_rpc::kDiff, Role::kAnyMember,
      [this](const spb::DiffRequest& request) { return store_.Diff(request); });
  server_->AddUnary<spb::FetchRequest>(
      store_rpc::kFetch, Role::kStorage,
      [this](const spb::FetchRequest& request) { return store_.Fetch(request); });
  AddAdministration();
  return server_->Start(address);
}

void StoreService::AddAdministration() {
  server_->AddUnary<apb::ShortenLockRequest>(
      access_rpc::kShortenLock.path, Role::kStoreAdministrator,
      [this](const apb::ShortenLockRequest& request,
             RpcCall& call) -> Result<apb::ShortenLockReply> {
        const Duration lock = std::max(Duration(request.lock_ns()), Duration());
        call.Audit(fmt::format("shorten the lock of volume '{}' to {}", request.name(),
                               FormatDuration(lock)));
        ARK_ASSIGN(const std::uint32_t histories, store_.ShortenLock(request.name(), lock));
        apb::ShortenLockReply reply;
        reply.set_histories(histories);
        return reply;
      });
  server_->AddUnary<apb::TrustPeersRequest>(
      access_rpc::kTrustPeers.path, Role::kStoreAdministrator,
      [this](const apb::TrustPeersRequest& request, RpcCall& call) -> Result<apb::TrustPeersReply> {
        const Duration time(request.time_ns());
        if (time < Duration() || time > kTrustMax) {
          return Error(ErrorCode::kInvalid, "peers can be trusted for at most 7d");
        }
        call.Audit(fmt::format("trust the other stores for {}", FormatDuration(time)));
        peers_trusted_until_ = SystemClock().Now() + time;
        return apb::TrustPeersReply();
      });
}

void StoreService::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  server_.reset();
}

void StoreService::Learn(const v1::Catalog& catalog) {
  const std::scoped_lock lock(mutex_);
  needed_pins_.clear();
  for (const v1::VolumeRecord& volume : catalog.volumes()) {
    VolumeFacts& facts = volumes_[volume.id()];
    if (facts.revision != volume.revision()) {
      facts = FactsOf(volume, ClusterId(catalog.cluster()), {});
    }
    if (volume.has_parent() && !volume.parent().filled() && volume.removed_ns() == 0) {
      needed_pins_.insert(volume.parent().pin());
    }
  }
  revision_ = catalog.revision();
  changed_.notify_all();
}

std::shared_ptr<StoreApi> StoreService::Connect(const std::string& address) {
  return std::make_shared<DoubtedPeer>(address, [this](const HistoryKey& key) {
    return has_administrator_ && SystemClock().Now() >= peers_trusted_until_.load() &&
           store_.IsLocked(key);
  });
}

void StoreService::AwaitRevision(std::uint64_t revision, Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return stopping_ || revision_ >= revision; });
}

void StoreService::Correct(spb::Facts& facts, const Identity& caller) {
  if (caller.Is(Role::kAdministrator)) return;
  AwaitRevision(facts.revision(), kChangeLimit);
  const std::scoped_lock lock(mutex_);
  const auto known = volumes_.find(facts.volume());
  if (known == volumes_.end() || known->second.cluster.value != facts.cluster()) {
    // A history that exists ignores these, and a new one takes the manager's when they come.
    facts.set_revision(0);
    facts.clear_removed();
    facts.clear_policy();
    return;
  }
  spb::Facts own = ToMessage(known->second);
  // The caller's word that nobody has written since, which frees nothing.
  if (own.writer_epoch() == facts.writer_epoch()) own.set_as_of(facts.as_of());
  facts = std::move(own);
}

Result<spb::QueryReply> StoreService::Query(spb::QueryRequest request, RpcCall& call) {
  if (request.facts().empty()) return store_.Query(request);
  const spb::Facts first = request.facts(0);
  if (!call.caller().Is(Role::kAdministrator)) {
    // Each may be waited for, and no client sends more.
    request.mutable_facts()->DeleteSubrange(1, request.facts_size() - 1);
    Correct(*request.mutable_facts(0), call.caller());
  } else if (first.removed() != 0) {
    const std::scoped_lock lock(mutex_);
    const auto known = volumes_.find(first.volume());
    if (known != volumes_.end() && known->second.policy != first.policy()) {
      call.Audit(fmt::format("set the policy of the removed volume '{}' to {}", first.name(),
                             first.policy()));
    }
  }
  ARK_ASSIGN(spb::QueryReply reply, store_.Query(request));
  if (std::ranges::any_of(reply.histories(), [&](const spb::History& history) {
        return KeyOf(history.facts(), 0) == KeyOf(first, 0);
      })) {
    return reply;
  }
  AwaitRevision(first.revision(), kCatalogLimit);
  return store_.Query(request);
}

Status StoreService::Keep(spb::KeepRequest request, RpcCall& call) {
  const Identity& caller = call.caller();
  std::unique_lock lock(mutex_);
  const auto known = volumes_.find(request.key().volume());
  const std::string volume = known == volumes_.end()
                                 ? fmt::format("volume {:x}", request.key().volume())
                                 : fmt::format("volume '{}'", known->second.name);
  // Agents release the pins of restores. Without a catalog, any may still be needed.
  const bool routine = request.has_remove_snapshot() && IsParentPin(request.remove_snapshot());
  const bool needed = routine && !changed_.wait_for(lock, kCatalogLimit, [&] {
    return revision_ != 0 && !needed_pins_.contains(request.remove_snapshot());
  });
  lock.unlock();

  const bool only_ids = request.change_case() == spb::KeepRequest::CHANGE_NOT_SET;
  if (request.has_release_hold()) {
    call.Audit(fmt::format("release the hold '{}' of {}", request.release_hold(), volume));
  } else if (request.has_add_hold()) {
    call.Audit(fmt::format("set the hold '{}' of {}", request.add_hold().tag(), volume));
  } else if (request.has_remove_snapshot() && !routine) {
    call.Audit(fmt::format("remove the snapshot '{}' of {}", request.remove_snapshot(), volume));
  } else if (!request.removed().empty()) {
    call.Audit(
        fmt::format("remove {} snapshots or holds of {} by id", request.removed_size(), volume));
  }
  if (caller.Is(Role::kAdministrator)) return store_.Keep(request);
  if (request.has_add_hold() || request.has_release_hold()) {
    return Refusal(caller, "changing a hold", "administrator");
  }
  if (needed) return Error(ErrorCode::kBehind, "a restore may still need that point");
  if (!caller.Is(Role::kSnapshotRemover) &&
      (only_ids || (request.has_remove_snapshot() && !routine))) {
    return Refusal(caller, "removing a snapshot", "administrator or snapshot-remover");
  }
  // An id may be a hold's. The stores tell each other of removals anyway.
  if (!caller.Is(Role::kSnapshotRemover)) request.clear_removed();
  store_.DropHoldIds(request);
  return store_.Keep(request);
}

}  // namespace ark
