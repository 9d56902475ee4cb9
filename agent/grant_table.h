#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "proto/agent/grants.h"

namespace ark {

// A process at the other end of a socket, as the kernel names it.
struct SocketPeer {
  uid_t user = 0;
  pid_t pid = 0;
  std::string birth{};   // Tells it from every other process that had or will have the pid.
  bool trusted = false;  // Root or the agent's own user, who need no grant.
};

// The host's grants. Those of users outlast a power cut; the others end with their processes, and
// outlast only the agent. Used on one thread.
class GrantTable {
 public:
  // Domains count only while their QEMU runs as one of `domain_users`.
  static Result<GrantTable> Open(std::string folder, std::vector<uid_t> domain_users);

  Status Change(GrantChange change, Grant grant);
  const std::vector<Grant>& List();

  // kDenied only if the process is known to have no grant.
  Result<SocketPeer> Identify(uid_t user, pid_t pid);
  // All that is granted to the peer, under the name of its most specific grant.
  std::optional<Grant> Find(const SocketPeer& peer) const;
  // Whether a running domain other than the peer may write the volume.
  bool IsAnotherDomains(const SocketPeer& peer, const std::string& volume) const;

 private:
  GrantTable(std::string folder, std::vector<uid_t> domain_users)
      : folder_(std::move(folder)), domain_users_(std::move(domain_users)) {}
  std::string PathOf(bool of_users) const;
  Status Load(bool of_users);
  Status Save(bool of_users) const;
  void SaveRunning() const;
  void DropEnded();

  std::string folder_;
  std::vector<uid_t> domain_users_;
  std::vector<Grant> grants_;
};

}  // namespace ark
