#include "proto/control/credential_keeper.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "proto/control/access_client.h"
#include "proto/control/credential.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

// Also how long a manager that hangs can keep news from a daemon.
constexpr Duration kWatchTime = 10s;
constexpr Duration kCallLimit = 3s;
constexpr Duration kRetryPauseMax = 1s;
// An outage has other messages, and a credential has weeks.
constexpr int kFailuresBeforeWarning = 60;

struct Keeper {
  std::mutex mutex;  // Held for the whole of an update.
  // These are set before any other thread looks.
  std::string ark_dir;
  std::string path;
  std::atomic<bool> after_calls = false;
  bool save_failed = false;
};

Keeper& TheKeeper() {
  static Keeper& keeper = *new Keeper();
  return keeper;
}

std::string Variable(const char* name) {
  const char* value = secure_getenv(name);
  return value == nullptr ? "" : value;
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0 || errno == EACCES; }

// A full disk must not keep a revocation from taking effect. The next round tries again.
void Save(const Credential& credential) {
  Keeper& keeper = TheKeeper();
  const Status saved = WriteCredential(keeper.path, credential);
  if (!std::exchange(keeper.save_failed, !saved) && !saved) {
    Log(LogLevel::kWarning, "a restart would bring an old credential back: {}",
        saved.error().message());
  }
}

// A manager's host needs nobody's leave, so a cluster that was off for months still starts.
void ReviveIfExpired() {
  const auto own = OwnCredential();
  if (own->identity.expires > SystemClock().WallNow()) return;
  const auto manager = ReadCredential(CredentialPath(TheKeeper().ark_dir, NameOf(Role::kManager)));
  if (!manager || manager->authority != own->authority || manager->Revokes(own->identity.serial) ||
      own->body.record().renew_every_ns() <= 0) {
    return;
  }
  if (auto revived = MintCredential(*manager, own->body.record())) {
    Save(*revived);
    UseCredential(std::move(*revived));
  }
}

void CompareWithFile() {
  const auto own = OwnCredential();
  Result<Credential> filed = ReadCredential(TheKeeper().path);
  // A folder that now is another cluster's is none of this process's business.
  if (!filed || filed->authority != own->authority) return;
  const auto age = [](const Credential& one) {
    return std::pair(one.revision(), one.identity.expires);
  };
  if (filed->identity.serial != own->identity.serial || age(*filed) > age(*own)) {
    UseCredential(std::move(*filed));
  } else if (age(*filed) < age(*own)) {
    Save(*own);
  }
}

Status Fetch(RpcChannel& manager, bool renew) {
  const auto own = OwnCredential();
  const std::string key = renew ? NewKeyPair().secret : own->key;
  apb::RefreshRequest request;
  ARK_ASSIGN(*request.mutable_public_key(), PublicKeyOf(key));
  request.set_renew(renew);
  *request.mutable_record() = own->body.record();
  apb::Issued issued;
  ARK_TRY(manager.Call(access_rpc::kRefresh.path, request, issued, kCallLimit));
  ARK_ASSIGN(Credential next,
             DecodeCredential(issued.credentials().empty() ? "" : issued.credentials(0)));
  next.key = key;
  Save(next);
  UseCredential(std::move(next));
  if (renew) Log(LogLevel::kInfo, "renewed the certificate of '{}'", own->identity.name);
  return {};
}

Result<bool> UpdateFrom(RpcChannel& manager, Duration wait) {
  apb::WatchRequest request;
  request.set_revision(OwnCredential()->revision());
  request.set_wait_ns(wait.count());
  apb::News news;
  ARK_TRY(manager.Call(access_rpc::kWatch.path, request, news, wait + kCallLimit));
  if (!news.changed() && !news.renew()) return false;
  ARK_TRY(Fetch(manager, news.renew()));
  return true;
}

