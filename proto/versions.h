#pragma once

// Which versions of each protocol this release speaks; docs/upgrading.md has the rules. Both ends
// say so when they connect, and use the newest that they share. The data path's are in its Hello.

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/result.h"

namespace ark {

struct VersionRange {
  std::uint64_t oldest = 1;
  std::uint64_t newest = 1;

  constexpr bool Contains(std::uint64_t version) const {
    return oldest <= version && version <= newest;
  }
};

inline constexpr VersionRange kAgentSocketVersions{1, 1};
inline constexpr VersionRange kRingVersions{1, 1};
// All of Ark's gRPC services.
inline constexpr VersionRange kControlVersions{1, 1};

// The newest version that both speak. The error goes to the caller, and says whom to upgrade.
inline Result<std::uint64_t> AgreeOnVersion(std::string_view protocol, VersionRange caller,
                                            VersionRange callee) {
  const std::uint64_t version = std::min(caller.newest, callee.newest);
  if (caller.Contains(version) && callee.Contains(version)) return version;
  return Error(ErrorCode::kUnsupported,
               fmt::format("the caller speaks versions {} to {} of {}, and the daemon {} to {}; "
                           "upgrade the {}",
                           caller.oldest, caller.newest, protocol, callee.oldest, callee.newest,
                           caller.newest < callee.oldest ? "caller" : "daemon"));
}

}  // namespace ark
