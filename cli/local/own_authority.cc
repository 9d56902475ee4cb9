#include "cli/local/own_authority.h"

#include <algorithm>

#include "cli/local/membership.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/enrolment.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

std::vector<apb::Record> Holders() {
  std::vector<apb::Record> records;
  for (const auto& [name, role] : {std::pair("manager", Role::kManager),
                                   {"owner", Role::kAdministrator},
                                   {"agent", Role::kHypervisor | Role::kSnapshotRemover},
                                   {"localhost", Role::kStorage}}) {
    apb::Record& record = records.emplace_back();
    record.set_serial(NewSerial());
    record.set_name(name);
    record.set_role(static_cast<std::uint32_t>(role));
    record.set_renew_every_ns(kRenewEveryByDefault.count());
  }
  return records;
}

// Of the manager's authority, for each role whose credential is lost, damaged or revoked.
Result<std::vector<Credential>> Replacements(const std::string& ark_dir,
                                             const Credential& manager) {
  std::vector<Credential> credentials;
  for (const apb::Record& record : Holders()) {
    const auto old =
        ReadCredential(CredentialPath(ark_dir, FolderOf(static_cast<Role>(record.role()))));
    if (old && old->authority == manager.authority && !manager.Revokes(old->identity.serial))
      continue;
    ARK_ASSIGN(credentials.emplace_back(), MintCredential(manager, record));
  }
  return credentials;
}

}  // namespace

Status EnsureOwnAuthority(const std::string& ark_dir, const std::vector<Daemon>& daemons) {
  const auto manager = ReadCredential(CredentialPath(ark_dir, NameOf(Role::kManager)));
  std::vector<Credential> credentials;
  if (manager) {
    ARK_ASSIGN(credentials, Replacements(ark_dir, *manager));
    if (!PathExists(AuthorityPath(ark_dir))) credentials.push_back(*manager);
  } else if (!manager.Is(ErrorCode::kNotFound) && !manager.Is(ErrorCode::kInvalid)) {
    return manager.error();
  } else if (std::ranges::all_of(daemons, [](const Daemon& daemon) {
               return daemon.Look().state == DaemonState::kDead;
             })) {
    ARK_ASSIGN(credentials, FoundCluster(Holders()));
  } else if (PathExists(AuthorityPath(ark_dir))) {
    return Error(ErrorCode::kNotFound,
                 manager.error().message() + "; 'ark down' and then 'ark up' make new credentials");
  }
  // Daemons of a release without credentials go on without, until the next `ark down`.
  if (!credentials.empty()) ARK_TRY(SaveCredentials(ark_dir, credentials));
  // Another `ark up` may have made them while this one waited for the lock.
  UseCommandCredential(ark_dir);
  return {};
}

}  // namespace ark
