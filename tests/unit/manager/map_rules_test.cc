#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <sstream>

#include "manager/membership.h"
#include "manager/placement.h"

namespace ark {
namespace {

// Servers are the digits 1 to 5.
std::vector<ServerId> Ids(std::string_view digits) {
  std::vector<ServerId> ids;
  for (const char digit : digits) ids.emplace_back(digit - '0');
  return ids;
}

// "IN_SYNC/JOINING/STANDBY".
std::string Spell(const Group& group) {
  std::string text;
  for (const auto* list : {&group.in_sync, &group.joining, &group.standby}) {
    for (const ServerId id : *list) text += static_cast<char>('0' + id.value);
    text += '/';
  }
  return text.substr(0, text.size() - 1);
}

struct Rule {
  const char* name;
  const char* before;
  const char* after;
  const char* target = "123";
  const char* down = "";
  const char* caught_up = "";
  const char* unsettled = "";
  const char* out = "";
  const char* lost = "";
  const char* unheard = "";  // Since the others fell.
  std::uint8_t replicas = 3;
  const char* gone = "";
};

Evidence EvidenceFor(const Rule& rule) {
  Evidence evidence;
  for (const ServerId id : Ids("12345")) {
    const auto in = [id](const char* list) { return std::ranges::count(Ids(list), id) > 0; };
    evidence.servers[id] = {.up = !in(rule.down),
                            .settled = !in(rule.unsettled),
                            .out = in(rule.out),
                            .lost = in(rule.lost),
                            .heard = BootTime(in(rule.unheard) ? 1s : 3s),
                            .down_since = BootTime(2s),
                            .gone = in(rule.gone)};
  }
  evidence.caught_up[{PoolId(1), 0}] = Ids(rule.caught_up);
  return evidence;
}

constexpr Rule kRules[] = {
    {"a healthy group is left alone", "123//", "123//"},
    {"first placement takes the target", "//", "123//"},
    {"first placement skips the dead", "//", "13//", "123", "2"},
    {"first placement waits for a quorum", "//", "//", "123", "23"},
    {"a dead replica leaves", "123//", "12//", "123", "3"},
    {"a dead primary gives way to a member", "123//", "23//", "123", "1"},
    {"a dead primary never gives way to a joiner", "1/2/", "1/2/", "213", "1"},
    {"a dead joiner leaves", "12/3/", "12//", "123", "3"},
    {"with nobody up, nobody leaves", "123//", "123//", "123", "123"},
    {"a server that returns must join", "23//", "23/1/"},
    {"a joiner waits for the primary's word", "23/1/", "23/1/"},
    {"a joiner that caught up enters, and may lead", "23/1/", "123//", "123", "", "1"},
    {"only a joiner can catch up", "23//", "23/1/", "123", "", "1"},
    {"a dead joiner is not promoted", "23/1/", "23//", "123", "1", "1"},
    {"a settled last member stands alone", "123//", "1//23", "123", "23"},
    {"an unsettled one does not", "123//", "123//", "123", "23", "", "1"},
    {"unless the others are out", "123//", "1//23", "123", "23", "", "1", "23"},
    {"all of them", "123//", "123//", "123", "23", "", "1", "2"},
    {"nor one that may have died with them", "123//", "123//", "123", "23", "", "", "", "", "1"},
    {"a failed device stays a standby", "123//", "1//23", "123", "23", "", "", "", "2"},
    {"a removed one does not", "123//", "1//3", "123", "23", "", "", "2", "2", "", 3, "2"},
    {"a standby returns without joining", "1//23", "12//", "123", "3"},
    {"a standby does not return alone", "1//23", "1//23", "123", "13"},
    {"two standbys replace a dead member", "1//23", "23//", "123", "1"},
    {"a standby replaces a failed member", "1//23", "2//31", "123", "13", "", "", "", "1"},
    {"a quorum leaves the standby behind", "1/4/23", "14//", "14", "23", "4"},
    {"a member stays until its successor is in", "123//", "123/4/", "124"},
    {"and then leaves", "123/4/", "124//", "124", "", "4"},
    {"a short target costs no copy", "123//", "123//", "12"},
    {"a joiner outside the target is dropped", "123/4/", "123//"},
    {"the primary follows the target", "123//", "213//", "213"},
    {"but not during a join", "12/3/", "12/3/", "213"},
    {"two replicas need no standby", "12//", "2//", "12", "1", "", "", "", "", "", 2},
    {"one replica moves", "1/2/", "2//", "2", "", "2", "", "", "", "", 1},
    {"once the new one is settled", "1/2/", "21//", "2", "", "2", "2", "", "", "", 1},
};

TEST(Membership, FollowsTheRulesAndRaisesTheEpochExactlyWhenMembersChange) {
  for (const Rule& rule : kRules) {
    SCOPED_TRACE(rule.name);
    Group before{.epoch = GroupEpoch(7), .target = Ids(rule.target)};
    std::istringstream lists(rule.before);
    for (auto* list : {&before.in_sync, &before.joining, &before.standby}) {
      std::string digits;
      std::getline(lists, digits, '/');
      *list = Ids(digits);
    }
    ClusterMap map{.pools = {{PoolId(1), rule.replicas, 1 << 20, {before}}}};
    AdvanceMembership(map, EvidenceFor(rule));
    const Group& after = map.pools[0].groups[0];
    EXPECT_EQ(Spell(after), rule.after);
    const bool changed = after.in_sync != before.in_sync || after.joining != before.joining;
    EXPECT_EQ(after.epoch.value, changed ? 8 : 7);
  }
}

// Whoever is listed in a map that can serve may have taken writes that everybody else lacks.
TEST(Membership, NoSequenceOfEventsPutsAStaleServerInSync) {
  std::mt19937 random(1);
  int recalls = 0;
  for (int run = 0; run < 2000; ++run) {
    const auto replicas = static_cast<std::uint8_t>(1 + run % 3);
    ClusterMap map{.pools = {{PoolId(1), replicas, 1 << 20, {{}}}}};
    Group& group = map.pools[0].groups[0];
    std::vector<ServerId> current = Ids("12345");
    std::vector<ServerId> order = current;
    for (int step = 0; step < 40; ++step) {
      if (step % 10 == 0) std::ranges::shuffle(order, random);
      group.target.assign(order.begin(), order.begin() + replicas);
      Evidence evidence;
      for (const ServerId id : order) {
        const bool up = random() % 3 != 0;
        evidence.servers[id] = {up, random() % 2 == 0, !up && random() % 4 == 0,
                                !up && random() % 8 == 0, BootTime(random() % 4 * 1s)};
        evidence.servers[id].resting = run % 2 == 1 && random() % 4 == 0;
      }
      if (random() % 2 == 0) {
        evidence.caught_up[{PoolId(1), 0}] = group.joining;
        current.insert(current.end(), group.joining.begin(), group.joining.end());
      }
      const Group before = group;
      AdvanceMembership(map, evidence);
      ASSERT_TRUE(before.in_sync.empty() || !group.in_sync.empty());
      for (const ServerId id : group.in_sync) {
        ASSERT_GT(std::ranges::count(current, id), 0) << Spell(before) << " to " << Spell(group);
        ASSERT_EQ(std::ranges::count(group.in_sync, id) + std::ranges::count(group.joining, id), 1);
        recalls += static_cast<int>(std::ranges::count(before.standby, id));
      }
      if (group.in_sync.size() >= map.pools[0].write_quorum()) current = group.in_sync;
    }
  }
  EXPECT_GT(recalls, 100);
}

TEST(Membership, JoinsAreBoundedButGroupsWithOneCopyDoNotWait) {
  ClusterMap map{.pools = {{PoolId(1), 3, 1 << 20}}};
  auto& groups = map.pools[0].groups;
  groups.assign(32, {.in_sync = Ids("12"), .target = Ids("123")});
  AdvanceMembership(map, EvidenceFor({}));
  EXPECT_EQ(std::ranges::count(groups, Ids("3"), &Group::joining), kJoinsPerServerMax);

  groups.back() = {.in_sync = Ids("1"), .target = Ids("13")};
  AdvanceMembership(map, EvidenceFor({}));
  EXPECT_EQ(Spell(groups.back()), "1/3/");
  EXPECT_EQ(std::ranges::count(groups, Ids("3"), &Group::joining), kJoinsPerServerMax + 1);
}

TEST(Membership, ChildrenOfASplitInheritMembersUnderAnUnusedEpoch) {
  Pool pool{.groups = {{GroupEpoch(3), Ids("12"), Ids("3")}, {GroupEpoch(9), Ids("345")}}};
  Split(pool);
  ASSERT_EQ(pool.groups.size(), 4);
  for (std::size_t index = 0; index < 4; ++index) {
    EXPECT_EQ(pool.groups[index].epoch.value, 10);
    EXPECT_EQ(Spell(pool.groups[index]), index < 2 ? "12/3/" : "345//");
  }
}

std::vector<Candidate> Hosts(std::uint32_t hosts, std::uint32_t devices_each) {
  std::vector<Candidate> candidates;
  for (std::uint32_t i = 0; i < hosts * devices_each; ++i) {
    candidates.push_back({ServerId(i + 1), i / devices_each});
  }
  return candidates;
}

// Places the pool, lets the data arrive, and returns how many replicas had to be copied.
int PlaceAndMove(Pool& pool, const std::vector<Candidate>& candidates) {
  Place(pool, candidates);
  std::map<ServerId, std::uint32_t> domain_of;
  for (const Candidate& candidate : candidates) domain_of[candidate.server] = candidate.domain;
  int moved = 0;
  for (Group& group : pool.groups) {
    std::set<std::uint32_t> domains;
    for (const ServerId server : group.target) {
      domains.insert(domain_of.at(server));
      moved += !group.HasMember(server);
    }
    EXPECT_EQ(domains.size(), std::min<std::size_t>(pool.replicas, CountDomains(candidates)));
    EXPECT_EQ(domains.size(), group.target.size());
    group.in_sync = group.target;
  }
  return moved;
}

std::map<ServerId, int> Loads(const Pool& pool, bool primaries_only = false) {
  std::map<ServerId, int> loads;
  for (const Group& group : pool.groups) {
    for (const ServerId server : group.target) {
      loads[server] += !primaries_only || server == group.target[0];
    }
  }
  return loads;
}

int Most(const std::map<ServerId, int>& loads) {
  return std::ranges::max_element(loads, {}, [](const auto& load) { return load.second; })->second;
}

TEST(Placement, AThousandDevicesAreEvenAndANewHostTakesOnlyItsShare) {
  Pool pool{.groups = std::vector<Group>(16384)};
  const double replicas = 3.0 * 16384;
  PlaceAndMove(pool, Hosts(100, 10));
  EXPECT_LE(Most(Loads(pool)), 1.05 * replicas / 1000);
  EXPECT_LE(Most(Loads(pool, true)), 16384 / 1000 + 2);

  // A lost device is rebuilt from many.
  std::set<ServerId> peers;
  for (const Group& group : pool.groups) {
    if (group.HasMember(ServerId(1))) peers.insert(group.target.begin(), group.target.end());
  }
  EXPECT_GT(peers.size(), 80);

  const int moved = PlaceAndMove(pool, Hosts(101, 10));
  EXPECT_LE(moved, 1.2 * replicas / 101);
  EXPECT_LE(Most(Loads(pool)), 1.05 * replicas / 1010);
  EXPECT_GE(Loads(pool)[ServerId(1010)], 0.95 * replicas / 1010);
  RecordProperty("fullest", Most(Loads(pool)));
  RecordProperty("moved", moved);

  EXPECT_LE(PlaceAndMove(pool, Hosts(100, 10)), 1.2 * moved);
}

TEST(Placement, FollowsCapacityAndIsStable) {
  std::mt19937 random(2);
  for (int run = 0; run < 50; ++run) {
    std::vector<Candidate> candidates = Hosts(12, 2);
    double total = 0;
    for (Candidate& candidate : candidates) {
      candidate.weight = 2 + random() % 7;
      total += static_cast<double>(candidate.weight);
    }
    Pool pool{.groups = std::vector<Group>(256)};
    PlaceAndMove(pool, candidates);
    auto loads = Loads(pool);
    for (const Candidate& candidate : candidates) {
      EXPECT_NEAR(loads[candidate.server], 768 * static_cast<double>(candidate.weight) / total, 1);
    }
    const Pool placed = pool;
    Place(pool, candidates);
    EXPECT_TRUE(pool == placed);
  }
}

TEST(Placement, AHugeHostStillHoldsOneReplicaOfEachGroup) {
  std::vector<Candidate> candidates = Hosts(4, 1);
  candidates[0].weight = 100;
  Pool pool{.groups = std::vector<Group>(64)};
  PlaceAndMove(pool, candidates);
  EXPECT_EQ(Loads(pool)[ServerId(1)], 64);
  EXPECT_NEAR(Loads(pool)[ServerId(2)], 128.0 / 3, 1);
}

TEST(Placement, ServersThatAllReturnKeepTheirData) {
  Pool pool{.groups = std::vector<Group>(128)};
  PlaceAndMove(pool, Hosts(6, 2));
  Place(pool, {});
  EXPECT_TRUE(pool.groups[0].target.empty());
  EXPECT_EQ(PlaceAndMove(pool, Hosts(6, 2)), 0);
  PlaceAndMove(pool, Hosts(2, 2));
}

}  // namespace
}  // namespace ark
