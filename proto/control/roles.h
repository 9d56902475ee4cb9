#pragma once

// Who is at the other end of a call; docs/security.md says what each role may do.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

// A set. The numbers are stored: add at the end and never renumber.
enum class Role : std::uint32_t {
  kNobody = 0,
  kAdministrator = 1 << 0,
  kHypervisor = 1 << 1,
  kReadOnly = 1 << 2,
  kManager = 1 << 3,
  kStorage = 1 << 4,
  kSwitch = 1 << 5,
  kEtcd = 1 << 6,
  kJoiner = 1 << 7,  // Holds a join token.
  // Never from the cluster's authority: only a certificate that the server itself has pinned.
  kStoreAdministrator = 1 << 8,
  kSnapshotRemover = 1 << 9,  // Added to a hypervisor.
  // Those who may see the cluster's state.
  kAnyMember = kAdministrator | kHypervisor | kReadOnly | kManager | kStorage | kSwitch,
};

constexpr Role operator|(Role a, Role b) {
  return static_cast<Role>(static_cast<std::uint32_t>(a) | static_cast<std::uint32_t>(b));
}
constexpr bool Overlap(Role a, Role b) {
  return (static_cast<std::uint32_t>(a) & static_cast<std::uint32_t>(b)) != 0;
}

// Such as "read-only", or "hypervisor or storage" for several.
std::string NameOf(Role roles, std::string_view separator = " or ");
Result<Role> ParseRole(std::string_view name);

// As a certificate names it.
struct Identity {
  std::string name{};
  Role role = Role::kNobody;
  // Kept across renewals. Zero where the server has no credential, and so trusts every caller.
  std::uint64_t serial = 0;
  WallTime expires{};

  bool Is(Role any) const { return Overlap(role, any); }
};

}  // namespace ark
