// The manager's calls that change devices, stores, pools and settings.

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/text/names.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "manager/bounds.h"
#include "manager/external_pools.h"
#include "manager/leader.h"

namespace ark {
namespace {

constexpr int kServersPerDeviceMax = 64;
constexpr std::size_t kServersMax = 8192;
// Every address is in the map, which must fit one transaction.
constexpr std::size_t kOfferBytesMax = 160;
constexpr std::size_t kStoresMax = 1024;
constexpr std::size_t kPoolsMax = 256;
constexpr std::size_t kExternalBytesMax = 1024;
constexpr std::size_t kRegistrationBytesMax = 16 * kKiB;
constexpr Duration kSettingMax = 3650 * 86400s;

// kFenced lets `ark-chunk --force` erase the device, so it is for a verdict on the device alone.
Status CheckOffer(const v1::RegisterDeviceRequest& request, const Records& records) {
  if (request.cluster() != 0 && request.cluster() != records.head.cluster()) {
    return Error(ErrorCode::kFenced,
                 fmt::format("device {} belongs to cluster {:016x}, but this is cluster {:016x}",
                             Quote(request.path()), request.cluster(), records.head.cluster()));
  }
  const bool usable = std::ranges::all_of(request.servers(), [](const v1::ServerOffer& offer) {
    return offer.capacity_bytes() > 0 && !offer.address().empty() &&
           offer.ByteSizeLong() <= kOfferBytesMax;
  });
  if (request.uuid().empty() || request.host().empty() || request.servers().empty() || !usable ||
      request.servers_size() > kServersPerDeviceMax ||
      request.ByteSizeLong() > kRegistrationBytesMax) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("a device needs a uuid, a host, and 1 to {} servers, each with an "
                             "address and some capacity, in at most {} bytes",
                             kServersPerDeviceMax, kOfferBytesMax));
  }
  return {};
}

// Done in the commit that adds the new device, so that the old one's groups go straight to it.
void RetirePredecessors(const v1::RegisterDeviceRequest& request, const Records& records,
                        Change& change) {
  bool replaced_one = false;
  for (auto [id, old] : records.devices) {
    if (old.removed() || old.overwritten() || old.host() != request.host()) continue;
    if (!request.path().empty() && old.path() == request.path()) {
      old.set_overwritten(true);
    } else if (old.awaiting_replacement() && !std::exchange(replaced_one, true)) {
      old.set_draining(true);
    } else {
      continue;
    }
    old.set_awaiting_replacement(false);
    change.Put(old);
  }
}

Result<v1::DeviceRecord> FindOrAddDevice(const v1::RegisterDeviceRequest& request,
                                         const Records& records, ClusterMap& map, Change& change) {
  for (const auto& [id, device] : records.devices) {
    if (device.uuid() != request.uuid()) continue;
    if (device.removed()) {
      return Error(ErrorCode::kFenced,
                   fmt::format("device {} was removed from the cluster; wipe it to add it again",
                               Quote(request.path())));
    }
    if (device.servers_size() != request.servers_size()) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("device {} was added with {} threads, and must keep them",
                               Quote(request.path()), device.servers_size()));
    }
    return device;
  }
  if (request.cluster() != 0) {
    return Error(ErrorCode::kFenced,
                 fmt::format("the cluster has no record of device {}; is etcd from an old backup?",
                             Quote(request.path())));
  }
  if (map.servers.size() + request.servers().size() > kServersMax) {
    return Error(ErrorCode::kNoSpace, fmt::format("a cluster has at most {} servers", kServersMax));
  }
  ARK_TRY(CheckRoom(records));
  RetirePredecessors(request, records, change);
  v1::DeviceRecord device;
  device.set_id(records.devices.empty() ? 1 : records.devices.rbegin()->first + 1);
  device.set_uuid(request.uuid());
  for (int i = 0; i < request.servers_size(); ++i) {
    change.head().set_last_server(change.head().last_server() + 1);
    device.add_servers()->set_id(change.head().last_server());
    map.servers.push_back({ServerId(change.head().last_server())});
  }
  return device;
}

