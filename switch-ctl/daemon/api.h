#pragma once

// Serves a Sidecar over gRPC. Handlers run on gRPC's threads, and reach the sidecar only through
// the mailbox. It lives for as long as the process.

#include <functional>
#include <memory>

#include "base/mailbox.h"
#include "proto/control/rpc.h"
#include "switch-ctl/daemon/sidecar.h"

namespace ark::gray {

class Api {
 public:
  // `mailbox` leads to the sidecar's loop.
  Api(Mailbox& mailbox, Sidecar& sidecar, RpcServer& server);

  // For the end of the process. It blocks until etcd has answered or the call has timed out.
  void Leave();

 private:
  // The next record of a service's rollout.
  using Step = std::function<Result<Rollout>(const View&, const Service&)>;

  template <typename T>
  T OnLoop(std::function<Task<T>()> start);
  Result<Plan> Apply(const ApplyRequest& request, bool dry_run, const std::string& by);
  Result<Rollout> Move(const ChangeRequest& request, const Step& step);
  Result<std::shared_ptr<const View>> Current();

  Mailbox& mailbox_;
  Sidecar& sidecar_;
  TaskScope tasks_;  // For the loop's thread.
};

}  // namespace ark::gray
