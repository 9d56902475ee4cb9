#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/loop.h"
#include "proto/cluster_state.h"
#include "proto/control/admin.pb.h"
#include "proto/control/key_value_store.h"
#include "proto/control/manager.pb.h"

namespace ark {

class Leader;

struct ManagerOptions {
  // A manager that starts under the leader's name replaces it without waiting for its lease.
  std::string name = "manager";
  std::string address{};
  // Different at every start. A new cluster takes it as its id.
  std::uint64_t instance = 1;
  // If not zero, a cluster that never had a pool gets one when this many devices have registered.
  std::uint32_t default_pool_devices = 0;
  std::uint32_t expected_stores = 0;
  // A pool doubles its groups until each server has this many, unless all servers hold everything.
  std::uint32_t groups_per_server = 32;
};

// One manager: stands for election and, while it leads, serves the calls of manager.proto and
// admin.proto. It makes no system calls, and is used only on its loop's thread. It outlives its
// tasks; destroying a task does not withdraw the change that it asked for.
class Manager {
 public:
  // `on_change` is called whenever state(), GetCatalog() or ProbeOf() may have changed. It may call
  // the const methods.
  Manager(Loop& loop, KeyValueStore& store, ManagerOptions options,
          std::function<void()> on_change);
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  ~Manager();

  // kBehind on standby, or kUnavailable without etcd. Every call below then fails likewise.
  Status Leading() const;
  // Null unless leading.
  std::shared_ptr<const ClusterState> state() const;

  // kDenied if the server is unknown or removed, or has registered again since.
  Status Report(const ServerReport& report);
  Status Report(const v1::AgentHeartbeat& heartbeat);
  Status Report(const v1::StoreHeartbeat& heartbeat);
  void ConnectionLost(ServerId server, std::uint64_t incarnation);
  void AgentLost(const std::string& agent);
  void StoreLost(std::uint32_t store);
  // For Catalog.probe.
  std::uint64_t ProbeOf(const std::string& agent) const;

  // volumes.cc. AcquireWriter() and RemoveVolume() give kBehind while they wait for the holder's
  // agent: ask again.
  Task<Result<v1::VolumeRecord>> CreateVolume(v1::CreateVolumeRequest request);
  Result<v1::VolumeAndMap> GetVolume(const v1::GetVolumeRequest& request) const;
  Result<v1::VolumeList> ListVolumes(const v1::ListVolumesRequest& request) const;
  Task<Result<v1::VolumeRecord>> ResizeVolume(v1::ResizeVolumeRequest request);
  Task<Result<v1::VolumeList>> UpdateVolumes(v1::UpdateVolumesRequest request);
  Task<Result<v1::VolumeRecord>> RemoveVolume(v1::RemoveVolumeRequest request);
  Task<Result<v1::VolumeAndMap>> AcquireWriter(v1::AcquireWriterRequest request);
  Task<Result<v1::VolumeRecord>> ReleaseWriter(v1::ReleaseWriterRequest request);
  Result<v1::Catalog> GetCatalog(const v1::Nothing& request = {}) const;

  // topology.cc.
  Task<Result<v1::RegisterDeviceResponse>> RegisterDevice(v1::RegisterDeviceRequest request);
  Task<Result<v1::RegisterStoreResponse>> RegisterStore(v1::RegisterStoreRequest request);
  Task<Result<v1::PoolRecord>> CreatePool(v1::CreatePoolRequest request);
  Task<Result<v1::PoolRecord>> SetPool(v1::SetPoolRequest request);
  Task<Result<v1::PoolRecord>> RemovePool(v1::RemovePoolRequest request);
  Task<Result<v1::DeviceRecord>> ChangeDevice(v1::ChangeDeviceRequest request);
  Task<Result<v1::RemoveNodeResponse>> RemoveNode(v1::RemoveNodeRequest request);
  Task<Result<v1::ClusterSettings>> ChangeSettings(v1::ChangeSettingsRequest request);
  Task<Result<v1::ScrubRecord>> StartScrub(v1::StartScrubRequest request);

  // maintenance.cc.
  Task<Result<v1::Maintenance>> ChangeMaintenance(v1::ChangeMaintenanceRequest request);

  // stores.cc.
  Task<Result<v1::ChangeStoreResponse>> ChangeStore(v1::ChangeStoreRequest request);

  // status.cc.
  Task<Result<v1::ClusterStatus>> GetStatus(v1::Nothing request = {});

  // inventory.cc.
  Result<v1::Topology> GetTopology(const v1::GetTopologyRequest& request = {}) const;
  Result<v1::Rebalance> GetRebalance(const v1::GetRebalanceRequest& request) const;

 private:
  Result<std::shared_ptr<Leader>> AsLeader() const;
  Task<> Run();
  // Returns why this manager does not lead, or no longer does.
  Task<Error> Campaign();
  Task<Error> KeepLease(KeyValueStore::Lease lease);
  Task<Status> CheckStillElected();

  Loop& loop_;
  KeyValueStore& store_;
  const ManagerOptions options_;
  const std::function<void()> on_change_;
  bool has_campaigned_ = false;
  Error not_leading_;
  std::shared_ptr<Leader> leader_;
  Task<> running_;
};

}  // namespace ark
