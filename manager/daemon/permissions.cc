#include "manager/daemon/permissions.h"

#include <fmt/format.h>

#include <map>

#include "proto/control/admin_client.h"

namespace ark {
namespace {

// A manager can make itself any credential, and may pass an administrator's call on.
constexpr Role kAdministers = Role::kAdministrator | Role::kManager;
constexpr Role kAttaches = kAdministers | Role::kHypervisor;

Status RequireAdministrator(const Identity& caller, std::string_view what) {
  if (caller.Is(kAdministers)) return {};
  return Error(ErrorCode::kDenied,
               fmt::format("permission denied: '{}' has the role {}, and {} takes administrator",
                           caller.name, NameOf(caller.role, " and "), what));
}

template <typename Request>
std::string VolumeOf(const Request& request) {
  return request.name().empty() ? fmt::format("volume {:x}", request.id())
                                : fmt::format("volume '{}'", request.name());
}

// Without the changes that agents and libvirt's hooks make.
v1::VolumeChange Privileged(v1::VolumeChange change) {
  change.clear_id();
  change.clear_name();
  change.clear_publish();
  change.clear_group();
  change.clear_parent_filled();
  change.clear_freed();
  return change;
}

template <typename Part>
void NameVolume(const VolumeLookup& find, Part& part) {
  if (part.id() == 0) return;
  v1::GetVolumeRequest get;
  get.set_id(part.id());
  part.set_name(find(get).value_or(v1::VolumeAndMap()).volume().name());
}

}  // namespace

Role CallersOf(std::string_view method) {
  namespace rpc = manager_rpc;
  static const std::map<std::string_view, Role> callers{
      {rpc::kGetVolume.path, Role::kAnyMember},
      {rpc::kListVolumes.path, Role::kAnyMember},
      {rpc::kGetCatalog.path, Role::kAnyMember},
      {rpc::kGetStatus.path, Role::kAnyMember},
      {rpc::kGetTopology.path, Role::kAnyMember},
      {rpc::kGetRebalance.path, Role::kAnyMember},
      {rpc::kInspect.path, Role::kAnyMember},
      // These two also only read; see Vet().
      {rpc::kChangeSettings.path, Role::kAnyMember},
      {rpc::kChangeMaintenance.path, Role::kAnyMember},
      {rpc::kCreateVolume.path, kAttaches},
      {rpc::kResizeVolume.path, kAttaches},
      {rpc::kUpdateVolumes.path, kAttaches},
      {rpc::kAcquireWriter.path, kAttaches},
      {rpc::kReleaseWriter.path, kAttaches},
      {rpc::kAgentSession, Role::kHypervisor},
      {rpc::kRegisterDevice.path, Role::kStorage},
      {rpc::kRegisterStore.path, Role::kStorage},
      {rpc::kServerSession, Role::kStorage},
      {rpc::kStoreSession, Role::kStorage},
      {rpc::kRemoveVolume.path, kAdministers},
      {rpc::kCreatePool.path, kAdministers},
      {rpc::kSetPool.path, kAdministers},
      {rpc::kRemovePool.path, kAdministers},
      {rpc::kChangeDevice.path, kAdministers},
      {rpc::kChangeStore.path, kAdministers},
      {rpc::kRemoveNode.path, kAdministers},
      {rpc::kStartScrub.path, kAdministers}};
  const auto found = callers.find(method);
  return found == callers.end() ? Role::kNobody : found->second;
}

Status CheckSpeaksFor(const Identity& caller, const std::string& agent) {
  if (caller.Is(kAdministers) || caller.name == agent) return {};
  return Error(ErrorCode::kDenied,
               fmt::format("permission denied: the credential of node '{}' cannot act as node '{}'",
                           caller.name, agent));
}

v1::UpdateVolumesRequest Named(const VolumeLookup& find, v1::UpdateVolumesRequest request) {
  for (v1::VolumeChange& change : *request.mutable_changes()) {
    const bool audited = change.has_new_name() || change.has_protect() || change.has_retention();
    if (audited) NameVolume(find, change);
  }
  return request;
}

v1::RemoveVolumeRequest Named(const VolumeLookup& find, v1::RemoveVolumeRequest request) {
  NameVolume(find, request);
  for (v1::RemoveVolumeRequest& other : *request.mutable_others()) NameVolume(find, other);
  return request;
}

// A lock cannot be undone.
Status Vet(const v1::CreateVolumeRequest& request, RpcCall& call) {
  for (const v1::CreateVolumeRequest& other : request.others()) ARK_TRY(Vet(other, call));
  if (request.retention().empty()) return {};
  return RequireAdministrator(call.caller(), "choosing how long history is kept");
}

Status Vet(const v1::UpdateVolumesRequest& request, RpcCall& call) {
  std::vector<std::string> acts;
  bool privileged = false;
  for (const v1::VolumeChange& change : request.changes()) {
    privileged = privileged || Privileged(change).ByteSizeLong() > 0;
    if (change.has_new_name()) {
      acts.push_back(fmt::format("rename {} to '{}'", VolumeOf(change), change.new_name()));
    }
    if (change.has_protect() && !change.protect()) {
      acts.push_back(fmt::format("stop the history of {}", VolumeOf(change)));
    } else if (change.has_retention()) {
      acts.push_back(
          fmt::format("set the policy of {} to {}", VolumeOf(change), change.retention()));
    }
  }
  call.Audit(fmt::to_string(fmt::join(acts, "; ")));
  if (!privileged) return {};
  return RequireAdministrator(call.caller(), "changing a volume's name, policy or limits");
}

Status Vet(const v1::RemoveVolumeRequest& request, RpcCall& call) {
  std::string act = (request.has_successor() ? "revert " : "remove ") + VolumeOf(request);
  for (const v1::RemoveVolumeRequest& other : request.others()) act += ", " + VolumeOf(other);
  call.Audit(std::move(act));
  return {};
}

Status Vet(const v1::AcquireWriterRequest& request, RpcCall& call) {
  return CheckSpeaksFor(call.caller(), request.holder().agent());
}

Status Vet(const v1::SetPoolRequest& request, RpcCall& call) {
  call.Audit(fmt::format("set pool '{}' to {}", request.name(),
                         v1::PoolEncryption_Name(request.encryption())));
  return {};
}

Status Vet(const v1::RemovePoolRequest& request, RpcCall& call) {
  call.Audit(fmt::format("remove pool '{}'", request.name()));
  return {};
}

Status Vet(const v1::ChangeDeviceRequest& request, RpcCall& call) {
  call.Audit(
      fmt::format("{} device '{}'", request.Action_Name(request.action()), request.device()));
  return {};
}

Status Vet(const v1::ChangeStoreRequest& request, RpcCall& call) {
  call.Audit(fmt::format("{} store '{}'", request.Action_Name(request.action()), request.store()));
  return {};
}

Status Vet(const v1::RemoveNodeRequest& request, RpcCall& call) {
  call.Audit(fmt::format("remove node '{}'", request.host()));
  return {};
}

Status Vet(const v1::ChangeMaintenanceRequest& request, RpcCall& call) {
  if (request.action() == v1::ChangeMaintenanceRequest::CHECK) return {};
  return RequireAdministrator(call.caller(), "maintenance");
}

Status Vet(const v1::ChangeSettingsRequest& request, RpcCall& call) {
  v1::ChangeSettingsRequest changes = request;
  changes.clear_request_id();
  if (changes.ByteSizeLong() == 0) return {};
  call.Audit("change the cluster's settings");
  return RequireAdministrator(call.caller(), "changing the cluster's settings");
}

}  // namespace ark
