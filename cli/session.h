#pragma once

// What commands use to reach the cluster, and to run tasks that Ctrl-C can end.

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/epoll_reactor.h"
#include "base/text/names.h"
#include "client/volume.h"
#include "proto/control/manager_client.h"

namespace ark {

// Runs the loop until `done`. Fails once Interrupted(), or with kTimedOut after `limit`.
Status RunUntil(Reactor& reactor, const std::function<bool()>& done,
                std::optional<Duration> limit = {});

// The task's outcome. If RunUntil() fails first, the task is cancelled.
template <typename T>
Result<T> RunTask(Reactor& reactor, Task<Result<T>> task, std::optional<Duration> limit = {}) {
  const Status finished = RunUntil(reactor, [&task] { return !task.running(); }, limit);
  if (finished) return task.Take();
  // Now, and not when the caller's expression ends.
  task = {};
  return finished.error();
}

// kNotFound names the volume and the next step.
Result<v1::VolumeAndMap> FindVolume(ManagerClient& manager, const std::string& name);

// Volumes and points, through this host's agent.
class Session {
 public:
  // How long a command waits for a server that does not answer. Unlike a guest, it gives up.
  static constexpr Duration kStallLimit = 30s;

  static Result<std::unique_ptr<Session>> Start(const std::string& ark_dir);

  Reactor& reactor() { return *reactor_; }
  ManagerClient& manager() { return manager_; }

  Result<std::unique_ptr<Volume>> OpenForReading(const PointName& point);
  // Calls `change` as the volume's one writer, and lets go whatever the outcome.
  Status Change(const std::string& name, const std::function<Status(Volume&)>& change);

 private:
  Session(const std::string& ark_dir, std::unique_ptr<EpollReactor> reactor)
      : reactor_(std::move(reactor)),
        manager_(ark_dir),
        client_(Client::Create(*reactor_, ark_dir)) {}

  std::unique_ptr<EpollReactor> reactor_;
  ManagerClient manager_;
  std::unique_ptr<Client> client_;
};

}  // namespace ark
