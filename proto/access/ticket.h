#pragma once

// Who may do what on the data path; docs/formats/ticket.md describes it. A ticket is a public claim
// and a secret that is the claim's HMAC under the cluster's data key. A server that has the key
// therefore checks any ticket without asking anybody, and a host narrows its own without the key.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/ids.h"
#include "base/result.h"

namespace ark {

using Secret = std::array<std::byte, 32>;

// Only managers, chunk servers and stores hold one.
struct DataKey {
  std::uint64_t id = 0;
  Secret secret{};
  friend bool operator==(const DataKey&, const DataKey&) = default;
};

// Each includes those before it.
enum class Power : std::uint16_t {
  kSurvey = 1,  // The map, and which shards exist. No data.
  kAttach = 2,  // Any volume and any point.
  kServe = 3,   // Replication, and a store's turns.
};

enum class Scope : std::uint8_t {
  kHost = 0,    // All that the power allows.
  kMap = 1,     // Connecting, and the map. Tickets for volumes are shown on such a connection.
  kVolume = 2,  // One volume in one writer epoch, or only reading it if that is zero.
  kPoint = 3,   // One point in the stores.
};

// What the manager signs.
struct HostClaim {
  static constexpr std::uint32_t kMagic = 0x544b5241;  // "ARKT"
  static constexpr std::uint16_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint16_t version = kVersion;
  Power power = Power::kSurvey;
  std::uint64_t key = 0;
  std::uint64_t holder = 0;  // The serial of the certificate that it came with.
  std::int64_t expires_ns = 0;
  friend bool operator==(const HostClaim&, const HostClaim&) = default;
};

// What the host signs. All zero in a host's own ticket.
struct Narrowing {
  Scope scope = Scope::kHost;
  std::array<std::uint8_t, 7> reserved_zero{};
  std::uint64_t nonce = 0;
  std::int64_t expires_ns = 0;
  VolumeId volume{};
  WriterEpoch writer{};
  // Of a point: its cluster, and the range of its lanes' stamps.
  ClusterId cluster{};
  Stamp oldest{};
  Stamp newest{};
  friend bool operator==(const Narrowing&, const Narrowing&) = default;
};

struct Claim {
  HostClaim host{};
  Narrowing narrowing{};

  WallTime expires() const;
  friend bool operator==(const Claim&, const Claim&) = default;
};
// GnuTLS takes a key's identity of up to 128 bytes.
static_assert(sizeof(Claim) == 112);

struct Ticket {
  Claim claim{};
  Secret secret{};
  friend bool operator==(const Ticket&, const Ticket&) = default;
};

// The meta of Op::kShowTicket. The proof is good only on connections made with one other ticket,
// whose secret an eavesdropper lacks.
struct ShownTicket {
  Claim claim{};
  Secret proof{};
};

DataKey NewDataKey();
Ticket IssueTicket(const DataKey& key, std::uint64_t holder, Power power, WallTime expires);
// `host` is one that IssueTicket() made. The nonce is filled in.
Ticket NarrowTicket(const Ticket& host, Narrowing narrowing);
// What the secret of a ticket with this claim must be.
Secret SecretOf(const DataKey& key, const Claim& claim);
ShownTicket ShowTicket(const Ticket& ticket, const Secret& of_connection);
// In constant time.
bool SecretsMatch(const Secret& a, const Secret& b);

Result<Claim> DecodeClaim(Bytes bytes);
// The result holds the secret.
std::string EncodeTicket(const Ticket& ticket);
Result<Ticket> DecodeTicket(std::string_view bytes);

}  // namespace ark
