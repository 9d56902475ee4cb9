#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "chunk-server/daemon/device.h"

namespace ark {

struct ChunkOptions {
  DeviceOptions device;
  std::vector<std::string> managers;
  std::string ark_dir;  // Names the managers if the above is empty.
  std::string listen = "127.0.0.1:0";
  std::string host;
  std::string rack;
  std::string name;
  std::vector<unsigned> cpus;  // Dealt to the threads in turn.
  Duration spin{};
  std::uint64_t memory_bytes = 0;  // Zero for no limit.
};

// Claims the device, joins the cluster, and serves until a signal or a refusal ends the process.
[[noreturn]] void RunChunkDaemon(const ChunkOptions& options);

}  // namespace ark
