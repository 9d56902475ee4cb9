#include "ark-store/service.h"

#include <fmt/core.h>
#include <sodium.h>

#include <algorithm>
#include <array>
#include <bit>

#include "ark-store/keeps.h"
#include "base/codec.h"
#include "base/text/quantities.h"
#include "proto/control/access_client.h"
#include "proto/control/credential.h"
#include "proto/control/manager_client.h"
#include "proto/history/batch.h"
#include "proto/history/cluster_history.h"
#include "proto/history/messages.h"
#include "proto/history/removals.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

constexpr int kRequestBytesMax = 64 << 20;
// A caller may have heard of a new volume before this store has.
constexpr Duration kCatalogLimit = 1s;
// Or of a change. This is less than callers wait for a store that the manager calls down.
constexpr Duration kChangeLimit = 150ms;
constexpr Duration kManagerLimit = 1s;
// Writers that a store may have missed, and takes on trust while no manager answers. A false epoch
// shuts out the real writers until they have passed it, so this is small.
constexpr std::uint64_t kUnseenEpochsMax = 16;
constexpr std::size_t kAppendRecordsMax = kMiB;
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

// Any hypervisor may remove such a pin, and so must not choose the id that goes with it.
std::uint64_t IdOfParentPin(const std::string& pin) {
  std::array<unsigned char, crypto_generichash_BYTES_MIN> digest{};
  crypto_generichash(digest.data(), digest.size(),
                     reinterpret_cast<const unsigned char*>(pin.data()), pin.size(), nullptr, 0);
  return std::bit_cast<std::array<std::uint64_t, 2>>(digest)[0] | kGuardedIdBit;
}

struct AppendOutline {
  WriterEpoch epoch{};  // The highest.
  bool changes = false;
};

Result<AppendOutline> OutlineOf(std::span<const std::string> batches) {
  AppendOutline outline;
  std::size_t records = 0;
  for (const std::string& bytes : batches) {
    ARK_ASSIGN(const Batch batch, ParseBatch(AsBytes(bytes)));
    records += 1 + batch.records.size() + batch.pieces.size();
    if (records > kAppendRecordsMax) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("an append has at most {} records and pieces", kAppendRecordsMax));
    }
    outline.changes = outline.changes || !batch.resume.empty();
    for (const Record& record : batch.records) {
      outline.epoch = std::max(outline.epoch, record.stamp.epoch);
      if (record.kind != RecordKind::kTick && record.kind != RecordKind::kMark)
        outline.changes = true;
    }
  }
  return outline;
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
  server_->AddUnary<spb::OpenRequest>(store_rpc::kOpen, kFeeders,
                                      [this](const spb::OpenRequest& request, RpcCall& call) {
                                        return Open(request, call.caller());
                                      });
  server_->AddStream(store_rpc::kAppend, kFeeders, [this](RpcCall& call) { return Append(call); });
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

void StoreService::Join(ClusterId cluster, std::uint32_t id, ManagerClient& manager) {
  const std::scoped_lock lock(mutex_);
  cluster_ = cluster;
  id_ = id;
  manager_ = &manager;
}

