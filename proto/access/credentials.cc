#include "proto/access/credentials.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <mutex>

namespace ark {
namespace {

struct Current {
  std::mutex mutex;
  std::shared_ptr<const DataCredentials> credentials;
  std::atomic<std::uint64_t> generation = 0;
};

// Never destroyed: serving threads outlive main().
Current& TheCurrent() {
  static Current& current = *new Current();
  return current;
}

Error UnknownKey() {
  return {ErrorCode::kDenied, "the ticket was made with another cluster's key, or a retired one"};
}

}  // namespace

Result<Secret> DataCredentials::SecretFor(const Claim& claim) const {
  const auto key = std::ranges::find(keys, claim.host.key, &DataKey::id);
  if (key == keys.end()) return UnknownKey();
  return SecretOf(*key, claim);
}

Status DataCredentials::CheckHonoured(const HostClaim& claim) const {
  if (std::ranges::count(keys, claim.key, &DataKey::id) == 0) return UnknownKey();
  if (!revoked.contains(claim.holder)) return {};
  return Error(ErrorCode::kDenied,
               "the certificate behind this ticket has been revoked; its host must join again");
}

void SetDataCredentials(DataCredentials credentials) {
  Current& current = TheCurrent();
  const std::lock_guard lock(current.mutex);
  current.credentials = std::make_shared<const DataCredentials>(std::move(credentials));
  ++current.generation;
}

std::shared_ptr<const DataCredentials> CurrentDataCredentials() {
  Current& current = TheCurrent();
  const std::lock_guard lock(current.mutex);
  return current.credentials;
}

std::uint64_t DataCredentialsGeneration() { return TheCurrent().generation; }

Pass OwnPass(bool encrypt) {
  const auto credentials = CurrentDataCredentials();
  return {credentials != nullptr ? credentials->ticket : std::nullopt, encrypt};
}

bool IsLoopback(std::string_view address) {
  if (address.starts_with("[::1]:")) return true;
  // Not a name such as 127.example.org.
  return address.starts_with("127.") &&
         std::ranges::all_of(address, [](char c) { return c == '.' || (c >= '0' && c <= ':'); });
}

bool NeedsEncryption(Encryption setting, std::string_view address) {
  return setting == Encryption::kAuto ? !IsLoopback(address) : setting == Encryption::kOn;
}

Status CheckMayListen(std::string_view address) {
  const auto credentials = CurrentDataCredentials();
  if (credentials == nullptr ? IsLoopback(address) : !credentials->keys.empty()) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("cannot listen on {}: this host has no storage credentials with which "
                           "to check its callers; join it to a cluster with 'ark node join'",
                           address));
}

}  // namespace ark
