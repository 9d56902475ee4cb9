#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace ark {

// Those of a chunk server's connections that travel the same way for the same reason.
struct TransportUse {
  // Callers choose the texts, and a status holds these for every device.
  static constexpr std::size_t kKindsMax = 12;
  static constexpr std::size_t kPeersMax = 4;
  static constexpr std::size_t kTextBytesMax = 160;

  bool replication = false;  // Otherwise they are clients'.
  std::string transport{};   // "rdma", "tcp", or "none" if RDMA fails and nothing may replace it.
  std::string reason{};
  std::uint32_t connections = 0;
  std::vector<std::string> peers{};  // The first few.
  friend bool operator==(const TransportUse&, const TransportUse&) = default;
};

// Keeps the bounds above, and only printable ASCII.
void AddTransportUse(std::vector<TransportUse>& uses, const TransportUse& added);

}  // namespace ark
