#include "cli/history/groups.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "cli/session.h"
#include "proto/history/cluster_history.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

using Names = std::vector<std::string>;

// Adopted stores know volumes that the manager does not. If none answers, whatever is asked next
// says so.
std::vector<VolumeFacts> AskStores(const v1::Catalog& catalog) {
  const bool some_up = std::ranges::any_of(catalog.stores(), &v1::StoreRecord::up);
  std::vector<std::shared_ptr<StoreApi>> stores;
  for (const v1::StoreRecord& store : catalog.stores()) {
    stores.push_back(store.up() || !some_up ? ConnectStore(store.rpc_address())
                                            : ConnectDownStore(store.rpc_address()));
  }
  return StoredVolumes(stores).value_or(std::vector<VolumeFacts>());
}

}  // namespace

Result<std::map<std::string, Names>> ListGroups(ManagerClient& manager) {
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  std::map<std::string, Names> groups;
  for (const v1::VolumeRecord& volume : list.volumes()) {
    if (!volume.group().empty()) groups[volume.group()].push_back(volume.name());
  }
  return groups;
}

Result<Roster> FindGroup(ManagerClient& manager, const std::string& name) {
  const auto found = FindVolume(manager, name);
  if (found) return Roster();
  if (!found.Is(ErrorCode::kNotFound)) return found.error();
  ARK_ASSIGN(const v1::Catalog catalog, manager.Call(manager_rpc::kGetCatalog, {}));
  std::vector<VolumeFacts> volumes = AskStores(catalog);
  v1::ListVolumesRequest request;
  request.set_include_removed(true);
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, request));
  // The manager's records replace the stores', which may be behind.
  const ClusterId cluster(catalog.cluster());
  std::set<VolumeId> known;
  for (const v1::VolumeRecord& volume : list.volumes()) known.insert(VolumeId(volume.id()));
  std::erase_if(volumes, [&](const VolumeFacts& volume) {
    return volume.cluster == cluster &&
           (known.contains(volume.volume) || volume.removed == WallTime{});
  });
  for (const v1::VolumeRecord& volume : list.volumes()) {
    volumes.push_back(FactsOf(volume, cluster, {}));
  }
  Roster roster = RosterOf(name, volumes);
  ARK_TRY(CheckNotReused(name, roster));
  return roster;
}

Result<Names> DisksOf(ManagerClient& manager, const std::string& name) {
  if (FindVolume(manager, name)) return Names{name};
  ARK_ASSIGN(auto groups, ListGroups(manager));
  if (groups.contains(name)) return groups[name];
  ARK_ASSIGN(const Roster roster, FindGroup(manager, name));
  return roster.disks.empty() ? Names{name} : roster.disks;
}

Result<Names> DisksOf(const HistoryClient& stores, const std::string& name) {
  ARK_ASSIGN(Names members, stores.MembersOf(name));
  if (members.empty()) members.push_back(name);
  return members;
}

void TellStores(ManagerClient& manager, const Names& disks) {
  for (const std::string& disk : disks) {
    if (const auto history = LocateHistory(manager, disk)) {
      std::ignore = history->client.GetTimeline(disk, history->live);
    }
  }
}

}  // namespace ark