Result<v1::RegisterDeviceResponse> EnrolDevice(const v1::RegisterDeviceRequest& request,
                                               const Leader& leader, Change& change) {
  const Records& records = leader.records();
  ARK_TRY(CheckOffer(request, records));
  ClusterMap map = *records.map;
  ARK_ASSIGN(v1::DeviceRecord device, FindOrAddDevice(request, records, map, change));
  device.set_name(request.name());
  device.set_host(request.host());
  device.set_rack(request.rack());
  device.set_path(request.path());
  device.set_overwritten(false);

  v1::RegisterDeviceResponse response;
  response.set_cluster(records.head.cluster());
  response.set_device(device.id());
  std::vector<ServerId> restarted;
  for (int i = 0; i < request.servers_size(); ++i) {
    v1::ServerRecord& record = *device.mutable_servers(i);
    record.set_capacity_bytes(request.servers(i).capacity_bytes());
    record.set_out(false);
    record.clear_failure();
    Server& server = *std::ranges::find(map.servers, ServerId(record.id()), &Server::id);
    server = {server.id, request.servers(i).address(), server.incarnation + 1, true,
              request.servers(i).rdma_address()};
    restarted.push_back(server.id);
    v1::ServerIdentity& identity = *response.add_servers();
    identity.set_server(record.id());
    identity.set_incarnation(server.incarnation);
  }
  NoteRestart(map, restarted);
  change.Put(std::move(map));
  change.Put(device);
  return response;
}

Result<v1::RegisterStoreResponse> EnrolStore(const v1::RegisterStoreRequest& request,
                                             const Leader& leader, Change& change) {
  const auto& stores = leader.records().stores;
  v1::StoreRecord store = request.store();
  if (store.uuid().empty() || store.name().empty() ||
      store.ByteSizeLong() > kRegistrationBytesMax) {
    return Error(ErrorCode::kInvalid, "a store needs a uuid and a name");
  }
  auto known = std::ranges::find(stores, store.uuid(), [](auto& old) { return old.second.uuid(); });
  if (known == stores.end()) {
    known = std::ranges::find(stores, store.name(), [](auto& old) { return old.second.name(); });
    if (known != stores.end() && leader.stores().at(known->first).up) {
      return Error(
          ErrorCode::kExists,
          fmt::format("another store is running as {}; choose another name", Quote(store.name())));
    }
  }
  if (known == stores.end()) {
    ARK_TRY(CheckRoom(leader.records()));
    if (stores.size() >= kStoresMax) {
      return Error(ErrorCode::kNoSpace,
                   fmt::format("a cluster has at most {} stores, removed ones included; give this "
                               "one the name of a removed one",
                               kStoresMax));
    }
  }
  const std::uint32_t last = stores.empty() ? 0 : stores.rbegin()->first;
  store.set_id(known == stores.end() ? last + 1 : known->first);
  store.clear_up();
  // A store that was removed, or an empty one under an old name, starts afresh.
  store.clear_removed();
  store.set_draining(known != stores.end() && known->second.uuid() == store.uuid() &&
                     known->second.draining() && !known->second.removed());
  change.Put(store);
  v1::RegisterStoreResponse response;
  response.set_cluster(change.head().cluster());
  response.set_store(store.id());
  return response;
}

Error UnknownEncryption() { return {ErrorCode::kInvalid, "encryption is auto, on or off"}; }

Error NoSuchPool(const std::string& name) {
  return {ErrorCode::kNotFound,
          fmt::format("pool {} does not exist; see `ark pool ls`", Quote(name))};
}

