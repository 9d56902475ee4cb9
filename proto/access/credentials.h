#pragma once

// This process's own standing on the data path. The daemons and `ark` set it from their credential
// files; libark never does, and gets its tickets from the agent. All of it is safe on any thread.

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "proto/access/ticket.h"
#include "proto/cluster_map.h"

namespace ark {

struct DataCredentials {
  std::optional<Ticket> ticket{};
  std::vector<DataKey> keys{};        // Only where chunk servers or stores run.
  std::set<std::uint64_t> revoked{};  // Holders.

  // kDenied if the claim's key is not among these.
  Result<Secret> SecretFor(const Claim& claim) const;
  // kDenied if its key has been retired or its holder revoked.
  Status CheckHonoured(const HostClaim& claim) const;
};

// It binds connections that already stand from their next request on.
void SetDataCredentials(DataCredentials credentials);
// Null in a process without any, which serves whoever reaches it.
std::shared_ptr<const DataCredentials> CurrentDataCredentials();
// Rises with each change. It takes no lock.
std::uint64_t DataCredentialsGeneration();

// How a caller presents itself. Without a ticket it speaks plain frames from the first byte.
struct Pass {
  std::optional<Ticket> ticket{};
  bool encrypt = false;
};
// With this process's ticket.
Pass OwnPass(bool encrypt);

// Of "HOST:PORT" with a numeric host.
bool IsLoopback(std::string_view address);
bool NeedsEncryption(Encryption setting, std::string_view address);
// Refuses to let a process without data keys listen anywhere but on loopback.
Status CheckMayListen(std::string_view address);

}  // namespace ark
