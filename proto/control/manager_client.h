#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "proto/control/manager.pb.h"
#include "proto/control/rpc.h"

namespace ark {

template <typename Request, typename Response>
struct Method {
  const char* path;
};

namespace manager_rpc {
// clang-format off
inline constexpr Method<v1::CreateVolumeRequest, v1::VolumeRecord> kCreateVolume{"/ark.v1.Manager/CreateVolume"};
inline constexpr Method<v1::GetVolumeRequest, v1::VolumeAndMap> kGetVolume{"/ark.v1.Manager/GetVolume"};
inline constexpr Method<v1::ListVolumesRequest, v1::VolumeList> kListVolumes{"/ark.v1.Manager/ListVolumes"};
inline constexpr Method<v1::ResizeVolumeRequest, v1::VolumeRecord> kResizeVolume{"/ark.v1.Manager/ResizeVolume"};
inline constexpr Method<v1::UpdateVolumesRequest, v1::VolumeList> kUpdateVolumes{"/ark.v1.Manager/UpdateVolumes"};
inline constexpr Method<v1::RemoveVolumeRequest, v1::VolumeRecord> kRemoveVolume{"/ark.v1.Manager/RemoveVolume"};
inline constexpr Method<v1::AcquireWriterRequest, v1::VolumeAndMap> kAcquireWriter{"/ark.v1.Manager/AcquireWriter"};
inline constexpr Method<v1::ReleaseWriterRequest, v1::VolumeRecord> kReleaseWriter{"/ark.v1.Manager/ReleaseWriter"};
inline constexpr Method<v1::RegisterDeviceRequest, v1::RegisterDeviceResponse> kRegisterDevice{"/ark.v1.Manager/RegisterDevice"};
inline constexpr Method<v1::RegisterStoreRequest, v1::RegisterStoreResponse> kRegisterStore{"/ark.v1.Manager/RegisterStore"};
inline constexpr Method<v1::Nothing, v1::Catalog> kGetCatalog{"/ark.v1.Manager/GetCatalog"};
inline constexpr Method<v1::Nothing, v1::ClusterStatus> kGetStatus{"/ark.v1.Manager/GetStatus"};
// clang-format on
inline constexpr const char* kServerSession = "/ark.v1.Manager/ServerSession";
inline constexpr const char* kAgentSession = "/ark.v1.Manager/AgentSession";
inline constexpr const char* kStoreSession = "/ark.v1.Manager/StoreSession";
}  // namespace manager_rpc

// `ark_dir`/cluster.json: {"version": 1, "managers": ["HOST:PORT", ...]}. Written atomically.
Result<std::vector<std::string>> ReadClusterConfig(const std::string& ark_dir);
Status WriteClusterConfig(const std::string& ark_dir, const std::vector<std::string>& managers);

// Random, and never zero.
std::uint64_t NewRequestId();

// Calls whichever manager leads. Safe on any thread.
class ManagerClient {
 public:
  // Longer than the wait for a silent holder's agent.
  static constexpr Duration kCallLimit = 15s;

  // Reads cluster.json for each attempt, so it need not exist yet and managers may move.
  explicit ManagerClient(std::string ark_dir) : ark_dir_(std::move(ark_dir)) {}
  explicit ManagerClient(std::vector<std::string> addresses) : addresses_(std::move(addresses)) {}

  // Blocks. Waits out an election for up to `limit`, but fails with kUnavailable at once if no
  // manager runs or none reaches etcd. After kUnavailable a change may or may not have been made:
  // to try again, set `request_id` yourself and keep it.
  template <typename Request, typename Response>
  Result<Response> Call(Method<Request, Response> method, std::type_identity_t<Request> request,
                        Duration limit = kCallLimit) {
    if constexpr (requires { request.request_id(); }) {
      if (request.request_id() == 0) request.set_request_id(NewRequestId());
    }
    Response response;
    ARK_TRY(CallLeader(method.path, request, response, limit));
    return response;
  }

  // The managers, starting with the one that last answered.
  Result<std::vector<std::string>> Addresses();
  std::shared_ptr<RpcChannel> ChannelTo(const std::string& address);

 private:
  Status CallLeader(const char* path, const RpcMessage& request, RpcMessage& response,
                    Duration limit);

  const std::string ark_dir_;
  const std::vector<std::string> addresses_;
  std::mutex mutex_;
  std::string leader_;
  std::map<std::string, std::shared_ptr<RpcChannel>> channels_;
};

}  // namespace ark