Result<v1::PoolRecord> EditPool(const v1::SetPoolRequest& request, const Leader& leader,
                                Change& change) {
  const v1::PoolRecord* old = leader.records().FindPool(request.name());
  if (old == nullptr) return NoSuchPool(request.name());
  if (!v1::PoolEncryption_IsValid(request.encryption())) return UnknownEncryption();
  if (!old->external().empty()) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("pool '{}' is in Ceph; set ms_client_mode in the hosts' ceph.conf",
                             old->name()));
  }
  if (old->encryption() == request.encryption()) return *old;
  v1::PoolRecord record = *old;
  record.set_encryption(request.encryption());
  ClusterMap map = *leader.records().map;
  for (Pool& pool : map.pools) {
    if (pool.id.value != record.id()) continue;
    pool.encryption = static_cast<Encryption>(request.encryption());
    // Running clients fetch a map only when an epoch tells them to.
    for (Group& group : pool.groups) group.epoch = group.epoch.Next();
  }
  change.Put(std::move(map));
  change.Put(record);
  return record;
}

Result<v1::PoolRecord> MakePool(const v1::CreatePoolRequest& request, const Leader& leader,
                                Change& change) {
  const Records& records = leader.records();
  v1::PoolRecord pool = request.pool();
  ARK_TRY(CheckName(pool.name(), "pool"));
  if (pool.shard_bytes() == 0) pool.set_shard_bytes(kMiB);
  const auto refuse = [&](ErrorCode code, std::string_view why) {
    return Error(code, fmt::format("cannot create pool '{}': {}", pool.name(), why));
  };
  if (!v1::PoolEncryption_IsValid(pool.encryption())) return UnknownEncryption();
  if (records.FindPool(pool.name()) != nullptr) return refuse(ErrorCode::kExists, "it exists");
  if (pool.replicas() < 1 || pool.replicas() > 3 || !v1::FailureDomain_IsValid(pool.domain())) {
    return refuse(ErrorCode::kInvalid, "a pool has 1 to 3 replicas, by device, host or rack");
  }
  if (!std::has_single_bit(pool.shard_bytes()) || pool.shard_bytes() < 256 * kKiB ||
      pool.shard_bytes() > 32 * kMiB) {
    return refuse(ErrorCode::kInvalid, "the shard size must be a power of two from 256K to 32M");
  }
  if (pool.external().size() > kExternalBytesMax) {
    return refuse(ErrorCode::kInvalid, "the description of where it lies is too long");
  }
  if (!pool.host().empty() && pool.replicas() != 1) {
    return refuse(ErrorCode::kInvalid, "only a pool with one replica can be pinned to a host");
  }
  if (records.pools.size() >= kPoolsMax || records.head.last_pool() >= UINT16_MAX) {
    return refuse(ErrorCode::kNoSpace, "the cluster has too many pools");
  }
  // It could hold nothing, and would only turn the cluster's health red.
  if (const std::size_t domains = CountDomains(CandidatesOf(records.devices, pool));
      pool.external().empty() && domains < pool.replicas()) {
    return refuse(
        ErrorCode::kNoSpace,
        pool.host().empty()
            ? fmt::format("{} replicas need as many failure domains with working devices, and "
                          "there are {}; add devices, or change --replicas or --domain",
                          pool.replicas(), domains)
            : fmt::format("node {} has no working device; see `ark device ls`",
                          Quote(pool.host())));
  }
  ClusterMap map = *records.map;
  AddPool(pool, map, change);
  change.Put(std::move(map));
  return pool;
}

Result<v1::PoolRecord> DropPool(const v1::RemovePoolRequest& request, const Leader& leader,
                                Change& change) {
  const Records& records = leader.records();
  const v1::PoolRecord* pool = records.FindPool(request.name());
  if (pool == nullptr) return NoSuchPool(request.name());
  for (const auto& [name, id] : records.volume_ids) {
    if (PoolOf(VolumeId(id)).value != pool->id()) continue;
    return Error(ErrorCode::kBusy,
                 fmt::format("pool '{}' still holds volume '{}'; remove its volumes first",
                             pool->name(), name));
  }
  // One that no agent reaches may be gone for good, and must not be left standing for that.
  if (const ExternalFacts facts =
          SurveyExternal(leader, PoolId(static_cast<std::uint16_t>(pool->id())));
      facts.unfreed > 0 && !pool->external().empty() &&
      (facts.reaching > 0 || facts.cut_off.empty())) {
    return Error(ErrorCode::kBusy,
                 fmt::format("pool '{}' is still freeing the space of removed volumes; run `ark "
                             "wait` first",
                             pool->name()));
  }
  ClusterMap map = *records.map;
  std::erase_if(map.pools, [&](const Pool& entry) { return entry.id.value == pool->id(); });
  change.Put(std::move(map));
  change.ErasePool(pool->id());
  return *pool;
}

