#include "manager/daemon/authority.h"

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "base/text/names.h"
#include "manager/daemon/on_loop.h"
#include "manager/records.h"
#include "proto/control/access_client.h"
#include "proto/control/enrolment.h"

namespace ark {
namespace {

using Action = apb::ChangeRequest;

constexpr Duration kPollInterval = 1s;
constexpr Duration kWaitMax = 60s;
constexpr int kAttemptsMax = 5;
constexpr std::size_t kRecordsMax = 20'000;
constexpr std::size_t kRecordBytesMax = 2048;
constexpr int kRevocationsMax = 10'000;
constexpr int kKeysMax = 16;
// Allows for clocks that are behind, and leaves an operator time to see what expired.
constexpr Duration kRememberedFor = std::chrono::days(30);
constexpr Role kRenewers = Role::kAnyMember | Role::kEtcd;

std::int64_t NowNs() { return SystemClock().WallNow().time_since_epoch().count(); }
bool Forgettable(std::int64_t expires_ns) {
  return Duration(NowNs() - expires_ns) > kRememberedFor;
}
std::int64_t ExpiryOf(const Identity& caller) { return caller.expires.time_since_epoch().count(); }

Error Revoked(const Identity& caller) {
  return {ErrorCode::kDenied, fmt::format("the credential of '{}' has been revoked", caller.name)};
}

Status CheckRecord(const apb::Record& record) {
  ARK_TRY(CheckName(record.name(), "holder"));
  const Duration period(record.renew_every_ns());
  if (record.ByteSizeLong() > kRecordBytesMax || period > kLifetimeMax / kRenewalsPerLifetime ||
      (period != Duration() && period < 1s)) {
    return Error(ErrorCode::kInvalid, "the credential's addresses or renewal are out of bounds");
  }
  return {};
}

Status ChangeKeys(const apb::ChangeRequest& request, apb::Standing& standing) {
  auto& keys = *standing.mutable_keys();
  const auto key = std::ranges::find(keys, request.key());
  if (request.action() == Action::ADD_KEY) {
    if (key != keys.end()) return {};
    // Those that an interrupted rotation added, and never used, make room.
    if (keys.size() >= kKeysMax && *keys.rbegin() != standing.signing_key()) keys.RemoveLast();
    if (keys.size() >= kKeysMax) return Error(ErrorCode::kNoSpace, "too many data keys are in use");
    keys.Add(request.key());
    return {};
  }
  const bool retire = request.action() == Action::RETIRE_KEYS;
  if (key == keys.end() || (retire && standing.signing_key() != request.key())) {
    return Error(ErrorCode::kBusy, "somebody else is replacing the data key too");
  }
  standing.set_signing_key(request.key());
  if (retire) keys.erase(keys.begin(), key);
  return {};
}

}  // namespace

Authority::Authority(Mailbox& mailbox, KeyValueStore& store, RpcServer& server, bool alone)
    : mailbox_(mailbox), store_(store) {
  const auto own = OwnCredential();
  // Another authority's records, as after the loss of a folder's credentials, mean nothing here.
  if (own) prefix_ = "/ark/access/" + Fingerprint(own->authority).value_or("").substr(0, 16) + "/";
  const auto add = [&]<typename Request, typename Response>(Method<Request, Response> method,
                                                            Role callers, auto member) {
    server.AddUnary<Request>(method.path, callers,
                             [this, member](const Request& request, RpcCall& call) {
                               const std::scoped_lock lock(mutex_);
                               for (int attempt = 1;; ++attempt) {
                                 if (const Status loaded = LoadStanding(); !loaded) {
                                   return Result<Response>(loaded.error());
                                 }
                                 Result<Response> response = (this->*member)(request, call);
                                 if (!response.Is(ErrorCode::kStale) || attempt == kAttemptsMax)
                                   return response;
                               }
                             });
  };
  add(access_rpc::kRefresh, kRenewers, &Authority::Refresh);
  add(access_rpc::kJoin, Role::kJoiner, &Authority::Join);
  add(access_rpc::kIssue, Role::kAdministrator, &Authority::Issue);
  add(access_rpc::kList, Role::kAnyMember, &Authority::List);
  add(access_rpc::kChange, Role::kAdministrator, &Authority::Change);
  server.AddUnary<apb::WatchRequest>(
      access_rpc::kWatch.path, kRenewers,
      [this](const apb::WatchRequest& request, RpcCall& call) { return Watch(request, call); });
  if (alone || !own) return;
  std::thread([this] {
    for (;;) {
      std::this_thread::sleep_for(kPollInterval);
      const std::scoped_lock lock(mutex_);
      (void)LoadStanding();
    }
  }).detach();
}

std::string Authority::KeyOf(std::uint64_t serial) const {
  return fmt::format("{}holders/{:016x}", prefix_, serial);
}

Result<std::vector<KeyValueStore::Entry>> Authority::Read(const std::string& prefix) {
  return OnLoop<Result<std::vector<KeyValueStore::Entry>>>(mailbox_, tasks_,
                                                           [&] { return store_.List(prefix); });
}

Status Authority::LoadStanding() {
  const auto own = OwnCredential();
  if (own == nullptr) {
    return Error(ErrorCode::kUnsupported, "this cluster runs without credentials, on loopback");
  }
  const std::uint64_t before = standing_.revision();
  reachable_ = [&]() -> Status {
    ARK_ASSIGN(const auto found, Read(prefix_ + "standing"));
    const KeyValueStore::Revision modified = found.empty() ? 0 : found[0].modified;
    if (modified != standing_modified_ || modified == 0) {
      apb::Standing stored;
      if (modified != 0) ARK_TRY(DecodeValue(found[0].key, found[0].value, stored));
      ARK_TRY(LoadRecords());
      standing_ = stored;
      standing_modified_ = modified;
    }
    if (standing_.revision() >= own->revision()) return {};
    // A new etcd, or an old snapshot of one, must not bring revoked credentials back.
    Edit edit{own->body.standing()};
    for (const apb::Record& founder : own->body.founders()) {
      if (!records_.contains(founder.serial())) edit.records.push_back(founder);
    }
    return Commit(edit);
  }();
  // So that callers try another manager.
  if (!reachable_) reachable_ = Error(ErrorCode::kUnavailable, reachable_.error().message());
  if (!reachable_ || standing_.revision() != before) changed_.notify_all();
  return reachable_;
}

Status Authority::LoadRecords(std::uint64_t serial) {
  ARK_ASSIGN(const auto entries, Read(serial == 0 ? prefix_ + "holders/" : KeyOf(serial)));
  if (serial == 0) records_.clear();
  records_.erase(serial);
  for (const KeyValueStore::Entry& entry : entries) {
    apb::Record record;
    ARK_TRY(DecodeValue(entry.key, entry.value, record));
    records_[record.serial()] = {record, entry.modified};
  }
  return {};
}

Status Authority::Commit(const Edit& edit) {
  KeyValueStore::Transaction transaction{.guards = {{prefix_ + "standing", standing_modified_}}};
  if (edit.standing)
    transaction.writes.push_back({prefix_ + "standing", EncodeValue(*edit.standing)});
  for (const apb::Record& record : edit.records) {
    const auto old = records_.find(record.serial());
    const std::string key = KeyOf(record.serial());
    transaction.guards.push_back({key, old == records_.end() ? 0 : old->second.modified});
    transaction.writes.push_back({key, EncodeValue(record)});
  }
  for (const std::uint64_t serial : edit.forgotten) transaction.writes.push_back({KeyOf(serial)});
  ARK_ASSIGN(const KeyValueStore::Revision revision,
             OnLoop<Result<KeyValueStore::Revision>>(mailbox_, tasks_,
                                                     [&] { return store_.Commit(transaction); }));
  for (const apb::Record& record : edit.records) records_[record.serial()] = {record, revision};
  for (const std::uint64_t serial : edit.forgotten) records_.erase(serial);
  if (!edit.standing) return {};
  standing_ = *edit.standing;
  standing_modified_ = revision;
  changed_.notify_all();
  return {};
}

Status Authority::Certify(const apb::Record& record, const std::string& public_key,
                          apb::Issued& into) const {
  ARK_ASSIGN(const Credential credential,
             IssueCredential(*OwnCredential(), standing_, record, public_key));
  into.add_credentials(EncodeCredential(credential));
  return {};
}

Status Authority::Acknowledge(const Identity& caller, std::uint64_t revision) {
  const auto behind = [&] {
    const auto found = records_.find(caller.serial);
    return found != records_.end() && (found->second.record.revision() < revision ||
                                       found->second.record.expires_ns() < ExpiryOf(caller));
  };
  if (!behind()) return {};
  ARK_TRY(LoadRecords(caller.serial));
  if (!behind()) return {};
  apb::Record record = records_[caller.serial].record;
  record.set_revision(std::max(record.revision(), revision));
  record.set_expires_ns(std::max(record.expires_ns(), ExpiryOf(caller)));
  return Commit({.records = {record}});
}

Result<apb::News> Authority::Watch(const apb::WatchRequest& request, RpcCall& call) {
  const Identity& caller = call.caller();
  std::unique_lock lock(mutex_);
  if (!reachable_ || request.revision() > standing_.revision()) ARK_TRY(LoadStanding());
  // The next call tries again.
  (void)Acknowledge(caller, std::min(request.revision(), standing_.revision()));
  const BootTime deadline =
      SystemClock().Now() + std::clamp(Duration(request.wait_ns()), Duration(), kWaitMax);
  for (;;) {
    ARK_TRY(reachable_);
    const auto found = records_.find(caller.serial);
    apb::News news;
    news.set_changed(found == records_.end() || standing_.revision() > request.revision());
    news.set_renew(found != records_.end() && RenewalDue(found->second.record, caller.expires));
    Duration left = deadline - SystemClock().Now();
    if (news.changed() || news.renew() || left <= Duration()) return news;
    if (const Duration period(found->second.record.renew_every_ns()); period > Duration()) {
      left = std::min(left, period / 2);
    }
    changed_.wait_for(lock, left);
  }
}

Result<apb::Issued> Authority::Refresh(const apb::RefreshRequest& request, RpcCall& call) {
  const Identity& caller = call.caller();
  if (std::ranges::count(standing_.revoked(), caller.serial, &apb::Revocation::serial) > 0) {
    return Revoked(caller);
  }
  ARK_TRY(LoadRecords(caller.serial));
  const bool known = records_.contains(caller.serial);
  apb::Record record = known ? records_[caller.serial].record : apb::Record();
  if (record.revoked()) return Revoked(caller);
  if (!known) {
    record.set_serial(caller.serial);
    record.set_name(caller.name);
    record.set_role(static_cast<std::uint32_t>(caller.role));
    record.set_expires_ns(ExpiryOf(caller));
    record.set_renew_every_ns(request.record().renew_every_ns());
    *record.mutable_managers() = request.record().managers();
    if (caller.Is(Role::kEtcd)) *record.mutable_addresses() = request.record().addresses();
    ARK_TRY(CheckRecord(record));
  }
  const bool renew = request.renew() && record.renew_every_ns() > 0;
  apb::Record issued = record;
  issued.set_expires_ns(renew ? NextExpiry(record) : ExpiryOf(caller));
  apb::Issued answer;
  ARK_TRY(Certify(issued, request.public_key(), answer));
  // First on record, so that a revocation is remembered for as long as this certificate lasts.
  if (!known || issued.expires_ns() > record.expires_ns()) ARK_TRY(Commit({.records = {issued}}));
  return answer;
}

Result<apb::Issued> Authority::Join(const apb::JoinRequest& request, RpcCall& call) {
  const Identity& caller = call.caller();
  call.Audit(fmt::format("join node '{}'", caller.name));
  ARK_TRY(LoadRecords(caller.serial));
  apb::Record token =
      records_.contains(caller.serial) ? records_[caller.serial].record : apb::Record();
  // An answer may have been lost.
  const bool again = token.used_by() != 0 && token.used_by() == request.request_id();
  if (token.grants() == 0 || token.revoked() || request.request_id() == 0 ||
      (token.used_by() != 0 && !again)) {
    return Error(ErrorCode::kDenied,
                 "the token has been used or revoked; make another with 'ark node token'");
  }
  Edit edit{.records = RecordsOfNode(token)};
  if (std::ssize(edit.records) != request.public_keys_size()) {
    return Error(ErrorCode::kInvalid, "each of the token's roles needs one key");
  }
  apb::Issued answer;
  for (int i = 0; i < request.public_keys_size(); ++i) {
    apb::Record& record = edit.records[i];
    if (again) {
      ARK_TRY(LoadRecords(token.children(i)));
      if (!records_.contains(token.children(i))) return Revoked(caller);
      record = records_[token.children(i)].record;
    } else {
      token.add_children(record.serial());
      // A node may never get a device or a store: see IsUnused.
      if (record.role() != static_cast<std::uint32_t>(Role::kStorage)) {
        record.set_revision(standing_.revision());
      }
    }
    if (record.revoked()) return Revoked(caller);
    ARK_TRY(Certify(record, request.public_keys(i), answer));
  }
  token.set_used_by(request.request_id());
  edit.records.push_back(token);
  if (!again) ARK_TRY(Commit(edit));
  return answer;
}

Result<apb::Issued> Authority::Issue(const apb::IssueRequest& request, RpcCall& call) {
  const apb::Record& wanted = request.record();
  const auto role = static_cast<Role>(wanted.role());
  const bool token = role == Role::kJoiner;
  const auto roles = token ? static_cast<Role>(wanted.grants()) : role;
  call.Audit(fmt::format("issue a {} for '{}' as {}", token ? "token" : "credential", wanted.name(),
                         NameOf(roles, ",")));
  ARK_TRY(CheckRoles(roles, token));
  ARK_TRY(CheckRecord(wanted));
  const Duration lifetime(request.lifetime_ns());
  const bool fixed = token || wanted.renew_every_ns() == 0;
  if ((fixed && (lifetime < 1s || lifetime > (token ? kTokenLifetimeMax : kLifetimeMax))) ||
      (token && wanted.renew_every_ns() == 0)) {
    return Error(ErrorCode::kInvalid, "a token lasts from 1s to 7d, and a credential up to 3650d");
  }
  apb::Record record;
  record.set_serial(NewSerial());
  record.set_name(wanted.name());
  record.set_role(wanted.role());
  record.set_renew_every_ns(wanted.renew_every_ns());
  record.set_revision(standing_.revision());
  record.set_expires_ns(fixed ? NowNs() + lifetime.count() : NextExpiry(record));
  *record.mutable_managers() = wanted.managers();
  if (role == Role::kEtcd) *record.mutable_addresses() = wanted.addresses();
  if (token) record.set_grants(wanted.grants());

  ARK_TRY(LoadRecords());
  Edit edit{.records = {record}};
  for (const auto& [serial, old] : records_) {
    if (edit.forgotten.size() < kRecordsPerChangeMax && Forgettable(old.record.expires_ns())) {
      edit.forgotten.push_back(serial);
    }
  }
  if (records_.size() - edit.forgotten.size() >= kRecordsMax) {
    return Error(ErrorCode::kNoSpace,
                 fmt::format("a cluster has at most {} credentials and tokens", kRecordsMax));
  }
  apb::Issued answer;
  ARK_TRY(Certify(record, request.public_key(), answer));
  ARK_TRY(Commit(edit));
  return answer;
}

Result<apb::Registry> Authority::List(const apb::ListRequest& /*request*/, RpcCall& /*call*/) {
  ARK_TRY(LoadRecords());
  apb::Registry registry;
  *registry.mutable_standing() = standing_;
  for (const auto& [serial, stored] : records_) {
    apb::Record& record = *registry.add_records() = stored.record;
    // With the id, whoever finds a used token could repeat its request.
    if (record.used_by() != 0) record.set_used_by(1);
  }
  return registry;
}

Status Authority::ChangeHolders(const apb::ChangeRequest& request, const Identity& caller,
                                Edit& edit) {
  ARK_TRY(LoadRecords());
  const bool revoke = request.action() == Action::REVOKE;
  bool matched = false;
  for (const auto& [serial, stored] : records_) {
    apb::Record record = stored.record;
    if (request.holder() != record.name() && request.holder() != fmt::format("{:016x}", serial)) {
      continue;
    }
    matched = true;
    if (record.revoked() || record.used_by() != 0 || edit.records.size() >= kRecordsPerChangeMax) {
      continue;
    }
    if (revoke) {
      if (serial == caller.serial) {
        return Error(ErrorCode::kInvalid,
                     "that is the credential in use; revoke it with another administrator's");
      }
      record.set_revoked(true);
      apb::Revocation& revocation = *edit.standing->add_revoked();
      revocation.set_serial(serial);
      revocation.set_expires_ns(record.expires_ns());
    } else {
      if (record.renew_every_ns() == 0 || record.grants() != 0) continue;
      record.set_stale_through_ns(record.expires_ns());
    }
    edit.records.push_back(record);
  }
  if (!matched) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("there is no credential '{}'; see 'ark credential "
                             "ls'",
                             request.holder()));
  }
  auto& revoked = *edit.standing->mutable_revoked();
  revoked.erase(std::remove_if(revoked.begin(), revoked.end(),
                               [](const auto& one) { return Forgettable(one.expires_ns()); }),
                revoked.end());
  if (revoked.size() <= kRevocationsMax) return {};
  return Error(ErrorCode::kNoSpace,
               fmt::format("at most {} unexpired credentials can be revoked", kRevocationsMax));
}

Result<apb::Registry> Authority::Change(const apb::ChangeRequest& request, RpcCall& call) {
  if (!Action::Action_IsValid(request.action()))
    return Error(ErrorCode::kUnsupported, "no such change");
  Edit edit{standing_};
  edit.standing->set_revision(standing_.revision() + 1);
  if (request.action() == Action::ROTATE || request.action() == Action::REVOKE) {
    call.Audit(fmt::format("{} the credentials of '{}'",
                           request.action() == Action::REVOKE ? "revoke" : "rotate",
                           request.holder()));
    ARK_TRY(ChangeHolders(request, call.caller(), edit));
  } else {
    if (request.action() == Action::RETIRE_KEYS) call.Audit("retire the old data keys");
    ARK_TRY(ChangeKeys(request, *edit.standing));
  }
  ARK_TRY(Commit(edit));
  apb::Registry registry;
  *registry.mutable_standing() = standing_;
  for (const apb::Record& record : edit.records) *registry.add_records() = record;
  return registry;
}

}  // namespace ark
