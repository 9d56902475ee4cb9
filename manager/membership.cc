#include "manager/membership.h"

#include <algorithm>

namespace ark {
namespace {

using Servers = std::vector<ServerId>;

bool Has(const Servers& servers, ServerId server) {
  return std::ranges::find(servers, server) != servers.end();
}

// A host in maintenance is let off every group that serves without it.
bool IsExcused(const ServerView& server, const Pool& pool, const Group& group) {
  return server.resting && group.in_sync.size() >= pool.write_quorum();
}

// The changes to one group, in the order in which they are made.
class GroupStep {
 public:
  GroupStep(const Pool& pool, Group& group, const Evidence& evidence)
      : pool_(pool), group_(group), evidence_(evidence) {}

  void Run(const Servers& caught_up) {
    if (group_.in_sync.empty()) {
      // A group that never had a member holds nothing, so anybody is in sync with it.
      group_.in_sync = UpOf(group_.target);
      if (group_.in_sync.size() < pool_.write_quorum()) group_.in_sync.clear();
      return;
    }
    const ServerId primary = group_.in_sync[0];
    Promote(caught_up);
    RecallStandby();
    EvictDown();
    ReleaseResting();
    TrimToTarget();
    ChoosePrimary(primary);
    // Even members that seem down may be serving, and would leave the standby behind.
    if (group_.in_sync.size() >= pool_.write_quorum()) group_.standby.clear();
    std::erase_if(group_.standby, [&](ServerId server) { return View(server).gone; });
  }

 private:
  const ServerView& View(ServerId server) const { return evidence_.servers.at(server); }

  Servers UpOf(Servers servers) const {
    std::erase_if(servers, [&](ServerId server) { return !View(server).up; });
    return servers;
  }

  void Promote(const Servers& caught_up) {
    for (const ServerId server : UpOf(group_.joining)) {
      if (Has(caught_up, server)) group_.in_sync.push_back(server);
    }
    std::erase_if(group_.joining, [&](ServerId server) {
      return Has(group_.in_sync, server) || !View(server).up || !Has(group_.target, server);
    });
  }

  void RecallStandby() {
    const Servers back = UpOf(group_.standby);
    if (back.empty()) return;
    // Alone, it has not been compared with anybody, so it waits for as long as there is hope.
    const bool hopeless = std::ranges::all_of(
        group_.in_sync, [&](ServerId server) { return View(server).out || View(server).lost; });
    if (UpOf(group_.in_sync).size() + back.size() < pool_.write_quorum() && !hopeless) return;
    for (const ServerId server : back) std::erase(group_.standby, server);
    group_.in_sync.insert(group_.in_sync.end(), back.begin(), back.end());
    KeepOnly(UpOf(group_.in_sync));
  }

  // The last member must have been compared with the others since it started, as rot may have cost
  // it the end of its log; and heard from since they fell, or it may have fallen with them.
  bool MayStandAlone(ServerId last) const {
    const ServerView& view = View(last);
    return std::ranges::all_of(group_.in_sync, [&](ServerId server) {
      const ServerView& other = View(server);
      return server == last || other.out ||
             (view.settled && (other.up || view.heard > other.down_since));
    });
  }

  void KeepOnly(const Servers& members) {
    for (const ServerId server : group_.in_sync) {
      if (!Has(members, server)) group_.standby.push_back(server);
    }
    group_.in_sync = members;
  }

  void EvictDown() {
    const Servers up = UpOf(group_.in_sync);
    if (up.size() > 1 || (up.size() == 1 && MayStandAlone(up[0]))) KeepOnly(up);
  }

  void ReleaseResting() {
    Servers kept = group_.in_sync;
    std::erase_if(kept, [&](ServerId server) { return View(server).resting; });
    if (kept.size() >= pool_.write_quorum() && UpOf(kept).size() == kept.size() &&
        (kept.size() > 1 || MayStandAlone(kept[0]))) {
      group_.in_sync = kept;
    }
    std::erase_if(group_.joining,
                  [&](ServerId server) { return IsExcused(View(server), pool_, group_); });
  }

