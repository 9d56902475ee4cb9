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

Pool GetPool(Decoder& in, const ClusterMap& map) {
  Pool pool{in.Get<PoolId>(), in.Get<std::uint8_t>(), in.Get<std::uint32_t>()};
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    pool.groups.push_back({in.Get<GroupEpoch>(), GetServers(in, map), GetServers(in, map),
                           GetServers(in, map), GetServers(in, map)});
  }
  in.Require(pool.replicas >= 1 && std::has_single_bit(pool.groups.size()) &&
             std::has_single_bit(pool.shard_bytes) && pool.shard_bytes >= 256 * kKiB &&
             pool.shard_bytes <= 32 * kMiB);
  return pool;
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
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    map.pools.push_back(GetPool(in, map));
  }
  const std::uint32_t crc = Crc32c(AsBytes(bytes).first(bytes.size() - in.remaining()));
  in.Require(IdsAscend(map.pools) && in.Get<std::uint32_t>() == crc && in.remaining() == 0);
  if (!in.ok()) return Error(ErrorCode::kCorrupt, "the cluster map is damaged");
  return map;
}

}  // namespace ark
