#include "proto/transport_use.h"

#include <algorithm>

namespace ark {
namespace {

// From here on reasons are lumped together, which leaves room for every other kind.
constexpr std::size_t kDistinctMax = TransportUse::kKindsMax - 5;

std::string Clean(const std::string& text) {
  std::string kept = text.substr(0, TransportUse::kTextBytesMax);
  std::ranges::replace_if(kept, [](char c) { return c < ' ' || c > '~'; }, '?');
  return kept;
}

}  // namespace

void AddTransportUse(std::vector<TransportUse>& uses, const TransportUse& added) {
  const TransportUse kind{added.replication, Clean(added.transport), Clean(added.reason)};
  const auto alike = [&](const TransportUse& known) {
    return known.replication == kind.replication && known.transport == kind.transport;
  };
  auto use = std::ranges::find_if(
      uses, [&](const TransportUse& known) { return alike(known) && known.reason == kind.reason; });
  if (use == uses.end() && uses.size() >= kDistinctMax) {
    use = std::ranges::find_if(uses, alike);
    if (use != uses.end()) use->reason = "various reasons";
  }
  if (use == uses.end()) {
    if (uses.size() >= TransportUse::kKindsMax) return;
    use = uses.insert(use, kind);
  }
  use->connections += added.connections;
  for (const std::string& peer : added.peers) {
    if (use->peers.size() < TransportUse::kPeersMax &&
        std::ranges::count(use->peers, Clean(peer)) == 0) {
      use->peers.push_back(Clean(peer));
    }
  }
}

}  // namespace ark
