#pragma once

// Reads guests' filesystems inside libguestfs's small virtual machine, so that the host's kernel
// never parses them. The library is loaded on first use: it and what it needs would slow the start
// of every other command.

#include <memory>
#include <string>
#include <vector>

#include "base/text/names.h"
#include "restore/guest_files.h"

namespace ark {

struct ApplianceDisk {
  PointName point;
  std::uint64_t size = 0;
};

struct ApplianceOptions {
  std::vector<ApplianceDisk> disks{};
  // Such as "/dev/sda2". Otherwise the tree is that of the one installed system, or the one
  // filesystem, or else has a folder for each filesystem.
  std::string filesystem{};
  // Told what was found, where that is not obvious.
  std::function<void(const std::string&)> note{};
};

// The QEMU that it starts must find Ark's driver through the environment. It writes only to scratch
// overlays, which is where journals are replayed.
Result<std::unique_ptr<GuestFiles>> OpenInAppliance(const ApplianceOptions& options);

}  // namespace ark
