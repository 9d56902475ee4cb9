#include "proto/access/ticket.h"

#include <fmt/core.h>
#include <gnutls/crypto.h>
#include <gnutls/gnutls.h>

#include <algorithm>

#include "base/codec.h"

namespace ark {
namespace {

// The three kinds of message that are signed differ in length, so none can pass for another.
Secret Sign(const Secret& key, Bytes message) {
  Secret signature;
  ARK_CHECK(gnutls_hmac_fast(GNUTLS_MAC_SHA256, key.data(), key.size(), message.data(),
                             message.size(), signature.data()) == 0);
  return signature;
}

template <typename T>
T Random() {
  T value;
  ARK_CHECK(gnutls_rnd(GNUTLS_RND_KEY, &value, sizeof value) == 0);
  return value;
}

}  // namespace

WallTime Claim::expires() const {
  const bool narrowed = narrowing.scope != Scope::kHost;
  return WallTime(
      Duration(narrowed ? std::min(host.expires_ns, narrowing.expires_ns) : host.expires_ns));
}

DataKey NewDataKey() { return {Random<std::uint64_t>() | 1, Random<Secret>()}; }

Ticket IssueTicket(const DataKey& key, std::uint64_t holder, Power power, WallTime expires) {
  const Claim claim{.host = {.power = power,
                             .key = key.id,
                             .holder = holder,
                             .expires_ns = expires.time_since_epoch().count()}};
  return {claim, SecretOf(key, claim)};
}

Ticket NarrowTicket(const Ticket& host, Narrowing narrowing) {
  ARK_CHECK(narrowing.scope != Scope::kHost);
  narrowing.nonce = Random<std::uint64_t>();
  return {{host.claim.host, narrowing}, Sign(host.secret, BytesOf(narrowing))};
}

Secret SecretOf(const DataKey& key, const Claim& claim) {
  const Secret of_host = Sign(key.secret, BytesOf(claim.host));
  return claim.narrowing.scope == Scope::kHost ? of_host : Sign(of_host, BytesOf(claim.narrowing));
}

ShownTicket ShowTicket(const Ticket& ticket, const Secret& of_connection) {
  const Ticket message{ticket.claim, of_connection};
  return {ticket.claim, Sign(ticket.secret, BytesOf(message))};
}

bool SecretsMatch(const Secret& a, const Secret& b) {
  return gnutls_memcmp(a.data(), b.data(), a.size()) == 0;
}

Result<Claim> DecodeClaim(Bytes bytes) {
  Decoder in(bytes);
  const auto host = in.Get<HostClaim>();
  if (!in.ok() || host.magic != HostClaim::kMagic) {
    return Error(ErrorCode::kInvalid, "this is not a ticket for Ark's data path");
  }
  if (host.version != HostClaim::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("ticket version {} is unknown; this program reads version {}",
                             host.version, HostClaim::kVersion));
  }
  const auto narrowing = in.Get<Narrowing>();
  in.Require(in.remaining() == 0 && host.power >= Power::kSurvey && host.power <= Power::kServe);
  // A host's ticket does not sign its narrowing.
  in.Require(narrowing.scope == Scope::kHost ? narrowing == Narrowing()
                                             : narrowing.scope <= Scope::kPoint);
  if (!in.ok()) return Error(ErrorCode::kInvalid, "the ticket is malformed");
  return Claim{host, narrowing};
}

std::string EncodeTicket(const Ticket& ticket) { return std::string(AsText(BytesOf(ticket))); }

Result<Ticket> DecodeTicket(std::string_view bytes) {
  const std::size_t claim_bytes = bytes.size() - std::min(bytes.size(), sizeof(Secret));
  ARK_ASSIGN(const Claim claim, DecodeClaim(AsBytes(bytes).first(claim_bytes)));
  return Ticket{claim, LoadAs<Secret>(AsBytes(bytes).subspan(claim_bytes))};
}

}  // namespace ark
