#pragma once

// Keeps this process's credential current: its certificate, ticket, data keys and revocations.
//
// Several processes may share one file. Each writes only whole credentials, and takes over a newer
// one that it finds there, so they need no lock.

#include <string>
#include <vector>

#include "proto/control/roles.h"

namespace ark {

class ManagerClient;

// For a daemon, before it listens or calls. It uses the credential of `role` in `ark_dir`, or if
// that is empty in $ARK_DIR, and starts a thread that follows the managers. Without `managers`,
// those of cluster.json. It does nothing where the folder has no authority.
Status KeepCredential(std::string ark_dir, Role role, const std::vector<std::string>& managers);
// Only the thread. A manager starts it later, with its own address.
void FollowManagers(const std::string& ark_dir, const std::vector<std::string>& managers);

// For a command: $ARK_CREDENTIAL, or else the strongest in `ark_dir` that this user can read. It is
// brought up to date after a call to a manager, if need be. A failure shows only in such calls.
void UseCommandCredential(const std::string& ark_dir);
Status UseCredentialFile(const std::string& ark_dir, const std::string& path);
// Empty if no file is in use.
std::string OwnCredentialPath();

// Waits for up to `wait` for the managers to have news, and takes it in. True if there was any.
Result<bool> UpdateCredential(ManagerClient& managers, Duration wait = {});
// ManagerClient calls it.
void AfterManagerCall(ManagerClient& managers);

}  // namespace ark