  void TrimToTarget() {
    if (UpOf(group_.in_sync).size() < group_.in_sync.size()) return;
    Servers kept = group_.in_sync;
    for (std::size_t i = kept.size(); i-- > 0 && kept.size() > pool_.replicas;) {
      if (!Has(group_.target, kept[i])) kept.erase(kept.begin() + static_cast<std::ptrdiff_t>(i));
    }
    if (kept.size() > 1 || MayStandAlone(kept[0])) group_.in_sync = kept;
  }

  void ChoosePrimary(ServerId old_primary) {
    // A new primary would have to start the joins over.
    const bool stays = group_.in_sync[0] == old_primary;
    if (stays && !group_.joining.empty()) return;
    for (const ServerId server : group_.target) {
      const auto found = std::ranges::find(group_.in_sync, server);
      if (found != group_.in_sync.end() && View(server).up) {
        std::rotate(group_.in_sync.begin(), found, found + 1);
        return;
      }
      if (stays) return;
    }
  }

  const Pool& pool_;
  Group& group_;
  const Evidence& evidence_;
};

// A join waits only for those of groups that have no more copies than its own, so groups down to
// one copy go first, and progress while other repair is paused.
void StartJoins(ClusterMap& map, const Evidence& evidence) {
  constexpr std::size_t kMerelyMisplaced = 255;
  std::map<std::size_t, std::vector<std::pair<const Pool*, Group*>>> by_copies;
  for (Pool& pool : map.pools) {
    for (Group& group : pool.groups) {
      const std::size_t copies = group.in_sync.size();
      if (copies > 0) {
        by_copies[copies < pool.replicas ? copies : kMerelyMisplaced].emplace_back(&pool, &group);
      }
    }
  }
  std::map<ServerId, int> joins;
  for (const auto& [copies, groups] : by_copies) {
    for (const auto& [pool, group] : groups) {
      if (!group->joining.empty()) ++joins[group->in_sync[0]];
      for (const ServerId server : group->joining) ++joins[server];
    }
    for (const auto& [pool, group] : groups) {
      const ServerId primary = group->in_sync[0];
      if (!evidence.servers.at(primary).up) continue;
      for (const ServerId server : group->target) {
        if (group->HasMember(server) || Has(group->standby, server) ||
            IsExcused(evidence.servers.at(server), *pool, *group) ||
            !evidence.servers.at(server).up || joins[server] >= kJoinsPerServerMax ||
            (group->joining.empty() && joins[primary] >= kJoinsPerServerMax)) {
          continue;
        }
        if (group->joining.empty()) ++joins[primary];
        ++joins[server];
        group->joining.push_back(server);
      }
    }
  }
}

}  // namespace

void AdvanceMembership(ClusterMap& map, const Evidence& evidence) {
  const std::vector<Pool> before = map.pools;
  const Servers nobody;
  for (Pool& pool : map.pools) {
    for (std::uint32_t index = 0; index < pool.groups.size(); ++index) {
      const auto found = evidence.caught_up.find({pool.id, index});
      GroupStep(pool, pool.groups[index], evidence)
          .Run(found == evidence.caught_up.end() ? nobody : found->second);
    }
  }
  StartJoins(map, evidence);
  for (std::size_t pool = 0; pool < before.size(); ++pool) {
    for (std::size_t index = 0; index < before[pool].groups.size(); ++index) {
      const Group& old = before[pool].groups[index];
      Group& group = map.pools[pool].groups[index];
      if (group.in_sync != old.in_sync || group.joining != old.joining) {
        group.epoch = old.epoch.Next();
      }
    }
  }
}

void NoteRestart(ClusterMap& map, const std::vector<ServerId>& servers) {
  for (Pool& pool : map.pools) {
    for (Group& group : pool.groups) {
      if (std::ranges::any_of(servers, [&](ServerId server) { return group.HasMember(server); })) {
        group.epoch = group.epoch.Next();
      }
    }
  }
}

void Split(Pool& pool) {
  const GroupEpoch epoch = std::ranges::max_element(pool.groups, {}, &Group::epoch)->epoch.Next();
  std::vector<Group> children;
  for (Group& parent : pool.groups) {
    parent.epoch = epoch;
    children.insert(children.end(), 2, parent);
  }
  pool.groups = std::move(children);
}

}  // namespace ark
