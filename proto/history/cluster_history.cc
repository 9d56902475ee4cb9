#include "proto/history/cluster_history.h"

#include "proto/cluster_map.h"
#include "proto/control/manager_client.h"
#include "proto/history/policy.h"

namespace ark {
namespace {

template <typename Stores>
HistoryClient ClientOf(const Stores& stores) {
  std::vector<std::string> addresses;
  std::vector<std::string> down;
  for (const v1::StoreRecord& store : stores) {
    addresses.push_back(store.rpc_address());
    if (!store.up()) down.push_back(store.rpc_address());
  }
  return HistoryClient::Connect(addresses, down);
}

}  // namespace

VolumeFacts FactsOf(const v1::VolumeRecord& record, ClusterId cluster, WallTime as_of) {
  return {.cluster = cluster,
          .volume = VolumeId(record.id()),
          .name = record.name(),
          .size = record.size(),
          .created = WallTime(Duration(record.created_ns())),
          .writer_epoch = WriterEpoch(record.writer_epoch()),
          .as_of = as_of,
          .revision = record.revision(),
          .policy = record.protect() ? record.retention() : std::string(kNoPolicy),
          .created_size = record.created_size(),
          .lanes = static_cast<std::uint32_t>(std::max(record.lanes_size(), 1)),
          .removed = WallTime(Duration(record.removed_ns())),
          .staged = !record.staged_for().empty(),
          .restored = record.has_parent(),
          .parent_pin = record.parent().pin(),
          .first_epoch = WriterEpoch(record.parent().first_epoch()),
          .group = record.group()};
}

Result<ClusterHistory> LocateHistory(ManagerClient& manager, const std::string& name) {
  if (!name.empty()) {
    v1::GetVolumeRequest request;
    request.set_name(name);
    request.set_include_removed(true);
    const WallTime asked = SystemClock().WallNow();
    const auto found = manager.Call(manager_rpc::kGetVolume, request);
    if (found) {
      ARK_ASSIGN(const auto map, DecodeMap(found->map()));
      return ClusterHistory{ClientOf(found->stores()),
                            FactsOf(found->volume(), map.cluster, asked)};
    }
    if (!found.Is(ErrorCode::kNotFound)) return found.error();
  }
  ARK_ASSIGN(const auto catalog, manager.Call(manager_rpc::kGetCatalog, {}));
  return ClusterHistory{ClientOf(catalog.stores()), std::nullopt};
}

}  // namespace ark
