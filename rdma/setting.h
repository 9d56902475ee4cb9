#pragma once

// A host's choice of RDMA, in its cluster folder; docs/formats/rdma.md describes the file.

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/reactor.h"
#include "base/result.h"

namespace ark {

struct RdmaAccess;

struct RdmaSetting {
  std::string interface{};
  bool fallback = true;
  friend bool operator==(const RdmaSetting&, const RdmaSetting&) = default;
};

inline std::string RdmaSettingPath(const std::string& ark_dir) { return ark_dir + "/rdma.conf"; }
std::string EncodeRdmaSetting(const RdmaSetting& setting);
Result<RdmaSetting> DecodeRdmaSetting(std::string_view text);
// Nothing if there is no file.
Result<std::optional<RdmaSetting>> ReadRdmaSetting(const std::string& ark_dir);

// Null if the host has not chosen RDMA. A file that cannot be read counts as a failure of RDMA,
// from which connections fall back, so that `ark status` tells of it.
std::shared_ptr<RdmaAccess> OpenRdma(Reactor& reactor, const std::string& ark_dir);

}  // namespace ark
