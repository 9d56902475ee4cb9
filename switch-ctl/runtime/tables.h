#pragma once

// What a switch's tables hold, as values: the mirror of switch-ctl/p4/pipeline.p4. Addresses are
// IPv4 in host order, and a MAC address is the low 48 bits of its number.
//
// Updates are safe for traffic only while an id keeps its meaning: give a service, a group or a
// next hop the same id in one SwitchTables as in the one before it.

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>

#include "base/result.h"

namespace ark {

using ServiceId = std::uint8_t;
using GroupId = std::uint16_t;    // Never 0.
using NextHopId = std::uint16_t;  // Never 0.

inline constexpr std::uint32_t kTenantShards = 64;
inline constexpr std::uint32_t kGroupBuckets = 256;
inline constexpr std::uint32_t kShareSlots = 1024;
// Leads to a network interface of the switch's own Linux, unless the program was compiled with
// another CPU_PORT.
inline constexpr std::uint16_t kSwitchCpuPort = 64;
inline constexpr std::uint16_t kSwitchPortMax = 510;

// In the order in which they are filled: what is pointed at before what points, and a narrow rule
// before the wide one that it is an exception to. They are emptied in the reverse order.
enum class SwitchTable : std::uint8_t {
  kNextHop,
  kRoute,
  kBucket,
  kGrayFlow,
  kGraySource,
  kGrayDestination,
  kGrayTenant,
  kGrayShare,
  kShard,
  kVip,
};
inline constexpr std::size_t kSwitchTables = 10;

// Its name in the P4 program.
std::string_view NameOf(SwitchTable table);

// The innermost packet, with zero for what it lacks. Plain IP is of tenant 0.
struct PacketFlow {
  std::uint32_t tenant = 0;
  std::uint32_t source = 0;
  std::uint32_t destination = 0;
  std::uint16_t source_port = 0;
  std::uint16_t destination_port = 0;
  auto operator<=>(const PacketFlow&) const = default;
};

// Which fields pick a packet's bucket, and its slot in the gray share.
struct HashFields {
  bool tenant = true;
  bool source = true;
  bool destination = true;
  bool ports = true;
  bool operator==(const HashFields&) const = default;
};

struct SwitchTables {
  struct NextHop {
    std::uint16_t port = 0;
    std::uint64_t source_mac = 0;
    std::uint64_t destination_mac = 0;
    bool operator==(const NextHop&) const = default;
  };
  struct Prefix {
    std::uint32_t address = 0;  // With no bit set past the length.
    std::uint8_t length = 32;
    auto operator<=>(const Prefix&) const = default;
  };
  struct TenantPrefix {
    std::uint32_t tenant = 0;
    Prefix prefix;
    auto operator<=>(const TenantPrefix&) const = default;
  };
  // Takes the packets whose slot is below `slots`, so a wider share includes a narrower one.
  struct Share {
    GroupId group = 0;
    std::uint16_t slots = 0;  // Up to kShareSlots.
    bool operator==(const Share&) const = default;
  };
  // The first of these that matches gives the group. Any may name a stable group.
  struct Service {
    std::map<PacketFlow, GroupId> flows;      // TCP only, in one direction.
    std::map<TenantPrefix, GroupId> sources;  // The longest prefix wins.
    std::map<TenantPrefix, GroupId> destinations;
    std::map<std::uint32_t, GroupId> tenants;
    std::optional<Share> share;
    std::array<GroupId, kTenantShards> shards{};  // By the tenant's low six bits.
    bool operator==(const Service&) const = default;
  };
  struct Vip {
    ServiceId service = 0;
    HashFields hash;
    bool operator==(const Vip&) const = default;
  };

  std::map<std::uint32_t, Vip> vips;
  std::map<ServiceId, Service> services;
  std::map<GroupId, std::array<NextHopId, kGroupBuckets>> groups;
  // For all that is not for a VIP, and for the CPU's ARP.
  std::map<Prefix, NextHopId> routes;
  std::map<NextHopId, NextHop> next_hops;
  bool operator==(const SwitchTables&) const = default;
};

// Entries, indexed by SwitchTable.
using TableSizes = std::array<std::uint64_t, kSwitchTables>;
// Those of the program in switch-ctl/p4.
inline constexpr TableSizes kProgramTableSizes = {4096, 4096,   65536, 16384, 8192,
                                                  8192, 131072, 256,   16384, 256};

TableSizes CountEntries(const SwitchTables& tables);
// kNoSpace if a table would overflow. kInvalid if an id leads nowhere or a value is out of range.
Status CheckTables(const SwitchTables& tables, const TableSizes& sizes = kProgramTableSizes);

// What the pipeline does with a packet for a VIP.
struct Steering {
  SwitchTable decided_by = SwitchTable::kShard;
  std::uint32_t shard = 0;
  std::uint32_t slot = 0;
  std::uint32_t bucket = 0;
  GroupId group = 0;
  NextHopId next_hop = 0;
};
// Nothing if `vip` is none. `tables` has passed CheckTables().
std::optional<Steering> Steer(const SwitchTables& tables, std::uint32_t vip, const PacketFlow& flow,
                              bool tcp);

}  // namespace ark
