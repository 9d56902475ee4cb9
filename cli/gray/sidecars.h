#pragma once

// How `ark` reaches ark-switch. Any sidecar can answer for all, since the state is in etcd.

#include <memory>
#include <string>
#include <vector>

#include "proto/control/rpc.h"
#include "switch-ctl/rules/methods.h"

namespace ark::gray {

class Sidecars {
 public:
  // Each of `given` may be a list with commas. If there are none, $ARK_SIDECARS is taken.
  static Result<Sidecars> Named(std::vector<std::string> given);

  // Tries each until one answers. A change may so be asked for twice, which each of them bears.
  template <typename Request, typename Response>
  Result<Response> Call(rpc::Method<Request, Response> method, const Request& request) {
    Response response;
    ARK_TRY(CallAny(method.path, request, response));
    return response;
  }
  // To the one that last answered.
  const std::shared_ptr<RpcChannel>& channel() const { return channels_.front(); }

 private:
  Status CallAny(const char* path, const RpcMessage& request, RpcMessage& response);

  std::vector<std::shared_ptr<RpcChannel>> channels_;
};

}  // namespace ark::gray
