#include "proto/cluster_map.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr std::uint32_t kMagic = 0x4d4b5241;  // "ARKM"
constexpr std::uint32_t kVersion = 1;
// An empty group takes nine times as much memory as it does of the message.
constexpr std::size_t kGroupsMax = 256 * kKiB;

// The finaliser of SplitMix64.
std::uint64_t Mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <typename Item, typename Key>
const Item* FindById(const std::vector<Item>& items, Key id) {
  const auto found = std::ranges::lower_bound(items, id, {}, &Item::id);
  return found != items.end() && found->id == id ? &*found : nullptr;
}

template <typename Item>
bool IdsAscend(const std::vector<Item>& items) {
  return std::ranges::adjacent_find(items, std::greater_equal{}, &Item::id) == items.end();
}

void PutServers(Encoder& out, const std::vector<ServerId>& servers) {
  out.Put(static_cast<std::uint8_t>(servers.size()));
  for (const ServerId server : servers) out.Put(server);
}

std::vector<ServerId> GetServers(Decoder& in, const ClusterMap& map) {
  std::vector<ServerId> servers(in.Get<std::uint8_t>());
  for (ServerId& server : servers) {
    server = in.Get<ServerId>();
    in.Require(map.FindServer(server) != nullptr);
  }
  return servers;
}

Pool GetPool(Decoder& in, const ClusterMap& map, std::size_t& groups) {
  Pool pool{in.Get<PoolId>(), in.Get<std::uint8_t>(), in.Get<std::uint32_t>()};
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    in.Require(++groups <= kGroupsMax);
    pool.groups.push_back({in.Get<GroupEpoch>(), GetServers(in, map), GetServers(in, map),
                           GetServers(in, map), GetServers(in, map)});
  }
  in.Require(pool.replicas >= 1 && std::has_single_bit(pool.shard_bytes) &&
             pool.shard_bytes >= 256 * kKiB && pool.shard_bytes <= 32 * kMiB);
  return pool;
}

// What only some servers and pools have. A reader skips the kinds that it does not know, so a
// guest's old libark outlives new ones.
enum class Extra : std::uint8_t { kEncryption = 1, kExternal = 2, kRdmaAddress = 3 };

void PutExtra(Encoder& out, Extra kind, std::uint32_t id, std::string_view value) {
  if (value.empty()) return;
  out.Put(kind, id);
  out.PutString(value);
}

void PutExtras(Encoder& out, const ClusterMap& map) {
  for (const Pool& pool : map.pools) {
    if (pool.encryption != Encryption::kAuto) {
      PutExtra(out, Extra::kEncryption, pool.id.value, AsText(BytesOf(pool.encryption)));
    }
    PutExtra(out, Extra::kExternal, pool.id.value, pool.external);
  }
  for (const Server& server : map.servers) {
    PutExtra(out, Extra::kRdmaAddress, server.id.value, server.rdma_address);
  }
}

template <typename Item>
Item* Owner(Decoder& in, std::vector<Item>& items, std::uint32_t id) {
  const auto raw_id = [](const Item& item) { return std::uint32_t{item.id.value}; };
  const auto found = std::ranges::lower_bound(items, id, {}, raw_id);
  in.Require(found != items.end() && raw_id(*found) == id);
  return in.ok() ? &*found : nullptr;
}

void GetExtra(Decoder& in, ClusterMap& map) {
  const auto kind = in.Get<Extra>();
  const auto id = in.Get<std::uint32_t>();
  std::string value = in.GetString();
  if (kind == Extra::kEncryption) {
    in.Require(value == "\1" || value == "\2");
    if (Pool* pool = Owner(in, map.pools, id))
      pool->encryption = LoadAs<Encryption>(AsBytes(value));
  } else if (kind == Extra::kExternal) {
    if (Pool* pool = Owner(in, map.pools, id)) pool->external = std::move(value);
  } else if (kind == Extra::kRdmaAddress) {
    if (Server* server = Owner(in, map.servers, id)) server->rdma_address = std::move(value);
  }
}

}  // namespace

