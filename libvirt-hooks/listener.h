#pragma once

// The daemon that does what no hook is called for: snapshots, hotplug, and changes to a running
// guest's NVRAM and TPM.

#include <string>

namespace ark::virt {

// Runs until the process ends, and outlasts restarts of libvirtd. It is safe to kill at any moment.
[[noreturn]] void Listen(const std::string& ark_dir, const std::string& uri);

}  // namespace ark::virt
