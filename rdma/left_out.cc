// Takes the place of network.cc in a build without rdma-core.

#include "rdma/network.h"

namespace ark {

// NOLINTNEXTLINE(performance-unnecessary-value-param): network.cc keeps it.
std::unique_ptr<Network> MakeRdmaNetwork(Reactor& reactor, std::string /*interface*/) {
  return MakeFailingNetwork(reactor, Error(ErrorCode::kUnsupported, "Ark was built without RDMA"));
}

}  // namespace ark