std::uint64_t PlacementHash(ShardKey key) {
  return Mix(Mix(key.volume.value) + key.index * 0x9e3779b97f4a7c15);
}

bool Group::HasMember(ServerId server) const {
  return std::ranges::count(in_sync, server) + std::ranges::count(joining, server) > 0;
}

std::uint32_t Pool::GroupOf(ShardKey key) const {
  // In two steps, as one group would make it a shift by 64.
  return static_cast<std::uint32_t>(PlacementHash(key) >> 1 >>
                                    (63 - std::countr_zero(groups.size())));
}

HashRange Pool::HashesOf(std::uint32_t group) const {
  const int bits = std::countr_zero(groups.size());
  const std::uint64_t first = std::uint64_t{group} << 1 << (63 - bits);
  return {first, first | (~std::uint64_t{0} >> bits)};
}

const Server* ClusterMap::FindServer(ServerId id) const { return FindById(servers, id); }
const Pool* ClusterMap::FindPool(PoolId id) const { return FindById(pools, id); }

const Group* ClusterMap::FindGroup(GroupKey key) const {
  const Pool* pool = FindPool(key.pool);
  return pool != nullptr && key.index < pool->groups.size() ? &pool->groups[key.index] : nullptr;
}

Encryption ClusterMap::EncryptionOf(PoolId id) const {
  const Pool* pool = FindPool(id);
  return pool != nullptr ? pool->encryption : Encryption::kAuto;
}

std::string EncodeMap(const ClusterMap& map) {
  Encoder out;
  out.Put(kMagic, kVersion, map.cluster, map.version);
  out.Put(static_cast<std::uint32_t>(map.servers.size()));
  for (const Server& server : map.servers) {
    out.Put(server.id, server.incarnation, static_cast<std::uint8_t>(server.up));
    out.PutString(server.address);
  }
  out.Put(static_cast<std::uint32_t>(map.pools.size()));
  for (const Pool& pool : map.pools) {
    out.Put(pool.id, pool.replicas, pool.shard_bytes);
    out.Put(static_cast<std::uint32_t>(pool.groups.size()));
    for (const Group& group : pool.groups) {
      out.Put(group.epoch);
      PutServers(out, group.in_sync);
      PutServers(out, group.joining);
      PutServers(out, group.target);
      PutServers(out, group.standby);
    }
  }
  PutExtras(out, map);
  out.Put(Crc32c(out.bytes()));
  return out.Take();
}

Result<ClusterMap> DecodeMap(std::string_view bytes) {
  Decoder in(AsBytes(bytes));
  if (in.Get<std::uint32_t>() != kMagic) return Error(ErrorCode::kCorrupt, "not a cluster map");
  if (const auto version = in.Get<std::uint32_t>(); version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("cluster map format {} is unknown; this program reads format {}",
                             version, kVersion));
  }
  ClusterMap map{in.Get<ClusterId>(), in.Get<std::uint64_t>()};
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    Server& server = map.servers.emplace_back();
    server.id = in.Get<ServerId>();
    server.incarnation = in.Get<std::uint64_t>();
    server.up = in.Get<std::uint8_t>() != 0;
    server.address = in.GetString();
  }
  in.Require(IdsAscend(map.servers));
  std::size_t groups = 0;
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    map.pools.push_back(GetPool(in, map, groups));
  }
  in.Require(IdsAscend(map.pools));
  while (in.ok() && in.remaining() > sizeof(std::uint32_t)) GetExtra(in, map);
  for (const Pool& pool : map.pools) {
    in.Require(std::has_single_bit(pool.groups.size()) ||
               (pool.groups.empty() && !pool.external.empty()));
  }
  const std::uint32_t crc = Crc32c(AsBytes(bytes).first(bytes.size() - in.remaining()));
  in.Require(in.Get<std::uint32_t>() == crc && in.remaining() == 0);
  if (!in.ok()) return Error(ErrorCode::kCorrupt, "the cluster map is damaged");
  return map;
}

}  // namespace ark