void StoreService::Learn(const v1::Catalog& catalog) {
  const std::scoped_lock lock(mutex_);
  needed_pins_.clear();
  for (const v1::VolumeRecord& volume : catalog.volumes()) {
    KnownVolume& known = volumes_[volume.id()];
    if (known.facts.revision != volume.revision()) {
      known = {FactsOf(volume, ClusterId(catalog.cluster()), {}), volume.holder().agent()};
      for (int lane = 0; lane < volume.lanes_size(); ++lane) {
        if (std::ranges::count(volume.lanes(lane).stores(), id_) == 0) continue;
        known.lanes.insert(static_cast<std::uint32_t>(lane));
      }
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

bool StoreService::Correct(spb::Facts& facts) {
  const std::scoped_lock lock(mutex_);
  const auto known = volumes_.find(facts.volume());
  if (known == volumes_.end() || known->second.facts.cluster.value != facts.cluster()) {
    // A history that exists takes nothing from these but the time.
    facts.set_revision(0);
    facts.clear_removed();
    facts.clear_policy();
    return revision_ == 0 && CheckCluster(ClusterId(facts.cluster())).has_value();
  }
  spb::Facts own = ToMessage(known->second.facts);
  // The caller's word that nobody has written since, which frees nothing.
  if (own.writer_epoch() == facts.writer_epoch()) own.set_as_of(facts.as_of());
  facts = std::move(own);
  return true;
}

// Ports get reused, and the histories of an earlier cluster have no writers.
Status StoreService::CheckCluster(ClusterId cluster) const {
  if (const ClusterId own = cluster_; own.value == 0 || own == cluster) return {};
  return Error(ErrorCode::kUnavailable, "this store belongs to another cluster");
}

Result<spb::Position> StoreService::Open(spb::OpenRequest request, const Identity& caller) {
  const HistoryKey key = KeyOf(request.facts(), request.lane());
  ARK_TRY(CheckCluster(key.cluster));
  if (!caller.Is(Role::kAdministrator)) {
    // An empty append changes nothing.
    const bool is_new = store_.Append(key, 0, {}).Is(ErrorCode::kNotFound);
    AwaitRevision(request.facts().revision(), is_new ? kCatalogLimit : kChangeLimit);
    if (is_new) {
      // Readers believe every copy, so only the manager says where there is one.
      const std::scoped_lock lock(mutex_);
      const auto known = volumes_.find(key.volume.value);
      if (known == volumes_.end() || known->second.facts.cluster != key.cluster ||
          !known->second.lanes.contains(key.lane)) {
        return Error(ErrorCode::kBehind, "the manager has not given this store that history");
      }
    }
    if (!Correct(*request.mutable_facts())) request.mutable_facts()->clear_as_of();
  }
  ARK_ASSIGN(const auto position, store_.Open(FromMessage(request.facts()), request.lane()));
  return ToMessage(position);
}

Status StoreService::CheckWriter(const HistoryKey& key, std::uint64_t serial, WriterEpoch epoch,
                                 bool changes, const Identity& caller) {
  ARK_TRY(CheckCluster(key.cluster));
  const auto judge = [&](WriterEpoch newest, const std::string& holder) -> Status {
    if (epoch > newest) {
      return Error(ErrorCode::kBehind,
                   fmt::format("this store knows of no writer with epoch {}", epoch.value));
    }
    if (epoch < newest || !changes || holder.empty() || holder == caller.name) return {};
    return Error(ErrorCode::kDenied,
                 fmt::format("permission denied: node '{}' writes that volume, and not '{}'",
                             holder, caller.name));
  };
  std::unique_lock lock(mutex_);
  if (const auto known = volumes_.find(key.volume.value);
      known != volumes_.end() && epoch <= known->second.facts.writer_epoch) {
    return judge(known->second.facts.writer_epoch, known->second.holder);
  }
  lock.unlock();
  // So a writer that has begun here never waits for a manager again.
  ARK_ASSIGN(const StreamPosition at, store_.Append(key, serial, {}));
  if (epoch <= at.head.epoch) return {};

  if (ManagerClient* manager = manager_) {
    v1::GetVolumeRequest request;
    request.set_id(key.volume.value);
    request.set_include_removed(true);
    const auto found = manager->Call(manager_rpc::kGetVolume, request, kManagerLimit);
    if (found.Is(ErrorCode::kNotFound)) return found.error();
    if (found) {
      return judge(WriterEpoch(found->volume().writer_epoch()), found->volume().holder().agent());
    }
  }
  // Counted from the manager's last word and not from the head, which the caller moves.
  ARK_ASSIGN(const spb::QueryReply all, store_.Query({}));
  for (const spb::History& history : all.histories()) {
    if (KeyOf(history.facts(), history.lane()) != key) continue;
    return judge(WriterEpoch(history.facts().writer_epoch() + kUnseenEpochsMax), {});
  }
  return Error(ErrorCode::kNotFound, "the history has expired");
}

Status StoreService::Append(RpcCall& call) {
  spb::AppendRequest request;
  if (!call.Read(request)) return Error(ErrorCode::kInvalid, "the request is malformed");
  const HistoryKey key = FromMessage(request.key());
  std::vector<std::string> batches;
  for (std::string& batch : *request.mutable_batches()) batches.push_back(std::move(batch));
  if (!call.caller().Is(Role::kAdministrator)) {
    ARK_ASSIGN(const AppendOutline outline, OutlineOf(batches));
    ARK_TRY(CheckWriter(key, request.serial(), outline.epoch, outline.changes, call.caller()));
  }
  ARK_ASSIGN(const auto position, store_.Append(key, request.serial(), batches));
  call.Write(ToMessage(position));
  return {};
}

Result<spb::QueryReply> StoreService::Query(spb::QueryRequest request, RpcCall& call) {
  if (request.facts().empty()) return store_.Query(request);
  const spb::Facts first = request.facts(0);
  const bool trusted = call.caller().Is(Role::kAdministrator);
  if (!trusted) {
    AwaitRevision(first.revision(), kChangeLimit);
  } else if (first.removed() != 0) {
    const std::scoped_lock lock(mutex_);
    const auto known = volumes_.find(first.volume());
    if (known != volumes_.end() && known->second.facts.policy != first.policy()) {
      call.Audit(fmt::format("set the policy of the removed volume '{}' to {}", first.name(),
                             first.policy()));
    }
  }
  const auto ask = [&] {
    if (!trusted) {
      // Each may be waited for, and no client sends more than one.
      request.clear_facts();
      if (spb::Facts facts = first; Correct(facts)) *request.add_facts() = std::move(facts);
    }
    return store_.Query(request);
  };
  ARK_ASSIGN(spb::QueryReply reply, ask());
  if (std::ranges::any_of(reply.histories(), [&](const spb::History& history) {
        return KeyOf(history.facts(), 0) == KeyOf(first, 0);
      })) {
    return reply;
  }
  AwaitRevision(first.revision(), kCatalogLimit);
  return ask();
}

// `name` is the volume's, or empty if that is unknown.
Status StoreService::CheckNewSnapshot(const spb::KeepRequest& request, const std::string& name) {
  const spb::Pin& wanted = request.add_snapshot();
  if ((wanted.id() & kGuardedIdBit) != 0 && !IsParentPin(wanted.snapshot())) {
    return Error(ErrorCode::kInvalid, "ids with the highest bit set are not for snapshots");
  }
  // It would hide the snapshot of a volume that had the name before. A pin is looked for by itself.
  spb::QueryRequest query;
  if (!IsParentPin(wanted.snapshot())) query.set_name(name);
  ARK_ASSIGN(const spb::QueryReply reply, store_.Query(query));
  const HistoryKey volume{ClusterId(request.key().cluster()), VolumeId(request.key().volume())};
  const auto is_own = [&](const spb::History& one) { return KeyOf(one.facts(), 0) == volume; };
  const auto own = std::ranges::find_if(reply.histories(), is_own);
  if (own == reply.histories().end()) return {};
  for (const spb::History& other : reply.histories()) {
    if (is_own(other) || wanted.snapshot().empty() ||
        (other.facts().name() != own->facts().name() && !IsParentPin(wanted.snapshot())) ||
        std::ranges::count(other.pins(), wanted.snapshot(), &spb::Pin::snapshot) == 0) {
      continue;
    }
    return Error(
        ErrorCode::kExists,
        fmt::format("another volume named '{}' has a snapshot of that name", other.facts().name()));
  }
  return {};
}

Status StoreService::Keep(spb::KeepRequest request, RpcCall& call) {
  const Identity& caller = call.caller();
  std::unique_lock lock(mutex_);
  const auto known = volumes_.find(request.key().volume());
  const std::string volume = known == volumes_.end()
                                 ? fmt::format("volume {:x}", request.key().volume())
                                 : fmt::format("volume '{}'", known->second.facts.name);
  const bool ours =
      known != volumes_.end() && known->second.facts.cluster.value == request.key().cluster();
  const std::string name = ours ? known->second.facts.name : "";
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
  if (IsParentPin(request.add_snapshot().snapshot())) {
    request.mutable_add_snapshot()->set_id(IdOfParentPin(request.add_snapshot().snapshot()));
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
  EraseIf(request.mutable_removed(), [](std::uint64_t id) { return (id & kGuardedIdBit) != 0; });
  store_.DropHoldIds(request);
  if (request.has_add_snapshot()) ARK_TRY(CheckNewSnapshot(request, name));
  return store_.Keep(request);
}

}  // namespace ark
