#pragma once

// Who may ask what of a manager, and what of it goes to the audit log.

#include <functional>
#include <string_view>

#include "proto/control/admin.pb.h"
#include "proto/control/manager.pb.h"
#include "proto/control/rpc.h"

namespace ark {

// Nobody, for a method that is not listed.
Role CallersOf(std::string_view method);

// kDenied if the caller is a hypervisor of another name.
Status CheckSpeaksFor(const Identity& caller, const std::string& agent);

// A request may give a volume's id alone, or beside any name. The audit log wants the true one.
using VolumeLookup = std::function<Result<v1::VolumeAndMap>(const v1::GetVolumeRequest&)>;
v1::UpdateVolumesRequest Named(const VolumeLookup& find, v1::UpdateVolumesRequest request);
v1::RemoveVolumeRequest Named(const VolumeLookup& find, v1::RemoveVolumeRequest request);

// What depends on the request, for a caller that CallersOf() has admitted.
inline Status Vet(const RpcMessage& /*request*/, RpcCall& /*call*/) { return {}; }
Status Vet(const v1::CreateVolumeRequest& request, RpcCall& call);
Status Vet(const v1::UpdateVolumesRequest& request, RpcCall& call);
Status Vet(const v1::RemoveVolumeRequest& request, RpcCall& call);
Status Vet(const v1::AcquireWriterRequest& request, RpcCall& call);
Status Vet(const v1::SetPoolRequest& request, RpcCall& call);
Status Vet(const v1::RemovePoolRequest& request, RpcCall& call);
Status Vet(const v1::ChangeDeviceRequest& request, RpcCall& call);
Status Vet(const v1::ChangeStoreRequest& request, RpcCall& call);
Status Vet(const v1::RemoveNodeRequest& request, RpcCall& call);
Status Vet(const v1::ChangeMaintenanceRequest& request, RpcCall& call);
Status Vet(const v1::ChangeSettingsRequest& request, RpcCall& call);

}  // namespace ark
