#include "proto/control/certificates.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <gnutls/abstract.h>
#include <gnutls/crypto.h>
#include <gnutls/x509.h>

#include <array>
#include <bit>
#include <memory>

namespace ark {
namespace {

constexpr std::string_view kRoleSuffix = ".role.ark";
constexpr std::time_t kLongAgo = 86'400;
constexpr auto kPem = GNUTLS_X509_FMT_PEM;

template <typename Pointer, int (*kInit)(Pointer*), void (*kFree)(Pointer)>
class Owned {
 public:
  Owned() { ARK_CHECK(kInit(&pointer_) == 0); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { kFree(pointer_); }
  operator Pointer() const { return pointer_; }

 private:
  Pointer pointer_ = nullptr;
};
using Certificate = Owned<gnutls_x509_crt_t, gnutls_x509_crt_init, gnutls_x509_crt_deinit>;
using Crl = Owned<gnutls_x509_crl_t, gnutls_x509_crl_init, gnutls_x509_crl_deinit>;
using Key = Owned<gnutls_x509_privkey_t, gnutls_x509_privkey_init, gnutls_x509_privkey_deinit>;
using AnyKey = Owned<gnutls_privkey_t, gnutls_privkey_init, gnutls_privkey_deinit>;
using PublicKey = Owned<gnutls_pubkey_t, gnutls_pubkey_init, gnutls_pubkey_deinit>;

// Lends text to GnuTLS, until the end of the expression.
class Lent {
 public:
  explicit Lent(std::string_view text)
      : datum_{reinterpret_cast<unsigned char*>(const_cast<char*>(text.begin())),
               static_cast<unsigned>(text.size())} {}
  operator const gnutls_datum_t*() const { return &datum_; }

