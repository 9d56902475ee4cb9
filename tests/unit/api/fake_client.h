#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/volume.h"

namespace ark {

// What CreateClient() connects to in a program that links fake_client.cc in place of the client.
// Sectors of zeros are holes, and reads deliver their sectors last to first.
struct FakeCluster {
  static FakeCluster& Get();

  std::map<std::string, std::vector<std::byte>> volumes;
  Duration latency{};            // Of every read and change.
  std::optional<Error> failure;  // Fails every read and change.

  std::string directory;
  OpenOptions options;
  int sends = 0;  // Requests that leave together count once.
  int writers = 0;
};

}  // namespace ark
