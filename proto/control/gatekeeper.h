#pragma once

// Who gets into one gRPC server, and for how long. Safe on any thread.

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "proto/control/credential.h"
#include "proto/control/rpc.h"

namespace ark {

class Gatekeeper {
 public:
  // Each holds a thread, and a host has one for each chunk-server thread and each append.
  static constexpr std::size_t kCallsPerHolderMax = 1024;

  // `store_administrator` is a certificate, or empty.
  explicit Gatekeeper(const std::string& store_administrator);

  // TLS has checked the signature of `certificate`, and that the caller has its key.
  Result<Identity> Identify(std::string_view certificate);
  // Until Leave(), `call` is cancelled if its caller is revoked. Expiry ends no call, since the
  // holder of a standing stream has long had another certificate.
  Status Enter(RpcCall& call, Role callers);
  void Leave(RpcCall& call);

 private:
  void CancelRevoked();

  const std::string store_administrator_;  // Its fingerprint.
  std::mutex mutex_;
  std::map<std::string, Identity, std::less<>> known_;
  std::map<std::uint64_t, std::vector<RpcCall*>> calls_;  // By serial.
  CredentialWatcher watcher_{[this] { CancelRevoked(); }};
};

}  // namespace ark