// A drain that has nowhere to go would never end.
Status CheckCanDrain(const Records& records, const v1::DeviceRecord& device) {
  auto others = records.devices;
  others.erase(device.id());
  for (const auto& [id, pool] : records.pools) {
    const std::size_t left = CountDomains(CandidatesOf(others, pool));
    if (!pool.external().empty() || left >= pool.replicas() ||
        left == CountDomains(CandidatesOf(records.devices, pool))) {
      continue;
    }
    return Error(ErrorCode::kNoSpace,
                 fmt::format("cannot drain device '{}': pool '{}' keeps {} replicas, and only {} "
                             "failure domains would be left; add a device first",
                             DeviceLabel(device), pool.name(), pool.replicas(), left));
  }
  return {};
}

// Removing a device never costs data, nor a working copy.
Status CheckCanRemove(const Leader& leader, const std::vector<v1::DeviceRecord>& leaving) {
  std::map<ServerId, const v1::DeviceRecord*> owners;
  for (const v1::DeviceRecord& device : leaving) {
    for (const v1::ServerRecord& server : device.servers()) owners[ServerId(server.id())] = &device;
  }
  const auto leaves = [&](ServerId server) { return owners.contains(server); };
  const auto remains = [&](ServerId id) {
    return !leaves(id) && !leader.records().removed_servers.contains(id);
  };
  for (const Pool& pool : leader.records().map->pools) {
    for (const Group& group : pool.groups) {
      for (const ServerId server : group.in_sync) {
        if (!leaves(server)) continue;
        const std::string label = DeviceLabel(*owners[server]);
        if (leader.health().at(server).up) {
          return Error(ErrorCode::kBusy,
                       fmt::format("device '{0}' still holds data; run `ark device drain {0}` and "
                                   "`ark wait` first",
                                   label));
        }
        if (std::ranges::none_of(group.in_sync, remains) &&
            std::ranges::none_of(group.standby, remains)) {
          return Error(ErrorCode::kBusy,
                       fmt::format("device '{}' has the only current copy of part of pool '{}'; "
                                   "bring it back, or remove that pool",
                                   label, leader.records().pools.at(pool.id.value).name()));
        }
      }
    }
  }
  return {};
}

Result<v1::DeviceRecord> AlterDevice(const v1::ChangeDeviceRequest& request, const Leader& leader,
                                     Change& change) {
  ARK_ASSIGN(v1::DeviceRecord device, leader.records().FindDevice(request.device()));
  switch (request.action()) {
    case v1::ChangeDeviceRequest::DRAIN:
      ARK_TRY(CheckCanDrain(leader.records(), device));
      device.set_draining(true);
      break;
    case v1::ChangeDeviceRequest::UNDRAIN:
      device.set_draining(false);
      device.set_awaiting_replacement(false);
      break;
    case v1::ChangeDeviceRequest::REPLACE:
      device.set_awaiting_replacement(true);
      break;
    case v1::ChangeDeviceRequest::REMOVE:
      ARK_TRY(CheckCanRemove(leader, {device}));
      device.set_removed(true);
      break;
    default:
      return Error(ErrorCode::kUnsupported, "this manager does not know that action");
  }
  change.Put(device);
  return device;
}

