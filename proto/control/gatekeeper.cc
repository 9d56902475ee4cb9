#include "proto/control/gatekeeper.h"

#include <fmt/core.h>

namespace ark {
namespace {

// Parsing a certificate costs more than a small call.
constexpr std::size_t kKnownMax = 4096;

}  // namespace

Gatekeeper::Gatekeeper(const std::string& store_administrator)
    : store_administrator_(Fingerprint(store_administrator).value_or("")) {}

Result<Identity> Gatekeeper::Identify(std::string_view certificate) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = known_.find(certificate); found != known_.end()) return found->second;
  ARK_ASSIGN(Identity identity, ReadIdentity(certificate));
  ARK_ASSIGN(const std::string fingerprint, Fingerprint(certificate));
  if (fingerprint == store_administrator_) {
    identity.role = Role::kStoreAdministrator;
  } else if (identity.Is(Role::kStoreAdministrator)) {
    identity.role = Role::kNobody;
  }
  if (known_.size() >= kKnownMax) known_.clear();
  known_.emplace(certificate, identity);
  return identity;
}

Status Gatekeeper::Enter(RpcCall& call, Role callers) {
  const Identity& caller = call.caller();
  // Under the lock, or a revocation could slip between the check and the entry.
  const std::scoped_lock lock(mutex_);
  if (caller.serial != 0) {
    if (!caller.Is(Role::kStoreAdministrator) && OwnCredential()->Revokes(caller.serial)) {
      return Error(ErrorCode::kDenied,
                   fmt::format("the credential of '{}' has been revoked", caller.name));
    }
    // Not kDenied, at which daemons exit: it may be this host's clock that is wrong.
    if (caller.expires < SystemClock().WallNow()) {
      return Error(ErrorCode::kUnavailable,
                   fmt::format("the credential of '{}' has expired", caller.name));
    }
  }
  if (!caller.Is(callers)) {
    return Error(ErrorCode::kDenied,
                 fmt::format("permission denied: '{}' has the role {}, and this takes {}",
                             caller.name, NameOf(caller.role, " and "), NameOf(callers)));
  }
  std::vector<RpcCall*>& calls = calls_[caller.serial];
  if (caller.serial != 0 && calls.size() >= kCallsPerHolderMax) {
    return Error(ErrorCode::kUnavailable,
                 fmt::format("'{}' has {} calls in progress here, which is the limit", caller.name,
                             kCallsPerHolderMax));
  }
  calls.push_back(&call);
  return {};
}

void Gatekeeper::Leave(RpcCall& call) {
  const std::scoped_lock lock(mutex_);
  const auto found = calls_.find(call.caller().serial);
  std::erase(found->second, &call);
  if (found->second.empty()) calls_.erase(found);
}

void Gatekeeper::CancelRevoked() {
  const auto own = OwnCredential();
  const std::scoped_lock lock(mutex_);
  for (const auto& [serial, calls] : calls_) {
    if (!own->Revokes(serial)) continue;
    for (RpcCall* call : calls) call->Cancel();
  }
}

}  // namespace ark
