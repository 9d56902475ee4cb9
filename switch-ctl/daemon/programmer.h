#pragma once

// Keeps one switch as the Situation says, and its VIPs announced while it holds them. It has a
// thread of its own, since the switch may take long, and lives for as long as the process.
//
// Invariant: a VIP is announced only after the switch was seen to hold it, and a VIP's entry is the
// last that the reconciler writes. A sidecar that stops or starts withdraws nothing, as the switch
// goes on forwarding without it.

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "switch-ctl/daemon/bird.h"
#include "switch-ctl/daemon/situation.h"

namespace ark::gray {

struct ProgrammerOptions {
  SwitchOptions device;
  std::string bird_socket;  // Empty to announce nothing.
  std::string bird_include;
  Duration audit_interval{};
  // How long a primary that no sidecar owns up to is left in peace.
  Duration takeover_delay{};
};

class Programmer {
 public:
  // `tell` is called on the programmer's thread.
  static Result<std::unique_ptr<Programmer>> Create(ProgrammerOptions options,
                                                    std::function<void(const SwitchState&)> tell);

  [[noreturn]] void Run();
  // From any thread. Null only wakes it.
  void Offer(std::shared_ptr<const Situation> situation);

 private:
  Programmer(ProgrammerOptions options, std::function<void(const SwitchState&)> tell);

  // Null until etcd has first answered.
  std::shared_ptr<const Situation> Await(Duration limit);
  bool Failing() const { return !state_.report.ready() && !state_.report.standby(); }
  Result<SwitchCounters> ReadSwitch();
  void WatchWithoutRules();
  void Look(const Situation& situation);
  void Announce(const Situation& situation);
  bool MayWrite(const Situation& situation);
  void Program(const std::shared_ptr<const Situation>& situation);
  void Succeed(const Situation& situation, const ReconcileReport& done);
  void StandBy(const Situation& situation);
  void Tell(const Situation& situation);

  const ProgrammerOptions options_;
  const std::function<void(const SwitchState&)> tell_;
  std::unique_ptr<Reconciler> reconciler_;
  std::optional<Bird> bird_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<const Situation> offered_;
  bool news_ = false;

  // The rest is for the programmer's thread.
  std::shared_ptr<const Situation> compiled_;
  SwitchTables tables_;
  SwitchState state_;
  std::string switch_problem_;
  std::string bird_problem_;
  bool rerouting_ = false;
  std::set<std::uint32_t> announced_;
  std::set<std::uint32_t> suspended_;  // Withdrawn while there were no rules.
  bool settled_once_ = false;
  bool seen_empty_ = false;  // The last look had an answer, and that had no VIP.
  bool writing_ = false;     // It has written as the primary, and has not been displaced since.
  BootTime next_audit_{};
  std::optional<BootTime> unclaimed_since_;
};

}  // namespace ark::gray
