#pragma once

// The operators' methods, for ManagerClient::Call().

#include "proto/control/admin.pb.h"
#include "proto/control/manager_client.h"

namespace ark::manager_rpc {

// clang-format off
inline constexpr Method<v1::GetTopologyRequest, v1::Topology> kGetTopology{"/ark.v1.Admin/GetTopology"};
inline constexpr Method<v1::CreatePoolRequest, v1::PoolRecord> kCreatePool{"/ark.v1.Admin/CreatePool"};
inline constexpr Method<v1::SetPoolRequest, v1::PoolRecord> kSetPool{"/ark.v1.Admin/SetPool"};
inline constexpr Method<v1::RemovePoolRequest, v1::PoolRecord> kRemovePool{"/ark.v1.Admin/RemovePool"};
inline constexpr Method<v1::ChangeDeviceRequest, v1::DeviceRecord> kChangeDevice{"/ark.v1.Admin/ChangeDevice"};
inline constexpr Method<v1::ChangeStoreRequest, v1::ChangeStoreResponse> kChangeStore{"/ark.v1.Admin/ChangeStore"};
inline constexpr Method<v1::RemoveNodeRequest, v1::RemoveNodeResponse> kRemoveNode{"/ark.v1.Admin/RemoveNode"};
inline constexpr Method<v1::ChangeMaintenanceRequest, v1::Maintenance> kChangeMaintenance{"/ark.v1.Admin/ChangeMaintenance"};
inline constexpr Method<v1::InspectRequest, v1::Inspection> kInspect{"/ark.v1.Admin/Inspect"};
inline constexpr Method<v1::GetRebalanceRequest, v1::Rebalance> kGetRebalance{"/ark.v1.Admin/GetRebalance"};
inline constexpr Method<v1::ChangeSettingsRequest, v1::ClusterSettings> kChangeSettings{"/ark.v1.Admin/ChangeSettings"};
inline constexpr Method<v1::StartScrubRequest, v1::ScrubRecord> kStartScrub{"/ark.v1.Admin/StartScrub"};
// clang-format on

}  // namespace ark::manager_rpc
