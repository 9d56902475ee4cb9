#pragma once

// One holder's certificate and key, and all that it needs to check others without asking anybody.
// docs/formats/credential.md describes the file. Safe on any thread.

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "proto/control/access.pb.h"
#include "proto/control/certificates.h"

namespace ark {

namespace apb = v1::access;

inline constexpr Duration kRenewEveryByDefault = std::chrono::days(30);
// A certificate lasts this many periods of renewal, and so outlives a long absence of the managers.
inline constexpr int kRenewalsPerLifetime = 3;

struct Credential {
  Identity identity{};
  std::string revocations{};
  std::string certificate{};
  std::string authority{};
  std::string key{};  // Empty on its way from the manager.
  apb::Body body{};

  bool Revokes(std::uint64_t serial) const;
  std::uint64_t revision() const { return body.standing().revision(); }
  std::vector<std::string> managers() const;
};

std::string EncodeCredential(const Credential& credential);
Result<Credential> DecodeCredential(std::string_view text);
// The path "-" is standard input.
Result<std::string> ReadSmallFile(const std::string& path);
Result<Credential> ReadCredential(const std::string& path);
// Atomic and durable. Only its owner may read it, and the group too in a set-group-id folder.
Status WriteCredential(const std::string& path, const Credential& credential);
Status WritePublicFile(const std::string& path, std::string_view text);

// `manager` is a manager's credential, which holds the authority's key. The result lacks the
// holder's own key.
Result<Credential> IssueCredential(const Credential& manager, const apb::Standing& standing,
                                   const apb::Record& record, const std::string& public_key);
// With a new key, and a whole lifetime if the record is renewed at all.
Result<Credential> MintCredential(const Credential& manager, apb::Record record);
// When a certificate that is made now for the record expires.
std::int64_t NextExpiry(const apb::Record& record);
bool RenewalDue(const apb::Record& record, WallTime expires);

// The credential with which this process calls and serves, also on the data path.
void UseCredential(Credential credential);
// Null if it has none.
std::shared_ptr<const Credential> OwnCredential();
// Its cluster needs one, and this is why it has none. Calls to the cluster fail with that.
void SetCredentialLack(Error why);
Status CredentialLack();

// Calls `changed` after each UseCredential(), on that thread, for as long as it exists.
class CredentialWatcher {
 public:
  explicit CredentialWatcher(std::function<void()> changed);
  CredentialWatcher(const CredentialWatcher&) = delete;
  CredentialWatcher& operator=(const CredentialWatcher&) = delete;
  ~CredentialWatcher();

 private:
  std::function<void()> changed_;
};

// The newest revision of the standing that a manager's answer has named.
void NoteRevisionHeard(std::uint64_t revision);
std::uint64_t RevisionHeard();

}  // namespace ark
