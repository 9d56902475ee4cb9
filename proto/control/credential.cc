#include "proto/control/credential.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>

#include "base/fd.h"
#include "proto/access/credentials.h"

namespace ark {
namespace {

constexpr const char* kBodyLabel = "ARK CREDENTIAL";
constexpr std::uint32_t kVersion = 1;
// Room for the most revocations that a manager keeps.
constexpr std::size_t kFileBytesMax = 2 << 20;

struct Own {
  std::mutex mutex;
  std::shared_ptr<const Credential> credential;
  Status lack;
  std::atomic<std::uint64_t> revision_heard = 0;
  std::mutex watchers_mutex;
  std::vector<const std::function<void()>*> watchers;
};

// Never destroyed: serving threads outlive main().
Own& TheOwn() {
  static Own& own = *new Own();
  return own;
}

// Removes the first such block from `text`.
std::string TakeBlock(std::string& text, std::string_view label) {
  const std::string last = fmt::format("-----END {}-----", label);
  const std::size_t from = text.find(fmt::format("-----BEGIN {}-----", label));
  const std::size_t to = text.find(last, from);
  if (to == std::string::npos) return "";
  std::string block = text.substr(from, to + last.size() - from);
  text.erase(from, block.size());
  return block + "\n";
}

Status Publish(const std::string& path, std::string_view text, bool secret) {
  const std::filesystem::path parent = std::filesystem::path(path).parent_path();
  const Fd folder(open(parent.empty() ? "." : parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat facts{};
  if (!folder.valid() || fstat(folder.get(), &facts) != 0) {
    return Error::FromErrno(errno, "cannot write " + path);
  }
  const mode_t shared = (facts.st_mode & S_ISGID) != 0 ? 0640 : 0600;
  std::string draft = path + ".XXXXXX";
  const Fd file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file.valid()) return Error::FromErrno(errno, "cannot write " + path);
  // Root may run a command on another user's cluster, whose daemons must still read the file.
  if (struct stat old{}; geteuid() == 0 && lstat(path.c_str(), &old) == 0) {
    [[maybe_unused]] const int given = fchown(file.get(), old.st_uid, old.st_gid);
  }
  errno = ENOSPC;  // For a short write.
  if (fchmod(file.get(), secret ? shared : 0644) != 0 ||
      write(file.get(), text.begin(), text.size()) != std::ssize(text) || fsync(file.get()) != 0 ||
      rename(draft.c_str(), path.c_str()) != 0 || fsync(folder.get()) != 0) {
    const Error error = Error::FromErrno(errno, "cannot write " + path);
    unlink(draft.c_str());
    return error;
  }
  return {};
}

Power PowerOf(const Identity& identity) {
  if (identity.Is(Role::kStorage)) return Power::kServe;
  return identity.Is(Role::kAdministrator | Role::kHypervisor) ? Power::kAttach : Power::kSurvey;
}

DataCredentials DataCredentialsOf(const apb::Body& body) {
  DataCredentials data;
  if (const auto ticket = DecodeTicket(body.ticket())) data.ticket = *ticket;
  for (const apb::DataKey& stored : body.keys()) {
    DataKey& key = data.keys.emplace_back(DataKey{.id = stored.id()});
    stored.secret().copy(reinterpret_cast<char*>(key.secret.data()), key.secret.size());
  }
  for (const apb::Revocation& one : body.standing().revoked()) data.revoked.insert(one.serial());
  return data;
}

}  // namespace

bool Credential::Revokes(std::uint64_t serial) const {
  return std::ranges::count(body.standing().revoked(), serial, &apb::Revocation::serial) > 0;
}

std::vector<std::string> Credential::managers() const {
  return {body.record().managers().begin(), body.record().managers().end()};
}

// etcd looks for revocations only at the start of a file.
std::string EncodeCredential(const Credential& credential) {
  apb::Body body = credential.body;
  body.set_version(kVersion);
  return credential.revocations + credential.certificate + credential.authority + credential.key +
         EncodePem(kBodyLabel, body.SerializeAsString());
}

Result<Credential> DecodeCredential(std::string_view text) {
  std::string rest(text);
  std::erase(rest, '\r');
  Credential credential;
  const Result<std::string> body = DecodePem(kBodyLabel, TakeBlock(rest, kBodyLabel));
  if (!body || !credential.body.ParseFromString(*body)) {
    return Error(ErrorCode::kInvalid, "it is not an Ark credential or token, or is cut short");
  }
  if (credential.body.version() != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("it has format {}; this program reads format {}",
                             credential.body.version(), kVersion));
  }
  credential.revocations = TakeBlock(rest, "X509 CRL");
  credential.certificate = TakeBlock(rest, "CERTIFICATE");
  credential.authority = TakeBlock(rest, "CERTIFICATE");
  credential.key = TakeBlock(rest, "PRIVATE KEY");
  ARK_ASSIGN(credential.identity, ReadIdentity(credential.certificate));
  if (credential.authority.empty()) return Error(ErrorCode::kInvalid, "it names no authority");
  return credential;
}

Result<std::string> ReadSmallFile(const std::string& path) {
  const Fd file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return Error::FromErrno(errno, "cannot read " + path);
  std::string text;
  for (std::array<char, 8192> piece{}; text.size() <= kFileBytesMax;) {
    const ssize_t got = read(file.get(), piece.data(), piece.size());
    if (got < 0) return Error::FromErrno(errno, "cannot read " + path);
    if (got == 0) return text;
    text.append(piece.data(), static_cast<std::size_t>(got));
  }
  return Error(ErrorCode::kInvalid, path + " is too large for a credential");
}

Result<Credential> ReadCredential(const std::string& path) {
  ARK_ASSIGN(const std::string text, ReadSmallFile(path));
  Result<Credential> credential = DecodeCredential(text);
  if (credential && credential->key.empty()) {
    credential = Error(ErrorCode::kInvalid, "it has no private key");
  }
  if (!credential) return credential.error().While("cannot use " + path);
  return credential;
}

Status WriteCredential(const std::string& path, const Credential& credential) {
  return Publish(path, EncodeCredential(credential), /*secret=*/true);
}

Status WritePublicFile(const std::string& path, std::string_view text) {
  return Publish(path, text, /*secret=*/false);
}

Result<Credential> IssueCredential(const Credential& manager, const apb::Standing& standing,
                                   const apb::Record& record, const std::string& public_key) {
  const Signer signer{manager.authority, manager.body.authority_key()};
  const Identity identity{
      record.name(), static_cast<Role>(record.role()), record.serial(),
      std::chrono::floor<std::chrono::seconds>(WallTime(Duration(record.expires_ns())))};
  Credential credential{.identity = identity, .authority = manager.authority};
  ARK_ASSIGN(credential.certificate,
             Certify(signer, identity, public_key,
                     {record.addresses().begin(), record.addresses().end()}));
  apb::Body& body = credential.body;
  *body.mutable_record() = record;
  *body.mutable_standing() = standing;
  if (identity.Is(Role::kJoiner)) return credential;
  std::vector<std::uint64_t> revoked;
  for (const apb::Revocation& one : standing.revoked()) revoked.push_back(one.serial());
  ARK_ASSIGN(credential.revocations, SignRevocations(signer, standing.revision(), revoked));
  if (identity.Is(Role::kAnyMember)) {
    body.set_ticket(
        EncodeTicket(IssueTicket(DeriveDataKey(signer, standing.signing_key()), identity.serial,
                                 PowerOf(identity), identity.expires)));
  }
  if (identity.Is(Role::kManager)) body.set_authority_key(signer.key);
  if (!identity.Is(Role::kStorage)) return credential;
  for (const std::uint64_t id : standing.keys()) {
    const Secret secret = DeriveDataKey(signer, id).secret;
    apb::DataKey& key = *body.add_keys();
    key.set_id(id);
    key.set_secret(secret.data(), secret.size());
  }
  return credential;
}

Result<Credential> MintCredential(const Credential& manager, apb::Record record) {
  if (record.renew_every_ns() > 0) record.set_expires_ns(NextExpiry(record));
  record.set_revision(manager.revision());
  const KeyPair keys = NewKeyPair();
  ARK_ASSIGN(Credential credential,
             IssueCredential(manager, manager.body.standing(), record, keys.published));
  credential.key = keys.secret;
  return credential;
}

std::int64_t NextExpiry(const apb::Record& record) {
  const Duration whole = SystemClock().WallNow().time_since_epoch() +
                         kRenewalsPerLifetime * Duration(record.renew_every_ns());
  return Duration(std::chrono::ceil<std::chrono::seconds>(
                      std::max(whole, Duration(record.stale_through_ns() + 1))))
      .count();
}

bool RenewalDue(const apb::Record& record, WallTime expires) {
  const Duration period(record.renew_every_ns());
  return period > Duration() &&
         (expires - SystemClock().WallNow() <= (kRenewalsPerLifetime - 1) * period ||
          expires.time_since_epoch().count() <= record.stale_through_ns());
}

void UseCredential(Credential credential) {
  Own& own = TheOwn();
  const std::scoped_lock watching(own.watchers_mutex);
  SetDataCredentials(DataCredentialsOf(credential.body));
  {
    const std::scoped_lock lock(own.mutex);
    own.credential = std::make_shared<const Credential>(std::move(credential));
    own.lack = {};
  }
  for (const auto* changed : own.watchers) (*changed)();
}

std::shared_ptr<const Credential> OwnCredential() {
  const std::scoped_lock lock(TheOwn().mutex);
  return TheOwn().credential;
}

void SetCredentialLack(Error why) {
  const std::scoped_lock lock(TheOwn().mutex);
  TheOwn().lack = std::move(why);
}

Status CredentialLack() {
  const std::scoped_lock lock(TheOwn().mutex);
  return TheOwn().lack;
}

CredentialWatcher::CredentialWatcher(std::function<void()> changed) : changed_(std::move(changed)) {
  const std::scoped_lock lock(TheOwn().watchers_mutex);
  TheOwn().watchers.push_back(&changed_);
}

CredentialWatcher::~CredentialWatcher() {
  const std::scoped_lock lock(TheOwn().watchers_mutex);
  std::erase(TheOwn().watchers, &changed_);
}

void NoteRevisionHeard(std::uint64_t revision) {
  std::atomic<std::uint64_t>& heard = TheOwn().revision_heard;
  for (std::uint64_t old = heard; old < revision && !heard.compare_exchange_weak(old, revision);) {
  }
}

std::uint64_t RevisionHeard() { return TheOwn().revision_heard; }

}  // namespace ark
