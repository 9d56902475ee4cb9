#pragma once

// X.509 with ECDSA P-256 keys, all in PEM. Safe on any thread.
//
// A certificate names each of its roles as the host name ROLE.role.ark, by which etcd and other
// foreign programs can check one too. It is valid from 1970, so a clock that is behind refuses
// none.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "proto/access/ticket.h"
#include "proto/control/roles.h"

namespace ark {

struct KeyPair {
  std::string secret;
  std::string published;
};
KeyPair NewKeyPair();
Result<std::string> PublicKeyOf(const std::string& key);
// Random, positive as a signed number, and never zero.
std::uint64_t NewSerial();

struct Signer {
  std::string certificate;
  std::string key;
};
Result<Signer> NewAuthority(WallTime expires);
// `addresses` are IP addresses or host names.
Result<std::string> Certify(const Signer& authority, const Identity& identity,
                            const std::string& public_key,
                            const std::vector<std::string>& addresses = {});
// It can sign nothing else.
Result<std::string> CertifySelf(const Identity& identity, const std::string& key);
Result<std::string> SignRevocations(const Signer& authority, std::uint64_t revision,
                                    const std::vector<std::uint64_t>& serials);

// Checks no signature.
Result<Identity> ReadIdentity(std::string_view certificate);
// Its SHA-256, in hex.
Result<std::string> Fingerprint(std::string_view certificate);
// So etcd holds only the ids of the data keys.
DataKey DeriveDataKey(const Signer& authority, std::uint64_t id);

std::string EncodePem(const char* label, std::string_view bytes);
Result<std::string> DecodePem(const char* label, std::string_view text);

}  // namespace ark
