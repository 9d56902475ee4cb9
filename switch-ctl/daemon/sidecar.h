#pragma once

// The loop of ark-switch: follows etcd, reports there, checks backends, conducts the rollouts that
// fall to it, and carries out commands. All state that matters is in etcd, so it may die at any
// moment. While etcd is away it keeps to the last rules, and still steers round dead backends.
//
// Used only on its reactor's thread.

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "base/reactor.h"
#include "base/turnstile.h"
#include "switch-ctl/daemon/health.h"
#include "switch-ctl/daemon/situation.h"
#include "switch-ctl/rollout/judge.h"
#include "switch-ctl/rollout/store.h"

namespace ark::gray {

struct SidecarOptions {
  Report identity;  // Its name, instance, switch and wiring.
  Duration lease{};
  std::string probe_dir;
  std::function<void(const std::shared_ptr<const Situation>&)> on_situation;
  // Another process has taken this one's name.
  std::function<void()> on_displaced;
};

class Sidecar {
 public:
  Sidecar(Reactor& reactor, KeyValueStore& etcd, SidecarOptions options);

  void Hear(const SwitchState& state);

  // Read from etcd after the call.
  Task<Result<std::shared_ptr<const View>>> Current();
  // As the Store's, and then it acts on the change at once.
  Task<Status> Install(std::shared_ptr<const View> view, std::shared_ptr<const Rules> rules,
                       Change change);
  Task<Status> Update(Service service, Rollout next);
  Task<Result<Rollout>> Remove(std::string service);
  // Withdraws its report, so that the others need not wait for its lease.
  Task<Status> Leave();

 private:
  // For a service that concerns this sidecar.
  struct Duty {
    Duty(Reactor& reactor, std::function<void()> changed) : health(reactor, std::move(changed)) {}
    Health health;
    std::uint64_t conducted = 0;  // The generation that `conductor` is for.
    // The generation that has failed. It stays so, whoever conducts, until etcd has another.
    std::uint64_t condemned = 0;
    std::string note;
    Task<> conductor;
  };

  Task<> Follow();
  Task<> KeepLease();
  Task<Status> Refresh();
  Task<Status> Publish();
  void Hurry();
  void Reconsider();
  Report OwnReport(const View& view) const;
  Task<> Conduct(std::string name, Duty& duty);
  Task<Finding> Examine(std::string name);
  void RecordFailures();
  Task<> Decree(Service service, Rollout next);

  Reactor& reactor_;
  KeyValueStore& etcd_;
  Store store_;
  const SidecarOptions options_;

  std::shared_ptr<const View> stored_;
  std::shared_ptr<const Situation> situation_;
  bool fresh_ = false;
  Turnstile refreshing_;
  KeyValueStore::Lease lease_ = 0;
  std::string published_;  // Empty if etcd may lack it.
  bool leaving_ = false;
  Report of_switch_;
  std::uint64_t reroutings_ = 0;

  std::map<std::string, Duty> duties_;
  std::set<std::string> decreeing_;
  bool hurried_ = false;
  WaitQueue hurry_;
  Deferred reconsider_;
  TaskScope tasks_;
};

}  // namespace ark::gray