[[noreturn]] void Follow(ManagerClient& managers) {
  int failures = 0;
  for (Duration pause = 50ms;;) {
    const Result<bool> updated = UpdateCredential(managers, kWatchTime);
    failures = updated ? 0 : failures + 1;
    if (failures == kFailuresBeforeWarning) {
      Log(LogLevel::kWarning, "cannot renew the credential, or learn of revocations: {}",
          updated.error().message());
    }
    pause = updated ? 50ms : std::min(2 * pause, kRetryPauseMax);
    if (!updated) std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Status UseCredentialFile(const std::string& ark_dir, const std::string& path) {
  ARK_ASSIGN(Credential credential, ReadCredential(path));
  TheKeeper().ark_dir = ark_dir;
  TheKeeper().path = path;
  UseCredential(std::move(credential));
  ReviveIfExpired();
  return {};
}

std::string OwnCredentialPath() { return TheKeeper().path; }

Status KeepCredential(std::string ark_dir, Role role, const std::vector<std::string>& managers) {
  if (ark_dir.empty()) ark_dir = Variable("ARK_DIR");
  if (ark_dir.empty()) return {};
  const std::string path = CredentialPath(ark_dir, NameOf(role));
  if (!Exists(path)) {
    if (!Exists(AuthorityPath(ark_dir))) return {};
    return Error(
        ErrorCode::kDenied,
        fmt::format("{} is missing, so this host lacks the role {}; give it that with 'ark "
                    "node token' and 'ark node join'",
                    path, NameOf(role)));
  }
  ARK_TRY(UseCredentialFile(ark_dir, path));
  if (role != Role::kManager) FollowManagers(ark_dir, managers);
  return {};
}

void FollowManagers(const std::string& ark_dir, const std::vector<std::string>& managers) {
  TheKeeper().after_calls = false;
  if (TheKeeper().path.empty()) return;
  // Neither it nor the threads of gRPC that it starts may take a signal that another waits for.
  sigset_t all;
  sigset_t old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  std::thread([ark_dir, managers] {
    ManagerClient client = managers.empty() ? ManagerClient(ark_dir) : ManagerClient(managers);
    Follow(client);
  }).detach();
  pthread_sigmask(SIG_SETMASK, &old, nullptr);
}

void UseCommandCredential(const std::string& ark_dir) {
  TheKeeper().after_calls = true;
  const auto use = [&](const std::string& path) {
    const Status used = UseCredentialFile(ark_dir, path);
    if (!used) SetCredentialLack(Error(ErrorCode::kDenied, used.error().message()));
    return used.has_value();
  };
  if (const std::string path = Variable("ARK_CREDENTIAL"); !path.empty()) {
    use(path);
    return;
  }
  if (!Exists(AuthorityPath(ark_dir))) return;
  // Only commands renew an administrator's, so it may have expired beside a daemon's that is good.
  std::string first_expired;
  for (const Role role :
       {Role::kAdministrator, Role::kHypervisor, Role::kReadOnly, Role::kStorage, Role::kManager}) {
    const std::string path = CredentialPath(ark_dir, NameOf(role));
    if (access(path.c_str(), R_OK) != 0) continue;
    if (!use(path) || OwnCredential()->identity.expires > SystemClock().WallNow()) return;
    if (first_expired.empty()) first_expired = path;
  }
  if (!first_expired.empty()) {
    use(first_expired);
    return;
  }
  SetCredentialLack(
      Error(ErrorCode::kDenied,
            fmt::format(
                "permission denied: this user can read no credential in {}/credentials; run it as "
                "the owner, or set ARK_CREDENTIAL to a file from 'ark credential issue'",
                ark_dir)));
}

Result<bool> UpdateCredential(ManagerClient& managers, Duration wait) {
  const std::scoped_lock lock(TheKeeper().mutex);
  CompareWithFile();
  ReviveIfExpired();
  ARK_ASSIGN(const std::vector<std::string> addresses, managers.Addresses());
  Result<bool> updated = false;
  for (const std::string& address : addresses) {
    updated = UpdateFrom(*managers.ChannelTo(address), wait);
    if (updated) break;
  }
  return updated;
}

void AfterManagerCall(ManagerClient& managers) {
  const auto own = OwnCredential();
  if (!TheKeeper().after_calls || own == nullptr || !own->identity.Is(Role::kAnyMember)) return;
  if (RevisionHeard() <= own->revision() &&
      !RenewalDue(own->body.record(), own->identity.expires)) {
    return;
  }
  // The second round tells the manager that the news has arrived.
  if (UpdateCredential(managers).value_or(false)) (void)UpdateCredential(managers);
}

}  // namespace ark
