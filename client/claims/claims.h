#pragma once

// The NBD gateway's notes of who writes which volume; see docs/formats/gateway-claims.md.
//
// NBD cannot tell a client that reconnects from a new one. So a claim is durable before its
// client's first write, and is removed when the client leaves: one that outlives a gateway names a
// client that may come back, believing that the volume is as it left it.

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace ark {

// The process at the other end of a connection.
struct NbdClient {
  // With no program if the process cannot be seen.
  static NbdClient Of(pid_t pid);

  bool IsGuest() const;
  // Known to speak for itself. Any other may be a tunnel, which comes back as another process.
  bool IsDirect() const;
  // In doubt it lives.
  bool HasEnded() const;
  // "qemu-io (pid 1234)".
  std::string Describe() const;

  pid_t pid = 0;
  std::string birth{};  // Tells it from every other process that had or will have the pid.
  std::string program{};
  friend auto operator<=>(const NbdClient&, const NbdClient&) = default;
};

struct NbdClaim {
  bool Binds(const NbdClient& other) const { return client == other || !client.IsDirect(); }

  std::string volume{};  // By name, since that is what a client asks for again.
  NbdClient client{};
  std::uint64_t tenure = 0;  // Zero if the file cannot be understood, which no writer resumes.
  std::string path{};        // Set by ListClaims().
};

// The claims are in this folder within `ark_dir`. Another frontend has another.
inline constexpr std::string_view kGatewayClaims = "nbd";

// Those of one volume, or of all if it is empty. Removes those whose client cannot come back.
Result<std::vector<NbdClaim>> ListClaims(const std::string& ark_dir, const std::string& volume,
                                         std::string_view within = kGatewayClaims);
// Atomically and durably. A client has one claim on a volume.
Status SaveClaim(const std::string& ark_dir, const NbdClaim& claim,
                 std::string_view within = kGatewayClaims);
Status RemoveClaim(const std::string& ark_dir, const NbdClaim& claim,
                   std::string_view within = kGatewayClaims);

}  // namespace ark
