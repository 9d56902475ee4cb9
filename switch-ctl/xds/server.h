#pragma once

// The aggregated discovery service, in its state-of-the-world variant. Safe on any thread.

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>

#include "proto/control/rpc.h"
#include "switch-ctl/xds/resources.h"

namespace ark::gray {

class XdsServer {
 public:
  struct Counts {
    std::size_t clients = 0;
    std::uint64_t rejections = 0;
  };

  // Until the first call, clients wait: an empty answer would make them drop what they have.
  void Offer(XdsResources resources);
  // Returns when the client's stream ends.
  Status Serve(RpcStream& stream);
  Counts counts() const;

 private:
  struct Client;
  void Pump(Client& client, RpcStream& stream);

  mutable std::mutex mutex_;
  std::shared_ptr<const XdsResources> resources_;
  std::set<Client*> clients_;
  std::uint64_t rejections_ = 0;
};

}  // namespace ark::gray
