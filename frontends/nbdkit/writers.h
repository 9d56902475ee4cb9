#pragma once

// The gateway is one writer for each volume, however many connections write through it: from the
// first write of any until the last of those that wrote has left. That span is a tenure, which its
// clients' claims carry over a restart. Safe on any thread.

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "client/claims/claims.h"
#include "frontends/nbdkit/disk.h"

namespace ark::gateway {

class Writers {
 public:
  // One connection that writes.
  struct Seat {
    std::shared_ptr<Disk> disk;
    NbdClaim claim;
  };

  explicit Writers(std::string ark_dir) : ark_dir_(std::move(ark_dir)) {}

  // Joins the writer of `own`'s volume, activating `own` if there is none. kBusy while another
  // writer lives, and kFenced if one has had the volume since a claim that binds the client.
  Result<Seat> Join(const std::shared_ptr<Disk>& own, const std::string& name,
                    const NbdClient& client);
  // The last to leave seals the history and gives the volume up.
  void Leave(const Seat& seat);
  // A newer writer has fenced this one. Its connections go on failing, and new ones start afresh.
  void Retire(const Seat& seat);
  // Before exiting: seals every history, and keeps the claims. Later writes fail.
  void Stop();

 private:
  struct Entry {
    std::shared_ptr<Disk> disk;
    std::uint64_t tenure = 0;
    std::multiset<NbdClient> clients{};  // Empty while it is being activated or deactivated.
  };

  // Ends with the volume either free, or held by a writer that the client may share.
  Status AwaitTurn(std::unique_lock<std::mutex>& lock, std::uint64_t id, const NbdClient& client);

  const std::string ark_dir_;
  std::mutex mutex_;
  std::condition_variable settled_;
  std::map<std::uint64_t, Entry> entries_;  // By volume id, since a name can pass to another.
  // One for each seat, those of retired writers too.
  std::multiset<std::pair<std::string, NbdClient>> claimed_;
};

}  // namespace ark::gateway