Result<v1::RemoveNodeResponse> DropNode(const v1::RemoveNodeRequest& request, const Leader& leader,
                                        Change& change) {
  const Records& records = leader.records();
  std::vector<v1::DeviceRecord> leaving;
  for (const auto& [id, device] : records.devices) {
    if (device.host() == request.host() && !device.removed()) leaving.push_back(device);
  }
  const bool has_agent = records.agents.contains(request.host());
  if (leaving.empty() && !has_agent) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("node {} does not exist; see `ark node ls`", Quote(request.host())));
  }
  if (has_agent && leader.agents().at(request.host()).up) {
    return Error(ErrorCode::kBusy, fmt::format("the agent of node {} is running; stop it first",
                                               Quote(request.host())));
  }
  ARK_TRY(CheckCanRemove(leader, leaving));
  for (v1::DeviceRecord& device : leaving) {
    device.set_removed(true);
    change.Put(device);
  }
  if (has_agent) change.EraseAgent(request.host());
  change.SetMaintenance(request.host(), false);
  v1::RemoveNodeResponse response;
  response.set_devices(static_cast<std::uint32_t>(leaving.size()));
  return response;
}

Result<v1::ClusterSettings> AlterSettings(const v1::ChangeSettingsRequest& request,
                                          const Leader& /*leader*/, Change& change) {
  for (const std::int64_t duration :
       {request.latency_limit_ns(), request.out_after_ns(), request.scrub_interval_ns()}) {
    if (duration < 0 || duration > kSettingMax.count()) {
      return Error(ErrorCode::kInvalid, "a setting's duration must be from zero to ten years");
    }
  }
  v1::ClusterSettings& settings = *change.head().mutable_settings();
  if (request.has_latency_limit_ns()) settings.set_latency_limit_ns(request.latency_limit_ns());
  if (request.has_repair_paused()) settings.set_repair_paused(request.repair_paused());
  if (request.has_out_after_ns()) settings.set_out_after_ns(request.out_after_ns());
  if (request.has_scrub_interval_ns()) settings.set_scrub_interval_ns(request.scrub_interval_ns());
  return settings;
}

Result<v1::ScrubRecord> BeginScrub(const v1::StartScrubRequest& /*request*/,
                                   const Leader& /*leader*/, Change& change) {
  v1::ScrubRecord& scrub = *change.head().mutable_scrub();
  scrub.set_started(scrub.started() + 1);
  return scrub;
}

}  // namespace

Task<Result<v1::RegisterDeviceResponse>> Manager::RegisterDevice(
    v1::RegisterDeviceRequest request) {
  return Mutate(AsLeader(), std::move(request), EnrolDevice);
}

Task<Result<v1::RegisterStoreResponse>> Manager::RegisterStore(v1::RegisterStoreRequest request) {
  return Mutate(AsLeader(), std::move(request), EnrolStore);
}

Task<Result<v1::PoolRecord>> Manager::CreatePool(v1::CreatePoolRequest request) {
  return Mutate(AsLeader(), std::move(request), MakePool);
}

Task<Result<v1::PoolRecord>> Manager::SetPool(v1::SetPoolRequest request) {
  return Mutate(AsLeader(), std::move(request), EditPool);
}

Task<Result<v1::PoolRecord>> Manager::RemovePool(v1::RemovePoolRequest request) {
  return Mutate(AsLeader(), std::move(request), DropPool);
}

Task<Result<v1::DeviceRecord>> Manager::ChangeDevice(v1::ChangeDeviceRequest request) {
  return Mutate(AsLeader(), std::move(request), AlterDevice);
}

Task<Result<v1::RemoveNodeResponse>> Manager::RemoveNode(v1::RemoveNodeRequest request) {
  return Mutate(AsLeader(), std::move(request), DropNode);
}

Task<Result<v1::ClusterSettings>> Manager::ChangeSettings(v1::ChangeSettingsRequest request) {
  return Mutate(AsLeader(), std::move(request), AlterSettings);
}

Task<Result<v1::ScrubRecord>> Manager::StartScrub(v1::StartScrubRequest request) {
  return Mutate(AsLeader(), std::move(request), BeginScrub);
}

}  // namespace ark