 private:
  gnutls_datum_t datum_;
};

std::string Take(gnutls_datum_t datum) {
  std::string text(reinterpret_cast<const char*>(datum.data), datum.size);
  gnutls_free(datum.data);
  return text;
}

Status Check(int code, const char* what) {
  if (code >= 0) return {};
  return Error(ErrorCode::kInvalid, fmt::format("{}: {}", what, gnutls_strerror(code)));
}

Status Load(const Certificate& certificate, std::string_view text) {
  return Check(gnutls_x509_crt_import(certificate, Lent(text), kPem), "bad certificate");
}
Status Load(const Key& key, std::string_view text) {
  return Check(gnutls_x509_privkey_import(key, Lent(text), kPem), "bad private key");
}

std::array<unsigned char, 8> BigEndian(std::uint64_t number) {
  return std::bit_cast<std::array<unsigned char, 8>>(__builtin_bswap64(number));
}

Status AddName(const Certificate& certificate, const std::string& name) {
  std::array<unsigned char, 16> ip{};
  unsigned bytes = 0;
  if (inet_pton(AF_INET, name.c_str(), ip.data()) == 1) bytes = 4;
  if (inet_pton(AF_INET6, name.c_str(), ip.data()) == 1) bytes = 16;
  return Check(
      bytes > 0 ? gnutls_x509_crt_set_subject_alt_name(certificate, GNUTLS_SAN_IPADDRESS, ip.data(),
                                                       bytes, GNUTLS_FSAN_APPEND)
                : gnutls_x509_crt_set_subject_alt_name(certificate, GNUTLS_SAN_DNSNAME, name.data(),
                                                       name.size(), GNUTLS_FSAN_APPEND),
      "bad address");
}

Status Fill(const Certificate& certificate, const Identity& identity, std::string_view public_key) {
  const PublicKey key;
  ARK_TRY(Check(gnutls_pubkey_import(key, Lent(public_key), kPem), "bad public key"));
  if (gnutls_pubkey_get_pk_algorithm(key, nullptr) != GNUTLS_PK_ECDSA) {
    return Error(ErrorCode::kInvalid, "bad public key: it is not for ECDSA");
  }
  const bool authority = identity.role == Role::kNobody;
  const auto serial = BigEndian(identity.serial);
  for (const int code :
       {gnutls_x509_crt_set_version(certificate, 3), gnutls_x509_crt_set_pubkey(certificate, key),
        gnutls_x509_crt_set_serial(certificate, serial.data(), serial.size()),
        gnutls_x509_crt_set_dn_by_oid(certificate, GNUTLS_OID_X520_COMMON_NAME, 0,
                                      identity.name.data(), identity.name.size()),
        gnutls_x509_crt_set_activation_time(certificate, kLongAgo),
        gnutls_x509_crt_set_expiration_time(certificate, identity.expires.time_since_epoch() / 1s),
        gnutls_x509_crt_set_basic_constraints(certificate, authority, authority ? 0 : -1),
        gnutls_x509_crt_set_key_usage(certificate,
                                      authority ? GNUTLS_KEY_KEY_CERT_SIGN | GNUTLS_KEY_CRL_SIGN
                                                : GNUTLS_KEY_DIGITAL_SIGNATURE)}) {
    ARK_TRY(Check(code, "making a certificate"));
  }
  for (auto bits = static_cast<std::uint32_t>(identity.role); bits != 0; bits &= bits - 1) {
    const std::string role = NameOf(static_cast<Role>(1U << std::countr_zero(bits)));
    ARK_TRY(AddName(certificate, role + std::string(kRoleSuffix)));
  }
  if (identity.Is(Role::kAnyMember)) ARK_TRY(AddName(certificate, "member.ark"));
  if (identity.Is(Role::kManager | Role::kSwitch | Role::kEtcd)) {
    ARK_TRY(AddName(certificate, "etcd-client.ark"));
  }
  return {};
}

Result<std::string> Sign(const Certificate& certificate, const Certificate& issuer,
                         const std::string& issuer_key) {
  const Key key;
  ARK_TRY(Load(key, issuer_key));
  ARK_TRY(Check(gnutls_x509_crt_sign2(certificate, issuer, key, GNUTLS_DIG_SHA256, 0), "signing"));
  gnutls_datum_t text{};
  ARK_TRY(Check(gnutls_x509_crt_export2(certificate, kPem, &text), "signing"));
  return Take(text);
}

}  // namespace

KeyPair NewKeyPair() {
  const Key key;
  gnutls_datum_t text{};
  ARK_CHECK(gnutls_x509_privkey_generate(key, GNUTLS_PK_ECDSA,
                                         GNUTLS_CURVE_TO_BITS(GNUTLS_ECC_CURVE_SECP256R1), 0) == 0);
  ARK_CHECK(gnutls_x509_privkey_export2_pkcs8(key, kPem, nullptr, GNUTLS_PKCS_PLAIN, &text) == 0);
  KeyPair pair{.secret = Take(text)};
  pair.published = PublicKeyOf(pair.secret).value();
  return pair;
}

Result<std::string> PublicKeyOf(const std::string& key) {
  const Key parsed;
  ARK_TRY(Load(parsed, key));
  const AnyKey secret;
  const PublicKey published;
  gnutls_datum_t text{};
  ARK_TRY(Check(gnutls_privkey_import_x509(secret, parsed, 0), "bad private key"));
  ARK_TRY(Check(gnutls_pubkey_import_privkey(published, secret, 0, 0), "bad private key"));
  ARK_TRY(Check(gnutls_pubkey_export2(published, kPem, &text), "bad private key"));
  return Take(text);
}

std::uint64_t NewSerial() {
  std::uint64_t random = 0;
  ARK_CHECK(gnutls_rnd(GNUTLS_RND_RANDOM, &random, sizeof(random)) == 0);
  // So its encoding always has eight bytes.
  return random >> 2 | std::uint64_t{1} << 62;
}

Result<Signer> NewAuthority(WallTime expires) {
  Signer signer{.key = NewKeyPair().secret};
  const std::uint64_t serial = NewSerial();
  ARK_ASSIGN(signer.certificate,
             CertifySelf({fmt::format("Ark cluster {:x}", serial), Role::kNobody, serial, expires},
                         signer.key));
  return signer;
}

Result<std::string> Certify(const Signer& authority, const Identity& identity,
                            const std::string& public_key,
                            const std::vector<std::string>& addresses) {
  if (identity.role == Role::kNobody) return Error(ErrorCode::kInvalid, "a role is needed");
  const Certificate certificate;
  const Certificate issuer;
  ARK_TRY(Load(issuer, authority.certificate));
  ARK_TRY(Fill(certificate, identity, public_key));
  for (const std::string& address : addresses) {
    if (address.empty() || address.ends_with(".ark") || address.find('*') != std::string::npos) {
      return Error(ErrorCode::kInvalid, fmt::format("'{}' is not a host's address", address));
    }
    ARK_TRY(AddName(certificate, address));
  }
  return Sign(certificate, issuer, authority.key);
}

Result<std::string> CertifySelf(const Identity& identity, const std::string& key) {
  const Certificate certificate;
  ARK_ASSIGN(const std::string public_key, PublicKeyOf(key));
  ARK_TRY(Fill(certificate, identity, public_key));
  return Sign(certificate, certificate, key);
}

Result<std::string> SignRevocations(const Signer& authority, std::uint64_t revision,
                                    const std::vector<std::uint64_t>& serials) {
  constexpr const char* kDoing = "listing revocations";
  const Certificate issuer;
  const Key key;
  const Crl list;
  ARK_TRY(Load(issuer, authority.certificate));
  ARK_TRY(Load(key, authority.key));
  // It is replaced when it changes, and must not lapse while the managers are away.
  for (const int code :
       {gnutls_x509_crl_set_version(list, 2), gnutls_x509_crl_set_this_update(list, kLongAgo),
        gnutls_x509_crl_set_next_update(list, gnutls_x509_crt_get_expiration_time(issuer))}) {
    ARK_TRY(Check(code, kDoing));
  }
  for (const std::uint64_t serial : serials) {
    const auto bytes = BigEndian(serial);
    ARK_TRY(Check(gnutls_x509_crl_set_crt_serial(list, bytes.data(), 8, kLongAgo), kDoing));
  }
  const auto number = BigEndian(revision | std::uint64_t{1} << 62);
  ARK_TRY(Check(gnutls_x509_crl_set_number(list, number.data(), number.size()), kDoing));
  ARK_TRY(Check(gnutls_x509_crl_sign2(list, issuer, key, GNUTLS_DIG_SHA256, 0), kDoing));
  gnutls_datum_t text{};
  ARK_TRY(Check(gnutls_x509_crl_export2(list, kPem, &text), kDoing));
  return Take(text);
}

Result<Identity> ReadIdentity(std::string_view certificate) {
  const Certificate parsed;
  ARK_TRY(Load(parsed, certificate));
  Identity identity;
  std::array<char, 256> text{};
  std::size_t size = text.size();
  ARK_TRY(Check(
      gnutls_x509_crt_get_dn_by_oid(parsed, GNUTLS_OID_X520_COMMON_NAME, 0, 0, text.data(), &size),
      "the certificate has no name"));
  identity.name.assign(text.data(), size);
  std::array<unsigned char, 8> serial{};
  size = serial.size();
  ARK_TRY(Check(gnutls_x509_crt_get_serial(parsed, serial.data(), &size), "bad serial"));
  identity.serial = __builtin_bswap64(std::bit_cast<std::uint64_t>(serial));
  if (size != serial.size() || identity.serial == 0) {
    return Error(ErrorCode::kInvalid, "the certificate is not one of Ark's");
  }
  const std::time_t expires = gnutls_x509_crt_get_expiration_time(parsed);
  identity.expires = WallTime(std::clamp<std::time_t>(expires, 0, Duration::max() / 1s) * 1s);
  for (unsigned index = 0;; ++index) {
    size = text.size();
    const int type =
        gnutls_x509_crt_get_subject_alt_name(parsed, index, text.data(), &size, nullptr);
    if (type < 0) break;
    std::string_view name(text.data(), size);
    if (type != GNUTLS_SAN_DNSNAME || !name.ends_with(kRoleSuffix)) continue;
    name.remove_suffix(kRoleSuffix.size());
    identity.role = identity.role | ParseRole(name).value_or(Role::kNobody);
  }
  return identity;
}

Result<std::string> Fingerprint(std::string_view certificate) {
  const Certificate parsed;
  ARK_TRY(Load(parsed, certificate));
  std::array<unsigned char, 32> digest{};
  std::size_t size = digest.size();
  ARK_TRY(Check(gnutls_x509_crt_get_fingerprint(parsed, GNUTLS_DIG_SHA256, digest.data(), &size),
                "bad certificate"));
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

DataKey DeriveDataKey(const Signer& authority, std::uint64_t id) {
  const std::string purpose = fmt::format("ark data key {:016x}", id);
  DataKey key{.id = id};
  ARK_CHECK(gnutls_hmac_fast(GNUTLS_MAC_SHA256, authority.key.data(), authority.key.size(),
                             purpose.data(), purpose.size(), key.secret.data()) == 0);
  return key;
}

std::string EncodePem(const char* label, std::string_view bytes) {
  gnutls_datum_t text{};
  ARK_CHECK(gnutls_pem_base64_encode2(label, Lent(bytes), &text) == 0);
  return Take(text);
}

Result<std::string> DecodePem(const char* label, std::string_view text) {
  gnutls_datum_t bytes{};
  ARK_TRY(Check(gnutls_pem_base64_decode2(label, Lent(text), &bytes), label));
  return Take(bytes);
}

}  // namespace ark
