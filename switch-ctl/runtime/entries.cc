#include "switch-ctl/runtime/entries.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

namespace ark {
namespace {

using Kind = SwitchUpdate::Kind;

struct Difference {
  std::vector<SwitchUpdate> made;  // Both in the order of their keys.
  std::vector<SwitchUpdate> removed;
};

Difference Compare(const std::vector<SwitchEntry>& from, const std::vector<SwitchEntry>& to) {
  Difference difference;
  auto old = from.begin();
  for (const SwitchEntry& entry : to) {
    for (; old != from.end() && old->key < entry.key; ++old) {
      difference.removed.push_back({Kind::kDelete, *old});
    }
    if (old == from.end() || old->key != entry.key) {
      difference.made.push_back({Kind::kInsert, entry});
    } else if ((old++)->params != entry.params) {
      difference.made.push_back({Kind::kModify, entry});
    }
  }
  for (; old != from.end(); ++old) difference.removed.push_back({Kind::kDelete, *old});
  return difference;
}

// Prefixes of different lengths may overlap, so each length is a step.
void AddSteps(std::vector<SwitchStep>& steps, SwitchTable table,
              std::span<const SwitchUpdate> updates) {
  const SwitchUpdate* last = nullptr;
  for (const SwitchUpdate& update : updates) {
    if (!last || last->entry.key.open_bits != update.entry.key.open_bits) steps.push_back({table});
    steps.back().updates.push_back(update);
    last = &update;
  }
}

bool HasFallback(SwitchTable table) {
  return table != SwitchTable::kNextHop && table != SwitchTable::kRoute &&
         table != SwitchTable::kBucket && table != SwitchTable::kShard;
}

}  // namespace

SwitchEntries ToEntries(const SwitchTables& tables) {
  SwitchEntries entries;
  const auto add = [&entries](SwitchTable table, std::array<std::uint32_t, 6> fields,
                              SwitchEntry::Params params, std::uint32_t length = 32) {
    entries.at(static_cast<std::size_t>(table)).push_back({{32 - length, fields}, params});
  };
  for (const auto& [id, hop] : tables.next_hops) {
    add(SwitchTable::kNextHop, {id}, {hop.port, hop.source_mac, hop.destination_mac});
  }
  for (const auto& [prefix, hop] : tables.routes) {
    add(SwitchTable::kRoute, {prefix.address}, {hop}, prefix.length);
  }
  for (const auto& [id, buckets] : tables.groups) {
    for (std::uint32_t bucket = 0; bucket < kGroupBuckets; ++bucket) {
      add(SwitchTable::kBucket, {id, bucket}, {buckets.at(bucket)});
    }
  }
  for (const auto& [id, service] : tables.services) {
    for (const auto& [flow, group] : service.flows) {
      add(SwitchTable::kGrayFlow,
          {id, flow.tenant, flow.source, flow.destination, flow.source_port, flow.destination_port},
          {group});
    }
    for (const auto& [rule, group] : service.sources) {
      add(SwitchTable::kGraySource, {id, rule.tenant, rule.prefix.address}, {group},
          rule.prefix.length);
    }
    for (const auto& [rule, group] : service.destinations) {
      add(SwitchTable::kGrayDestination, {id, rule.tenant, rule.prefix.address}, {group},
          rule.prefix.length);
    }
    for (const auto& [tenant, group] : service.tenants) {
      add(SwitchTable::kGrayTenant, {id, tenant}, {group});
    }
    if (service.share) {
      add(SwitchTable::kGrayShare, {id}, {service.share->group, service.share->slots});
    }
    for (std::uint32_t shard = 0; shard < kTenantShards; ++shard) {
      add(SwitchTable::kShard, {id, shard}, {service.shards.at(shard)});
    }
  }
  for (const auto& [address, vip] : tables.vips) {
    const auto mask = [](bool chosen, int bits) { return chosen ? (1ULL << bits) - 1 : 0; };
    add(SwitchTable::kVip, {address},
        {vip.service, mask(vip.hash.tenant, 32), mask(vip.hash.source, 32),
         mask(vip.hash.destination, 32), mask(vip.hash.ports, 16)});
  }
  SortEntries(entries);
  return entries;
}

void SortEntries(SwitchEntries& entries) {
  for (std::vector<SwitchEntry>& table : entries) {
    if (!std::ranges::is_sorted(table, {}, &SwitchEntry::key)) {
      std::ranges::sort(table, {}, &SwitchEntry::key);
    }
  }
}

std::uint64_t CountDifferences(const SwitchEntries& first, const SwitchEntries& second) {
  std::uint64_t count = 0;
  for (std::size_t table = 0; table < kSwitchTables; ++table) {
    const Difference difference = Compare(first.at(table), second.at(table));
    count += difference.made.size() + difference.removed.size();
  }
  return count;
}

Result<std::vector<SwitchStep>> PlanSteps(const SwitchEntries& from, const SwitchEntries& to,
                                          const TableSizes& sizes) {
  std::vector<SwitchStep> steps;
  std::array<std::vector<SwitchUpdate>, kSwitchTables> removed_last;
  for (std::size_t index = 0; index < kSwitchTables; ++index) {
    const auto table = static_cast<SwitchTable>(index);
    auto [made, removed] = Compare(from.at(index), to.at(index));
    // The widest go first, so that an exception outlives the rule that it is an exception to.
    std::ranges::reverse(removed);
    const std::uint64_t peak = to.at(index).size() + removed.size();
    const std::uint64_t excess = peak - std::min(peak, sizes.at(index));
    if (excess > removed.size() || (excess > 0 && !HasFallback(table))) {
      return Error(ErrorCode::kNoSpace,
                   fmt::format("the change needs {} old and new entries at once in the switch's "
                               "table {}, which holds {}: remove first, and add afterwards",
                               peak, NameOf(table), sizes.at(index)));
    }
    AddSteps(steps, table, std::span(removed).first(excess));
    AddSteps(steps, table, made);
    removed.erase(removed.begin(), removed.begin() + static_cast<std::ptrdiff_t>(excess));
    removed_last.at(index) = std::move(removed);
  }
  for (std::size_t index = kSwitchTables; index-- > 0;) {
    AddSteps(steps, static_cast<SwitchTable>(index), removed_last.at(index));
  }
  return steps;
}

}  // namespace ark
