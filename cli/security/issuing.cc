#include "cli/security/issuing.h"

#include <sstream>

#include "base/text/quantities.h"
#include "cli/local/membership.h"
#include "proto/control/access_client.h"
#include "proto/control/enrolment.h"

namespace ark {

Result<Role> GivenRoles(Invocation& call, bool of_node) {
  Role roles = Role::kNobody;
  std::istringstream list(call.Text("--role"));
  for (std::string name; std::getline(list, name, ',');) {
    const Result<Role> role = ParseRole(name);
    if (!role) {
      return call.WrongUsage(role.error().message() + "; " +
                             CheckRoles(Role::kNobody, of_node).error().message());
    }
    roles = roles | *role;
  }
  ARK_TRY(call.AsUsage(CheckRoles(roles, of_node)));
  return roles;
}

Parameter RenewalOption() {
  return Option("--renew-every", "DURATION", "A certificate lasts three times this").Default("30d");
}

Result<Duration> GivenRenewal(Invocation& call) {
  ARK_ASSIGN(const Duration period, call.Interval("--renew-every"));
  if (period >= 1s && period <= kLifetimeMax / kRenewalsPerLifetime) return period;
  return call.WrongUsage("--renew-every takes from 1s to 1216d");
}

Result<Credential> RequestCredential(const std::string& ark_dir, const apb::Record& record,
                                     Duration lifetime) {
  ManagerClient manager(ark_dir);
  const KeyPair keys = NewKeyPair();
  apb::IssueRequest request;
  *request.mutable_record() = record;
  ARK_ASSIGN(const std::vector<std::string> managers, manager.Addresses());
  request.mutable_record()->mutable_managers()->Assign(managers.begin(), managers.end());
  request.set_lifetime_ns(lifetime.count());
  request.set_public_key(keys.published);
  ARK_ASSIGN(const apb::Issued issued, manager.Call(access_rpc::kIssue, request));
  ARK_ASSIGN(Credential credential,
             DecodeCredential(issued.credentials().empty() ? "" : issued.credentials(0)));
  credential.key = keys.secret;
  return credential;
}

Status CheckAbsent(const std::string& path) {
  if (path.empty()) return Error(ErrorCode::kInvalid, "the file's name is empty");
  if (!PathExists(path)) return {};
  return Error(ErrorCode::kExists, Quote(path) + " exists; name another file, or remove it first");
}

}  // namespace ark
