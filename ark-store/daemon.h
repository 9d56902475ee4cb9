#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/result.h"

namespace ark {

struct StoreDaemonOptions {
  std::string folder;
  std::string layer_folder;
  std::string key_file;
  std::uint64_t quota_bytes = 0;
  std::string name;
  std::string host;
  std::string rpc_address;
  std::string data_address;
  // Where the managers are. With neither, the store only serves what it has.
  std::string ark_dir;
  std::vector<std::string> managers;
};

// Runs a store, with its services and threads, until `wait` returns.
Status RunStoreDaemon(const StoreDaemonOptions& options, const std::function<void()>& wait);

}  // namespace ark
