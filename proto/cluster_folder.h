#pragma once

// The files in a cluster's folder that several programs know; see docs/formats/cluster-folder.md.

#include <string>

namespace ark {

inline constexpr const char* kNbdSocketName = "nbd.sock";

// It names the managers. That of a one-machine cluster exists only while the cluster is up.
inline std::string ConfigPath(const std::string& ark_dir) { return ark_dir + "/cluster.json"; }
inline std::string NbdSocketPath(const std::string& ark_dir) {
  return ark_dir + "/" + kNbdSocketName;
}

}  // namespace ark
