#include "switch-ctl/runtime/tables.h"

#include <fmt/core.h>

#include <boost/crc.hpp>

namespace ark {
namespace {

constexpr std::array<std::string_view, kSwitchTables> kNames = {
    "next_hop",         "route",       "bucket",     "gray_flow", "gray_source",
    "gray_destination", "gray_tenant", "gray_share", "shard",     "vip"};

Error Invalid(std::string message) { return {ErrorCode::kInvalid, std::move(message)}; }

std::uint32_t Mask(std::uint8_t length) { return length == 0 ? 0 : ~0U << (32 - length); }

Status CheckPrefix(const SwitchTables::Prefix& prefix) {
  if (prefix.length <= 32 && (prefix.address & ~Mask(prefix.length)) == 0) return {};
  return Invalid(fmt::format("{:#010x}/{} is not a prefix", prefix.address, prefix.length));
}

Status CheckService(const SwitchTables& tables, ServiceId id,
                    const SwitchTables::Service& service) {
  std::optional<GroupId> missing;
  const auto need = [&](GroupId group) {
    if (!tables.groups.contains(group)) missing = group;
  };
  for (const auto& rule : service.flows) need(rule.second);
  for (const auto* rules : {&service.sources, &service.destinations}) {
    for (const auto& [key, group] : *rules) {
      ARK_TRY(CheckPrefix(key.prefix));
      need(group);
    }
  }
  for (const auto& rule : service.tenants) need(rule.second);
  for (const GroupId group : service.shards) need(group);
  if (service.share) need(service.share->group);
  if (missing) {
    return Invalid(fmt::format("service {} names group {}, which does not exist", id, *missing));
  }
  if (service.share && service.share->slots > kShareSlots) {
    return Invalid(fmt::format("service {} has a gray share of {} slots out of {}", id,
                               service.share->slots, kShareSlots));
  }
  return {};
}

Status CheckForwarding(const SwitchTables& tables) {
  if (tables.next_hops.contains(0) || tables.groups.contains(0)) {
    return Invalid("0 is not an id for a group or a next hop");
  }
  for (const auto& [id, hop] : tables.next_hops) {
    if (hop.port > kSwitchPortMax) {
      return Invalid(
          fmt::format("next hop {} has port {}; the highest is {}", id, hop.port, kSwitchPortMax));
    }
    if ((hop.source_mac | hop.destination_mac) >> 48 != 0) {
      return Invalid(fmt::format("next hop {} has a MAC address of more than 48 bits", id));
    }
  }
  for (const auto& [prefix, hop] : tables.routes) {
    ARK_TRY(CheckPrefix(prefix));
    if (!tables.next_hops.contains(hop)) {
      return Invalid(fmt::format("a route names next hop {}, which does not exist", hop));
    }
  }
  for (const auto& [id, buckets] : tables.groups) {
    for (const NextHopId hop : buckets) {
      if (tables.next_hops.contains(hop)) continue;
      return Invalid(fmt::format("group {} names next hop {}, which does not exist", id, hop));
    }
  }
  return {};
}

std::uint32_t Digest(const HashFields& hash, const PacketFlow& flow) {
  boost::crc_32_type crc;
  const auto add = [&crc](bool chosen, std::uint32_t value, int bits) {
    for (int shift = bits - 8; shift >= 0; shift -= 8) {
      crc.process_byte(chosen ? static_cast<std::uint8_t>(value >> shift) : 0);
    }
  };
  add(hash.tenant, flow.tenant, 32);
  add(hash.source, flow.source, 32);
  add(hash.destination, flow.destination, 32);
  add(hash.ports, flow.source_port, 16);
  add(hash.ports, flow.destination_port, 16);
  return crc.checksum();
}

}  // namespace

std::string_view NameOf(SwitchTable table) { return kNames.at(static_cast<std::size_t>(table)); }

TableSizes CountEntries(const SwitchTables& tables) {
  TableSizes counts{};
  const auto add = [&counts](SwitchTable table, std::size_t entries) {
    counts.at(static_cast<std::size_t>(table)) += entries;
  };
  add(SwitchTable::kNextHop, tables.next_hops.size());
  add(SwitchTable::kRoute, tables.routes.size());
  add(SwitchTable::kBucket, tables.groups.size() * kGroupBuckets);
  add(SwitchTable::kVip, tables.vips.size());
  for (const auto& [id, service] : tables.services) {
    add(SwitchTable::kGrayFlow, service.flows.size());
    add(SwitchTable::kGraySource, service.sources.size());
    add(SwitchTable::kGrayDestination, service.destinations.size());
    add(SwitchTable::kGrayTenant, service.tenants.size());
    add(SwitchTable::kGrayShare, service.share ? 1 : 0);
    add(SwitchTable::kShard, kTenantShards);
  }
  return counts;
}

Status CheckTables(const SwitchTables& tables, const TableSizes& sizes) {
  const TableSizes counts = CountEntries(tables);
  for (std::size_t table = 0; table < kSwitchTables; ++table) {
    if (counts.at(table) <= sizes.at(table)) continue;
    return Error(ErrorCode::kNoSpace,
                 fmt::format("the rules need {} entries in the switch's table {}, which holds {}",
                             counts.at(table), kNames.at(table), sizes.at(table)));
  }
  ARK_TRY(CheckForwarding(tables));
  for (const auto& [id, service] : tables.services) ARK_TRY(CheckService(tables, id, service));
  for (const auto& [address, vip] : tables.vips) {
    if (tables.services.contains(vip.service)) continue;
    return Invalid(fmt::format("a VIP names service {}, which does not exist", vip.service));
  }
  return {};
}

std::optional<Steering> Steer(const SwitchTables& tables, std::uint32_t vip, const PacketFlow& flow,
                              bool tcp) {
  const auto served = tables.vips.find(vip);
  if (served == tables.vips.end()) return std::nullopt;
  const SwitchTables::Service& service = tables.services.at(served->second.service);
  const std::uint32_t digest = Digest(served->second.hash, flow);
  Steering way{.shard = flow.tenant % kTenantShards,
               .slot = (digest >> 16) % kShareSlots,
               .bucket = digest % kGroupBuckets};
  way.group = service.shards.at(way.shard);
  if (service.share && way.slot < service.share->slots) {
    way.decided_by = SwitchTable::kGrayShare;
    way.group = service.share->group;
  }
  const auto apply = [&way](SwitchTable table, const auto& rules, const auto& key) {
    const auto rule = rules.find(key);
    if (rule == rules.end()) return;
    way.decided_by = table;
    way.group = rule->second;
  };
  apply(SwitchTable::kGrayTenant, service.tenants, flow.tenant);
  const auto apply_longest = [&](SwitchTable table, const auto& rules, std::uint32_t address) {
    for (std::uint8_t length = 0; length <= 32; ++length) {
      apply(table, rules,
            SwitchTables::TenantPrefix{flow.tenant, {address & Mask(length), length}});
    }
  };
  apply_longest(SwitchTable::kGrayDestination, service.destinations, flow.destination);
  apply_longest(SwitchTable::kGraySource, service.sources, flow.source);
  if (tcp) apply(SwitchTable::kGrayFlow, service.flows, flow);
  way.next_hop = tables.groups.at(way.group).at(way.bucket);
  return way;
}

}  // namespace ark
