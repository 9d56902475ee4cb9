#include "manager/daemon/front.h"

#include "manager/daemon/permissions.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

template <typename Request, typename Response>
void PassOn(RpcServer& server, ManagerClient& leaders, Method<Request, Response> method) {
  const auto handler = [&leaders, method](const Request& request,
                                          RpcCall& call) -> Result<Response> {
    // The leader will see this manager as the caller, so no check may be left to it.
    if constexpr (requires { Named(VolumeLookup(), request); }) {
      const VolumeLookup find = [&leaders](const v1::GetVolumeRequest& get) {
        return leaders.Call(manager_rpc::kGetVolume, get);
      };
      ARK_TRY(Vet(Named(find, request), call));
    } else {
      ARK_TRY(Vet(request, call));
    }
    return leaders.Call(method, request);
  };
  server.AddUnary<Request>(method.path, CallersOf(method.path), handler);
}

}  // namespace

void AddFront(RpcServer& server, ManagerClient& leaders) {
  const auto add = [&](auto... methods) { (PassOn(server, leaders, methods), ...); };
  // Not the calls of writers, for only the leader knows who holds a volume.
  namespace rpc = manager_rpc;
  add(rpc::kCreateVolume, rpc::kGetVolume, rpc::kListVolumes, rpc::kUpdateVolumes,
      rpc::kRemoveVolume, rpc::kGetCatalog, rpc::kGetStatus, rpc::kGetTopology, rpc::kCreatePool,
      rpc::kSetPool, rpc::kRemovePool, rpc::kChangeDevice, rpc::kChangeStore, rpc::kRemoveNode,
      rpc::kChangeMaintenance, rpc::kGetRebalance, rpc::kChangeSettings, rpc::kStartScrub,
      rpc::kInspect);
}

}  // namespace ark
