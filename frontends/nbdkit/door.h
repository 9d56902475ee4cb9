#pragma once

// Who may connect to the gateway, how often, and what each may open. The agent keeps the grants,
// and is asked about every process that needs one. Safe on any thread.

#include <sys/types.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/claims/claims.h"
#include "proto/agent/grants.h"

namespace ark::gateway {

class Door {
 public:
  // One connection's place, for as long as that lasts.
  class Pass {
   public:
    Pass(Door& door, uid_t user, NbdClient client, bool trusted);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    bool trusted() const { return trusted_; }
    bool MayList(const std::string& volume) const;
    // Whether the export is writable. A domain may open one that it is about to be granted.
    Result<bool> Open(const PointName& point);
    // Before each request. Waits for such a grant.
    Status Check(bool changes) { return reach_ >= Needed(changes) ? Status() : Await(changes); }
    bool awaits_grant() const { return reach_ == Reach::kNone; }
    // True once, if that is before the grant has come.
    bool TakeFirstEarlyRead() { return awaits_grant() && !has_read_.exchange(true); }
    // Ends all of the process's connections, since nbdkit does not say which is this one.
    void HangUp(std::string_view why) const;

   private:
    friend class Door;
    static Reach Needed(bool changes) { return changes ? Reach::kWrite : Reach::kPast; }
    Result<Grant> FetchGrant() const;
    Result<Reach> Ask(const PointName& point) const;
    Status Await(bool changes);

    Door& door_;
    const uid_t user_;
    const NbdClient client_;
    const bool trusted_;
    std::atomic<Reach> reach_;
    std::atomic<bool> has_read_ = false;
    std::mutex awaiting_;
    // These change under the door's mutex.
    std::optional<Grant> grant_;  // As it was when the process connected.
    std::optional<PointName> opened_;
    int strikes_ = 0;
  };

  // Starts a thread that never ends. Domains count only for `domain_users`.
  Door(std::string ark_dir, std::vector<std::int64_t> domain_users);
  Result<std::shared_ptr<Pass>> Admit(uid_t user, pid_t pid);

 private:
  Status CheckRoom(const Pass& pass) const;
  void Review();

  const std::string ark_dir_;
  const std::vector<std::int64_t> domain_users_;
  std::mutex mutex_;
  std::list<Pass*> passes_;
};

}  // namespace ark::gateway
