#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/ids.h"
#include "base/result.h"

namespace ark {

// Spreads shards over groups; fixed for ever, and given in docs/formats/cluster-map.md.
std::uint64_t PlacementHash(ShardKey key);

// The placement hashes of one group, both ends included.
struct HashRange {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
  bool Contains(std::uint64_t hash) const { return first <= hash && hash <= last; }
};

struct GroupKey {
  PoolId pool{};
  std::uint32_t index = 0;
  friend constexpr auto operator<=>(const GroupKey&, const GroupKey&) = default;
};

// The epoch rises whenever `in_sync` or `joining` changes, a member of either restarts, or the
// group splits. The rules that a change must obey are in docs/architecture.md.
struct Group {
  GroupEpoch epoch{};
  // Each has every acknowledged write. The first is the primary. Empty only before first placement.
  std::vector<ServerId> in_sync{};
  // Being brought up to date by the primary.
  std::vector<ServerId> joining{};
  // Where the group should end up, preferred primary first.
  std::vector<ServerId> target{};
  // Those who left `in_sync` as it fell below the write quorum. Such a group serves nobody, so they
  // still have every acknowledged write, and return straight to `in_sync`. Empty otherwise.
  std::vector<ServerId> standby{};

  // In sync or joining.
  bool HasMember(ServerId server) const;
  friend bool operator==(const Group&, const Group&) = default;
};

// Of a pool's data on the network. Automatic means everywhere but on loopback.
enum class Encryption : std::uint8_t { kAuto = 0, kOn = 1, kOff = 2 };

struct Pool {
  PoolId id{};
  std::uint8_t replicas = 3;
  std::uint32_t shard_bytes = 0;  // A power of two from 256 KiB to 32 MiB.
  // A power of two. The top bits of the hash pick one, so group g splits into 2g and 2g + 1.
  std::vector<Group> groups{};
  // Whoever changes it raises the epoch of each group, by which running clients learn of it.
  Encryption encryption = Encryption::kAuto;
  // Where its volumes live, if not on chunk servers. Such a pool needs no groups. Not secret.
  std::string external{};

  std::uint32_t GroupOf(ShardKey key) const;
  HashRange HashesOf(std::uint32_t group) const;
  // The in-sync members needed to serve clients.
  std::size_t write_quorum() const { return replicas >= 3 ? 2 : 1; }
  friend bool operator==(const Pool&, const Pool&) = default;
};

struct Server {
  ServerId id{};
  std::string address{};
  std::uint64_t incarnation = 0;  // Rises at every start.
  bool up = false;
  std::string rdma_address{};  // Empty without RDMA.
  friend bool operator==(const Server&, const Server&) = default;
};

// All that clients and chunk servers need to find a shard.
struct ClusterMap {
  ClusterId cluster{};
  std::uint64_t version = 0;      // Rises with every change.
  std::vector<Server> servers{};  // Sorted by id.
  std::vector<Pool> pools{};      // Sorted by id.

  const Server* FindServer(ServerId id) const;
  const Pool* FindPool(PoolId id) const;
  const Group* FindGroup(GroupKey key) const;
  // Automatic for a pool that it does not have.
  Encryption EncryptionOf(PoolId id) const;
  friend bool operator==(const ClusterMap&, const ClusterMap&) = default;
};

// The one encoding, used in etcd, over gRPC, on the agent's socket and on the data path.
std::string EncodeMap(const ClusterMap& map);
// A decoded map obeys the limits above, and its groups name only servers that it lists.
Result<ClusterMap> DecodeMap(std::string_view bytes);

}  // namespace ark
