#pragma once

// Which daemons this machine runs. Its folder is described in
// docs/formats/cluster-folder.md.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/result.h"
#include "base/units.h"
#include "cli/local/daemon.h"
#include "proto/cluster_folder.h"

namespace ark {

// From `ark device add`.
struct AddedDevice {
  std::string path{};
  std::uint64_t create_bytes = 0;  // Zero if it must exist.
  std::uint64_t threads = 1;
  friend bool operator==(const AddedDevice&, const AddedDevice&) = default;
};

// For a host of a larger cluster.
struct NodeSettings {
  std::string host{};
  std::string rack{};
  std::string address{};
  std::string etcd{};  // Empty unless it runs a manager.
  std::uint64_t manager_port = 0;
  friend bool operator==(const NodeSettings&, const NodeSettings&) = default;
};

// The options of `ark up` and later additions, remembered in local.json.
struct Layout {
  std::uint64_t chunk_servers = 3;
  std::uint64_t first_chunk_servers = 3;  // The default pool was made for this many.
  std::uint64_t device_bytes = 8 * kGiB;
  std::uint64_t chunk_threads = 1;
  // These three apply to added devices too. The CPUs are dealt to all their threads in turn.
  std::vector<unsigned> chunk_cpus{};
  Duration chunk_poll{};
  std::uint64_t chunk_memory_bytes = 0;  // Of each; zero for no limit.
  bool prefill = false;
  std::uint64_t store_bytes = 0;  // Zero for whatever the filesystem has.
  // One for each store: absolute, or inside the cluster's folder, which may so be moved.
  std::vector<std::string> store_paths{};
  std::vector<AddedDevice> devices{};
  std::vector<std::string> retired{};  // Names of daemons that are not started any more.
  // From `ark libvirt setup`: who else may open volumes, and the URI that the listener watches.
  std::vector<std::uint64_t> allowed_uids{};
  std::string libvirt{};
  // The daemons serve metrics on free ports of this host, or at fixed distances from this port.
  std::string metrics_host = "127.0.0.1";
  std::uint64_t metrics_port = 0;
  // A node has no etcd, and no chunk servers but those of `devices`.
  std::optional<NodeSettings> node{};
  friend bool operator==(const Layout&, const Layout&) = default;
};

inline constexpr std::uint64_t kLocalDaemonsOfRoleMax = 64;
// Leaves room above it for the ports of all daemons.
inline constexpr std::uint64_t kMetricsPortMax = 65000;

std::string EncodeLayout(const Layout& layout);
Result<Layout> DecodeLayout(std::string_view text);

// Nothing if `ark up` has not made a cluster there.
Result<std::optional<Layout>> LoadLayout(const std::string& ark_dir);
Status SaveLayout(const std::string& ark_dir, const Layout& layout);
// The name that the cluster knows this host by.
std::string HostOf(const Layout& layout);
std::string LayoutPath(const std::string& ark_dir);

// In the order of starting; each uses those before it.
std::vector<Daemon> DaemonsOf(const std::string& ark_dir, const Layout& layout);

}  // namespace ark
