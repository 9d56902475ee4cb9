#pragma once

// What a one-machine cluster consists of. Its folder is described in
// docs/formats/cluster-folder.md.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/units.h"
#include "cli/local/daemon.h"

namespace ark {

// The options of `ark up`, remembered in local.json.
struct Layout {
  std::uint64_t chunk_servers = 3;
  std::uint64_t first_chunk_servers = 3;  // The default pool was made for this many.
  std::uint64_t device_bytes = 8 * kGiB;
  std::uint64_t chunk_threads = 1;
  bool prefill = false;
  std::uint64_t store_bytes = 0;  // Zero for whatever the filesystem has.
  // One for each store: absolute, or inside the cluster's folder, which may so be moved.
  std::vector<std::string> store_paths{};
  friend bool operator==(const Layout&, const Layout&) = default;
};

inline constexpr std::uint64_t kLocalDaemonsOfRoleMax = 64;

std::string EncodeLayout(const Layout& layout);
Result<Layout> DecodeLayout(std::string_view text);

// Nothing if `ark up` has not made a cluster there.
Result<std::optional<Layout>> LoadLayout(const std::string& ark_dir);
Status SaveLayout(const std::string& ark_dir, const Layout& layout);
std::string LayoutPath(const std::string& ark_dir);

// In the order of starting; each uses those before it.
std::vector<Daemon> DaemonsOf(const std::string& ark_dir, const Layout& layout);

}  // namespace ark
