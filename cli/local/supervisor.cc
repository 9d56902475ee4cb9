#include "cli/local/supervisor.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>

#include "cli/local/installation.h"
#include "cli/terminal.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr Duration kPollInterval = 20ms;
constexpr Duration kStatusLimit = 1s;
// Allows for replaying logs on a busy machine.
constexpr Duration kStartLimit = 120s;
// Writing whole devices takes as long as it takes.
constexpr Duration kPrefillLimit = std::chrono::hours(24);
// How long a cluster that serves is given to become healthy, too. A repair may take much longer.
constexpr Duration kSettleLimit = 5s;
// How long a cluster is given to serve without a daemon that is frozen or cannot start.
constexpr Duration kHandicapLimit = 3s;

void RemoveLeftovers(const Daemon& daemon) {
  for (const std::string& path : daemon.leftovers) unlink(path.c_str());
}

bool HasJoined(const Daemon& daemon, bool launched, const v1::ClusterStatus& status) {
  if (daemon.role == "etcd" || daemon.role == "manager" || daemon.role == "libvirt") return true;
  if (daemon.role == "nbd") {
    // The gateway opens its socket to others once it listens.
    struct stat socket{};
    return stat(daemon.path.c_str(), &socket) == 0 && (socket.st_mode & S_IWOTH) != 0;
  }
  return std::ranges::any_of(status.members(), [&](const v1::MemberStatus& member) {
    // "failed" and "out" may be what the manager remembers of an earlier run.
    const std::string& state = member.state();
    // An agent of the same name elsewhere, beside which this one is about to be refused.
    if (launched && daemon.role == "agent" && daemon.Look().pid != static_cast<pid_t>(member.pid()))
      return false;
    return member.role() == daemon.role && member.name() == daemon.name && state != "down" &&
           !(launched && (state == "failed" || state == "out"));
  });
}

class Starter {
 public:
  Starter(const std::string& ark_dir, const std::vector<Daemon>& daemons, bool whole_cluster)
      : ark_dir_(ark_dir), daemons_(daemons), whole_cluster_(whole_cluster), manager_(ark_dir) {}

  Result<std::vector<std::string>> Run() {
    const bool prefill = std::ranges::any_of(daemons_, [](const Daemon& daemon) {
      return daemon.HasArgument("--prefill") && access(daemon.path.c_str(), F_OK) != 0;
    });
    const BootTime began = SystemClock().Now();
    ProgressBar bar("Starting");
    while (true) {
      for (const Daemon& daemon : daemons_) ARK_TRY(Tend(daemon));
      const Status serving = CheckServing();
      const Duration spent = SystemClock().Now() - began;
      const bool hopeless =
          serving.Is(ErrorCode::kCorrupt) || ((failure_ || frozen_) && spent > kHandicapLimit);
      if (serving || hopeless || spent > (prefill ? kPrefillLimit : kStartLimit)) {
        if (failure_) return *failure_;
        if (serving || serving_since_) return started_;
        return Error(
            ErrorCode::kUnavailable,
            fmt::format("the cluster in {} does not serve: {}; see 'ark status' and {}/logs",
                        ark_dir_, frozen_.value_or(serving.error().message()), ark_dir_));
      }
      if (Interrupted())
        return Error(ErrorCode::kUnavailable,
                     "interrupted; 'ark up' carries on, and 'ark down' stops what runs");
      bar.Say(serving.error().message());
      std::this_thread::sleep_for(kPollInterval);
    }
  }

 private:
  // Called again and again, since a daemon that was killed a moment ago may still have looked
  // alive.
  Status Tend(const Daemon& daemon) {
    if (const auto launch = launches_.find(daemon.name); launch != launches_.end()) {
      const auto obituary = launch->second.Obituary();
      if (obituary && !failure_) {
        failure_ = Error(ErrorCode::kIo, fmt::format("{} failed to start on {}: {}", daemon.name,
                                                     daemon.path, *obituary));
      }
      return {};
    }
    const DaemonState state = daemon.Look().state;
    if (state == DaemonState::kFrozen) {
      frozen_ = fmt::format("{} is frozen, and waits for SIGCONT or 'ark down'", daemon.name);
    }
    if (state != DaemonState::kDead) return {};
    RemoveLeftovers(daemon);
    ARK_ASSIGN(const std::string executable, FindDaemonProgram(daemon.program));
    ARK_ASSIGN(Launch launch, Launch::Start(daemon, executable));
    launches_.emplace(daemon.name, std::move(launch));
    started_.push_back(daemon.name);
    return {};
  }

  // The error says what is being waited for, and is kCorrupt if waiting cannot help.
  Status CheckServing() {
    const auto waiting = [](std::string reason) {
      return Error(ErrorCode::kUnavailable, std::move(reason));
    };
    const auto serving_since = std::exchange(serving_since_, std::nullopt);
    const auto status = manager_.Call(manager_rpc::kGetStatus, {}, kStatusLimit);
    if (!status) return waiting("the manager does not answer");
    for (const Daemon& daemon : daemons_) {
      const DaemonState state = daemon.Look().state;
      if (state == DaemonState::kFrozen) continue;
      if (state != DaemonState::kRunning ||
          !HasJoined(daemon, launches_.contains(daemon.name), *status)) {
        return waiting(daemon.name + " has not joined");
      }
    }
    if (!whole_cluster_ || status->health() == v1::HEALTH_OK) return {};
    for (const v1::ClusterProblem& problem : status->problems()) {
      // Without chunk servers, the first pool is the user's to make.
      if (problem.kind() == "no-pool" &&
          std::ranges::count(daemons_, "chunk", &Daemon::role) == 0) {
        return {};
      }
      if (problem.kind() != "data-lost") continue;
      return Error(ErrorCode::kCorrupt, problem.summary() + "; " + problem.advice());
    }
    if (status->health() == v1::HEALTH_DEGRADED) {
      serving_since_ = serving_since.value_or(SystemClock().Now());
      if (started_.empty() || SystemClock().Now() - *serving_since_ > kSettleLimit) return {};
    }
    return waiting(status->problems().empty() ? "it is not healthy"
                                              : status->problems(0).summary());
  }

  const std::string& ark_dir_;
  const std::vector<Daemon>& daemons_;
  bool whole_cluster_;
  ManagerClient manager_;
  std::map<std::string, Launch> launches_;
  std::vector<std::string> started_;
  std::optional<Error> failure_;
  std::optional<std::string> frozen_;
  std::optional<BootTime> serving_since_;
};

}  // namespace

Result<std::vector<std::string>> BringUp(const std::string& ark_dir,
                                         const std::vector<Daemon>& daemons, bool whole_cluster) {
  return Starter(ark_dir, daemons, whole_cluster).Run();
}

Result<std::vector<std::string>> BringDown(const std::vector<Daemon>& daemons) {
  std::vector<std::string> stopped;
  Status outcome;
  // The manager goes before the chunk servers, or it would take their ends for failures.
  for (const std::string_view roles : {"libvirt nbd", "agent", "manager", "chunk store etcd"}) {
    std::vector<Daemon> alive;
    for (const Daemon& daemon : daemons) {
      if (roles.find(daemon.role) == std::string_view::npos ||
          daemon.Look().state == DaemonState::kDead)
        continue;
      alive.push_back(daemon);
      stopped.push_back(daemon.name);
    }
    if (Status done = StopDaemons(alive); !done) outcome = std::move(done);
  }
  ARK_TRY(outcome);
  std::ranges::for_each(daemons, RemoveLeftovers);
  return stopped;
}

}  // namespace ark
