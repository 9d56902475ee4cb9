#pragma once

// Where a host keeps its credentials; see docs/formats/credential.md.

#include <string>

namespace ark {

// The cluster's certificate, which is no secret. A folder that has it never runs without TLS.
inline std::string AuthorityPath(const std::string& ark_dir) {
  return ark_dir + "/credentials/ca.pem";
}
// Each role has a folder, so that a daemon can replace its own file and read no other.
inline std::string CredentialPath(const std::string& ark_dir, const std::string& role) {
  return ark_dir + "/credentials/" + role + "/credential.pem";
}

}  // namespace ark
