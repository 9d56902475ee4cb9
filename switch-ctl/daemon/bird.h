#pragma once

// Announces VIPs through bird2: as the static protocol ark_vips, in a file that its configuration
// includes. So they outlast a restart of either bird or the sidecar. Calls block, for a few seconds
// at most, and are for one thread.

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "base/result.h"

namespace ark::gray {

class Bird {
 public:
  Bird(std::string socket_path, std::string include_path)
      : socket_path_(std::move(socket_path)), include_path_(std::move(include_path)) {}

  // Does nothing if it was last given the same. With `insist`, it also looks whether the file is
  // still so: of two sidecars that share a bird, only the primary does.
  Status Announce(const std::set<std::uint32_t>& vips, bool insist);
  // What the file lists, whoever wrote it.
  std::set<std::uint32_t> Listed() const;
  // Whether any BGP session is established.
  Result<bool> HasPeer() const;

 private:
  Result<std::string> Ask(const std::string& command) const;

  const std::string socket_path_;
  const std::string include_path_;
  std::optional<std::set<std::uint32_t>> taken_;
};

}  // namespace ark::gray
