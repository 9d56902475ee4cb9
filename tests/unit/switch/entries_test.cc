#include "switch-ctl/runtime/entries.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "tests/support/results.h"

namespace ark {
namespace {

using Kind = SwitchUpdate::Kind;
using Prefix = SwitchTables::Prefix;

constexpr std::uint32_t kVip = 0x0a630001;
constexpr std::uint32_t kAddress = 0xc0a80101;
constexpr std::array<Prefix, 3> kPrefixes = {{{kAddress, 32}, {0xc0a80000, 16}, {0, 0}}};
constexpr std::uint32_t kTenants = 4;

SwitchTables Plain() {
  SwitchTables tables;
  tables.next_hops[1] = {.port = 1};
  tables.groups[1].fill(1);
  tables.services[0].shards.fill(1);
  tables.vips[kVip] = {};
  return tables;
}

// Ids come from small ranges, so that two of these share some, and rules overlap.
SwitchTables RandomTables(std::mt19937& random) {
  const auto some_ids = [&random] {
    const auto first = static_cast<std::uint16_t>(1 + random() % 4);
    return std::array<std::uint16_t, 3>{first, static_cast<std::uint16_t>(first + 1),
                                        static_cast<std::uint16_t>(first + 2)};
  };
  const auto pick = [&random](const auto& ids) { return ids.at(random() % ids.size()); };
  const auto sometimes = [&random] { return random() % 4 == 0; };
  SwitchTables tables;
  const auto hops = some_ids();
  const auto groups = some_ids();
  for (const NextHopId hop : hops) tables.next_hops[hop] = {.port = hop};
  for (const GroupId group : groups) tables.groups[group].fill(pick(hops));
  const ServiceId id = sometimes() ? 1 : 0;
  tables.vips[kVip] = {.service = id};
  SwitchTables::Service& service = tables.services[id];
  for (GroupId& shard : service.shards) shard = pick(groups);
  if (sometimes()) service.share = {{pick(groups), kShareSlots}};
  for (std::uint32_t tenant = 0; tenant < kTenants; ++tenant) {
    if (sometimes()) service.tenants[tenant] = pick(groups);
    if (sometimes()) service.flows[{tenant, kAddress, kAddress, 1, 2}] = pick(groups);
    for (const Prefix& prefix : kPrefixes) {
      if (sometimes()) service.sources[{tenant, prefix}] = pick(groups);
      if (sometimes()) service.destinations[{tenant, prefix}] = pick(groups);
    }
  }
  tables.routes[pick(kPrefixes)] = pick(hops);
  return tables;
}

// A switch that applies one update at a time.
class Rows {
 public:
  explicit Rows(const SwitchEntries& entries) {
    for (std::size_t table = 0; table < kSwitchTables; ++table) {
      for (const SwitchEntry& entry : entries.at(table)) rows_.at(table)[entry.key] = entry.params;
    }
  }
  bool operator==(const Rows&) const = default;

  bool Apply(SwitchTable table, const SwitchUpdate& update) {
    auto& rows = rows_.at(static_cast<std::size_t>(table));
    if (update.kind == Kind::kDelete) return rows.erase(update.entry.key) == 1;
    return rows.insert_or_assign(update.entry.key, update.entry.params).second ==
           (update.kind == Kind::kInsert);
  }

  std::size_t Size(SwitchTable table) const {
    return rows_.at(static_cast<std::size_t>(table)).size();
  }

  // The group of a packet that every rule of its tenant matches, or 0 if it is dropped.
  std::uint32_t GroupOf(std::uint32_t tenant) const {
    const auto service = Find(SwitchTable::kVip, {0, {kVip}});
    if (!service) return 0;
    auto group = Find(SwitchTable::kGrayFlow, {0, {*service, tenant, kAddress, kAddress, 1, 2}});
    for (const SwitchTable table : {SwitchTable::kGraySource, SwitchTable::kGrayDestination}) {
      for (const auto& [address, length] : kPrefixes) {
        if (!group) group = Find(table, {32U - length, {*service, tenant, address}});
      }
    }
    if (!group) group = Find(SwitchTable::kGrayTenant, {0, {*service, tenant}});
    if (!group) group = Find(SwitchTable::kGrayShare, {0, {*service}});
    if (!group) group = Find(SwitchTable::kShard, {0, {*service, tenant}});
    return group && Leaves(Find(SwitchTable::kBucket, {0, {*group, 7}})) ? *group : 0;
  }

  bool Routes() const {
    for (const auto& [address, length] : kPrefixes) {
      if (const auto hop = Find(SwitchTable::kRoute, {32U - length, {address}})) return Leaves(hop);
    }
    return false;
  }

 private:
  std::optional<std::uint32_t> Find(SwitchTable table, const SwitchEntry::Key& key) const {
    const auto& rows = rows_.at(static_cast<std::size_t>(table));
    const auto row = rows.find(key);
    if (row == rows.end()) return std::nullopt;
    return static_cast<std::uint32_t>(row->second[0]);
  }
  bool Leaves(std::optional<std::uint32_t> hop) const {
    return hop && Find(SwitchTable::kNextHop, {0, {*hop}});
  }

