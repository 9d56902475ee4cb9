#include "switch-ctl/rollout/compile.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/codec.h"
#include "base/crc32c.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/rules/selection.h"

namespace ark::gray {
namespace {

// The finaliser of SplitMix64. A CRC alone is linear, and would rank the names alike too often.
std::uint64_t Score(const std::string& name, std::uint32_t bucket) {
  std::uint64_t bits = std::uint64_t{Crc32c(AsBytes(name))} << 32 | bucket;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

SwitchTables::Prefix PrefixOf(std::uint32_t address, std::uint32_t length) {
  return {address, static_cast<std::uint8_t>(length)};
}

// A neighbour's id comes from its port, so editing one route renumbers none on other ports.
void AddWiring(const Wiring& wiring, SwitchTables& tables) {
  for (const Route& route : wiring.routes()) {
    const SwitchTables::NextHop hop{static_cast<std::uint16_t>(route.port()), wiring.mac(),
                                    route.mac()};
    auto id = static_cast<NextHopId>(route.port() + 1);
    while (tables.next_hops.emplace(id, hop).first->second != hop) id += kSwitchPortMax + 2;
    tables.routes[PrefixOf(route.address(), route.prefix_length())] = id;
  }
}

// Inside a tunnel, both directions pass the VIP. In plain IP the answers go round it.
void AddRule(const Rule& rule, const Selection& accounts, GroupId gray,
             SwitchTables::Service& into) {
  const std::uint32_t tenant = rule.tenant();
  if (rule.kind() == Rule::TENANT) {
    into.tenants[tenant] = gray;
  } else if (rule.kind() == Rule::SHARD) {
    into.shards.at(tenant) = gray;
  } else if (rule.kind() == Rule::GUEST) {
    const SwitchTables::TenantPrefix key{tenant, PrefixOf(rule.source(), rule.prefix_length())};
    into.sources[key] = gray;
    if (tenant != 0) into.destinations[key] = gray;
  } else if (rule.kind() == Rule::FLOW) {
    const auto from = static_cast<std::uint16_t>(rule.source_port());
    const auto to = static_cast<std::uint16_t>(rule.destination_port());
    into.flows[{tenant, rule.source(), rule.destination(), from, to}] = gray;
    if (tenant != 0) into.flows[{tenant, rule.destination(), rule.source(), to, from}] = gray;
  } else if (rule.kind() == Rule::ACCOUNT) {
    const Account* account = accounts.FindAccount(rule.name());
    if (account == nullptr) return;
    for (const std::uint32_t each : account->tenants()) into.tenants[each] = gray;
  }
}

void AddStages(const Rules& rules, int count, GroupId gray, SwitchTables::Service& into) {
  if (count > 0 && rules.stages(count - 1).everyone()) return into.shards.fill(gray);
  const Selection accounts(rules);
  for (int index = 0; index < count; ++index) {
    const Stage& stage = rules.stages(index);
    for (const Rule& rule : stage.rules()) AddRule(rule, accounts, gray, into);
    if (stage.basis_points() != 0) into.share = {gray, SlotsOf(stage.basis_points())};
  }
}

void AddService(const View& view, const Service& service, const Report& sidecar, int stages,
                SwitchTables& tables) {
  const Rules& rules = *service.rules;
  const std::string& here = sidecar.switch_name();
  const bool home = IsHome(rules, here);
  const Backend* next = GraySwitch(rules);
  if (!home && (next == nullptr || next->switch_name() != here)) return;

  std::map<std::string, NextHopId> hops;
  for (const Rollout::Hop& hop : service.rollout.hops()) {
    hops[hop.backend()] = static_cast<NextHopId>(hop.id());
  }
  // Also for those that are down: health checks take these routes.
  const auto add_hop = [&](const Backend& backend) {
    const NextHopId id = hops[backend.name()];
    tables.next_hops[id] = {static_cast<std::uint16_t>(*PortOf(backend, here)),
                            sidecar.wiring().mac(), backend.mac()};
    if (backend.address() != 0) tables.routes.emplace(PrefixOf(backend.address(), 32), id);
  };
  const auto add_group = [&](GroupId group, const std::vector<const Backend*>& pool) {
    auto& buckets = tables.groups[group];
    for (std::uint32_t bucket = 0; bucket < kGroupBuckets; ++bucket) {
      buckets.at(bucket) = hops[OwnerOf(bucket, pool).name()];
    }
  };

  const auto id = static_cast<ServiceId>(service.rollout.service_id());
  const Hash& hash = rules.hash();
  for (const Vip& vip : rules.vips()) {
    tables.vips[vip.address()] = {id,
                                  {hash.tenant(), hash.source(), hash.destination(), hash.ports()}};
  }
  const Pools pools = PoolsOf(view, service, sidecar);
  const auto stable = static_cast<GroupId>(id << 8 | 1);
  std::ranges::for_each(rules.stable(), add_hop);
  add_group(stable, pools.stable);
  tables.services[id].shards.fill(stable);
  if (!home || rules.gray().empty()) return;

  // Buckets are written before rules are removed. So each rollout has a group of its own, or the
  // next version would get what the last one's rules select; and a rollback takes effect with the
  // buckets, however many rules there are.
  const auto gray = static_cast<GroupId>(stable + 1 + service.rollout.attempt() % 250);
  std::ranges::for_each(rules.gray(), add_hop);
  add_group(gray, pools.gray.empty() ? pools.stable : pools.gray);
  AddStages(rules, stages, gray, tables.services[id]);
}

}  // namespace

Status CheckWiring(const Wiring& wiring) {
  std::map<std::uint32_t, std::set<std::uint64_t>> neighbours;
  std::set<SwitchTables::Prefix> prefixes;
  for (const Route& route : wiring.routes()) {
    if (!prefixes.insert(PrefixOf(route.address(), route.prefix_length())).second) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("there are two routes to {}/{}", FormatIpv4(route.address()),
                               route.prefix_length()));
    }
    neighbours[route.port()].insert(route.mac());
    if (neighbours[route.port()].size() > kNeighboursOnPortMax) {
      return Error(ErrorCode::kInvalid, fmt::format("port {} has more than {} neighbours",
                                                    route.port(), kNeighboursOnPortMax));
    }
  }
  return {};
}

SwitchTables Compile(const View& view, const Report& sidecar) {
  SwitchTables tables;
  AddWiring(sidecar.wiring(), tables);
  for (const auto& [name, service] : view.services) {
    AddService(view, service, sidecar, service.stages_in_force(), tables);
  }
  return tables;
}

TableSizes PeakEntries(const View& view, const Report& sidecar) {
  SwitchTables tables;
  AddWiring(sidecar.wiring(), tables);
  for (const auto& [name, service] : view.services) {
    const auto& stages = service.rules->stages();
    const auto narrow = stages.size() - std::ranges::count_if(stages, &Stage::everyone);
    AddService(view, service, sidecar, static_cast<int>(narrow), tables);
  }
  return CountEntries(tables);
}

const Backend& OwnerOf(std::uint32_t bucket, const std::vector<const Backend*>& pool) {
  return **std::ranges::max_element(
      pool, {}, [bucket](const Backend* backend) { return Score(backend->name(), bucket); });
}

std::uint16_t SlotsOf(std::uint32_t basis_points) {
  const std::uint32_t slots = (basis_points * kShareSlots + kBasisPointsAll / 2) / kBasisPointsAll;
  return static_cast<std::uint16_t>(std::max(slots, 1U));
}

}  // namespace ark::gray
