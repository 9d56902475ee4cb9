#include "proto/control/enrolment.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "proto/credential_path.h"

namespace ark {
namespace {

constexpr Duration kAuthorityLifetime = std::chrono::years(50);

std::uint32_t BitsOf(Role roles) { return static_cast<std::uint32_t>(roles); }

Status MakeFolder(const std::string& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0 ? chmod(path.c_str(), mode) == 0 : errno == EEXIST) return {};
  return Error::FromErrno(errno, "cannot create the folder " + path);
}

}  // namespace

Status CheckRoles(Role roles, bool of_node) {
  if (Overlap(roles, Role::kStoreAdministrator)) {
    return Error(ErrorCode::kDenied,
                 "the cluster cannot appoint a store's administrator; see 'ark store new-admin'");
  }
  const Role allowed = Role::kAnyMember | (of_node ? Role::kNobody : Role::kEtcd);
  std::uint32_t bits = BitsOf(roles);
  if (Overlap(roles, Role::kHypervisor)) bits &= ~BitsOf(Role::kSnapshotRemover);
  if (bits != 0 && (bits & ~BitsOf(allowed)) == 0 && (of_node || std::has_single_bit(bits)))
    return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("give {} of the roles {}; snapshot-remover goes with hypervisor",
                           of_node ? "some" : "one", NameOf(allowed, ", ")));
}

std::vector<apb::Record> RecordsOfNode(const apb::Record& token) {
  std::vector<apb::Record> records;
  for (std::uint32_t bits = token.grants() & BitsOf(Role::kAnyMember); bits != 0;
       bits &= bits - 1) {
    std::uint32_t role = 1U << std::countr_zero(bits);
    if (role == BitsOf(Role::kHypervisor)) role |= token.grants() & BitsOf(Role::kSnapshotRemover);
    apb::Record& record = records.emplace_back();
    record.set_serial(NewSerial());
    record.set_name(token.name());
    record.set_role(role);
    record.set_renew_every_ns(token.renew_every_ns());
    record.set_expires_ns(NextExpiry(record));
    *record.mutable_managers() = token.managers();
  }
  return records;
}

Result<std::vector<Credential>> FoundCluster(std::vector<apb::Record> records) {
  ARK_ASSIGN(const Signer signer, NewAuthority(SystemClock().WallNow() + kAuthorityLifetime));
  Credential seed{.authority = signer.certificate};
  seed.body.set_authority_key(signer.key);
  apb::Standing& standing = *seed.body.mutable_standing();
  standing.set_revision(1);
  standing.set_signing_key(NewSerial());
  standing.add_keys(standing.signing_key());
  std::vector<Credential> credentials;
  for (apb::Record& record : records) {
    ARK_ASSIGN(Credential credential, MintCredential(seed, record));
    if (credential.identity.Is(Role::kStorage)) credential.body.mutable_record()->clear_revision();
    record = credential.body.record();
    credentials.push_back(std::move(credential));
  }
  for (Credential& credential : credentials) {
    if (!credential.identity.Is(Role::kManager)) continue;
    credential.body.mutable_founders()->Add(records.begin(), records.end());
  }
  return credentials;
}

std::string FolderOf(Role roles) {
  return NameOf(static_cast<Role>(1U << std::countr_zero(BitsOf(roles))));
}

std::string HolderOf(const apb::Record& record) {
  return fmt::format("{} ({})", record.name(), FolderOf(static_cast<Role>(record.role())));
}

bool IsUnused(const apb::Record& record) {
  return record.role() == BitsOf(Role::kStorage) && record.revision() == 0;
}

Status SaveCredentials(const std::string& ark_dir, const std::vector<Credential>& credentials) {
  ARK_TRY(MakeFolder(ark_dir + "/credentials", 0755));
  for (const Credential& credential : credentials) {
    const std::string path = CredentialPath(ark_dir, FolderOf(credential.identity.role));
    ARK_TRY(MakeFolder(path.substr(0, path.rfind('/')), 0700));
    ARK_TRY(WriteCredential(path, credential));
  }
  return WritePublicFile(AuthorityPath(ark_dir), credentials.at(0).authority);
}

}  // namespace ark