  std::array<std::map<SwitchEntry::Key, SwitchEntry::Params>, kSwitchTables> rows_;
};

TEST(SwitchPlan, EachPacketMovesOnceFromItsOldGroupToItsNewOneAndIsNeverDropped) {
  std::mt19937 random(1);
  SwitchEntries from = ToEntries(RandomTables(random));
  int moves = 0;
  for (int round = 0; round < 300; ++round) {
    const SwitchTables tables = RandomTables(random);
    ASSERT_OK(CheckTables(tables));
    const SwitchEntries to = ToEntries(tables);
    auto steps = PlanSteps(from, to, kProgramTableSizes);
    ASSERT_OK(steps);
    Rows rows(from);
    const Rows goal(to);
    std::array<std::uint32_t, kTenants> groups{};
    for (std::uint32_t each = 0; each < kTenants; ++each) groups.at(each) = rows.GroupOf(each);
    std::uint64_t updates = 0;
    for (SwitchStep& step : *steps) {
      std::ranges::shuffle(step.updates, random);
      for (const SwitchUpdate& update : step.updates) {
        ++updates;
        ASSERT_TRUE(rows.Apply(step.table, update));
        ASSERT_TRUE(rows.Routes()) << "round " << round;
        for (std::uint32_t tenant = 0; tenant < kTenants; ++tenant) {
          const std::uint32_t group = rows.GroupOf(tenant);
          if (std::exchange(groups.at(tenant), group) == group) continue;
          ++moves;
          ASSERT_EQ(group, goal.GroupOf(tenant)) << "round " << round << ", " << NameOf(step.table);
        }
      }
    }
    ASSERT_TRUE(rows == goal);
    ASSERT_EQ(updates, CountDifferences(from, to));
    from = to;
  }
  EXPECT_GT(moves, 300);
}

TEST(SwitchPlan, AFullTableOfRulesMakesRoomFirstButOneOfNextHopsIsRefused) {
  SwitchTables before = Plain();
  SwitchTables after = Plain();
  before.services[0].tenants = {{1, 1}, {2, 1}, {3, 1}};
  after.services[0].tenants = {{3, 1}, {4, 1}, {5, 1}};
  TableSizes sizes = kProgramTableSizes;
  sizes.at(static_cast<std::size_t>(SwitchTable::kGrayTenant)) = 4;
  const auto steps = PlanSteps(ToEntries(before), ToEntries(after), sizes);
  ASSERT_OK(steps);
  Rows rows(ToEntries(before));
  std::vector<std::size_t> held;
  for (const SwitchStep& step : *steps) {
    for (const SwitchUpdate& update : step.updates) ASSERT_TRUE(rows.Apply(step.table, update));
    held.push_back(rows.Size(SwitchTable::kGrayTenant));
  }
  EXPECT_EQ(held, (std::vector<std::size_t>{2, 4, 3}));

  after.next_hops = {{2, {}}};
  after.groups[1].fill(2);
  sizes.at(static_cast<std::size_t>(SwitchTable::kNextHop)) = 1;
  ASSERT_OK(CheckTables(after, sizes));
  EXPECT_TRUE(FailsWith(PlanSteps(ToEntries(before), ToEntries(after), sizes), ErrorCode::kNoSpace,
                        "2 old and new entries at once in the switch's table next_hop"));
}

TEST(SwitchTablesCheck, WhatWouldDropPacketsOrNotFitIsRefused) {
  const auto refused = [](auto change, std::string_view text,
                          ErrorCode code = ErrorCode::kInvalid) {
    SwitchTables tables = Plain();
    change(tables);
    EXPECT_TRUE(FailsWith(CheckTables(tables), code, text)) << text;
  };
  refused([](auto& t) { t.vips[1].service = 9; }, "service 9");
  refused([](auto& t) { t.services[0].shards[63] = 0; }, "group 0");
  refused([](auto& t) { t.services[0].tenants[1] = 2; }, "group 2");
  refused([](auto& t) { t.services[0].flows[{}] = 3; }, "group 3");
  refused([](auto& t) { t.services[0].destinations[{}] = 4; }, "group 4");
  refused([](auto& t) { t.services[0].share = {{1, 1025}}; }, "1025 slots");
  refused([](auto& t) { t.services[0].sources[{1, {kAddress, 24}}] = 1; }, "not a prefix");
  refused([](auto& t) { t.routes[{0, 33}] = 1; }, "not a prefix");
  refused([](auto& t) { t.routes[{}] = 5; }, "next hop 5");
  refused([](auto& t) { t.groups[1][255] = 6; }, "next hop 6");
  refused([](auto& t) { t.next_hops[0] = {}; }, "0 is not an id");
  refused([](auto& t) { t.next_hops[1].port = 511; }, "port 511");
  refused([](auto& t) { t.next_hops[1].source_mac = 1ULL << 48; }, "48 bits");
  refused(
      [](auto& t) {
        for (std::uint32_t vip = 0; vip < 256; ++vip) t.vips[vip] = {};
      },
      "257 entries in the switch's table vip", ErrorCode::kNoSpace);
}

}  // namespace
}  // namespace ark
