#include "manager/placement.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <tuple>

namespace ark {
namespace {

// Moving one replica evens out two servers only if their excesses differ by more than one.
constexpr double kWorthMoving = 1 + 1e-6;

// Breaks ties without a pattern, so that each server shares groups with many others.
std::uint64_t Scatter(ServerId server, std::uint64_t salt) {
  return PlacementHash({VolumeId(server.value), salt});
}

// The replicas that each candidate should hold. A domain can hold only one of each group, so what
// a large domain cannot take is shared among the others.
std::vector<double> Shares(const std::vector<Candidate>& candidates, double groups, double slots) {
  std::map<std::uint32_t, double> weights;
  double weight_left = 0;
  for (const Candidate& candidate : candidates) {
    weights[candidate.domain] += static_cast<double>(candidate.weight);
    weight_left += static_cast<double>(candidate.weight);
  }
  std::vector<std::pair<std::uint32_t, double>> heaviest(weights.begin(), weights.end());
  std::ranges::stable_sort(heaviest, std::greater{}, &std::pair<std::uint32_t, double>::second);
  std::map<std::uint32_t, double> per_weight;
  for (const auto& [domain, weight] : heaviest) {
    const double share = std::min(groups, slots * weight / std::max(weight, weight_left));
    per_weight[domain] = share / weight;
    slots -= share;
    weight_left -= weight;
  }
  std::vector<double> shares;
  for (const Candidate& candidate : candidates) {
    shares.push_back(per_weight[candidate.domain] * static_cast<double>(candidate.weight));
  }
  return shares;
}

bool Holds(const Group& group, ServerId server) {
  return group.HasMember(server) || std::ranges::count(group.standby, server) > 0;
}

class Placer {
 public:
  Placer(Pool& pool, const std::vector<Candidate>& candidates)
      : groups_(pool.groups),
        width_(std::min<std::size_t>(pool.replicas, CountDomains(candidates))) {
    const auto count = static_cast<double>(groups_.size());
    const std::vector<double> shares =
        Shares(candidates, count, count * static_cast<double>(width_));
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      nodes_[candidates[i].server] = {candidates[i].domain, shares[i]};
      ranks_.insert(RankOf(candidates[i].server));
    }
  }

  void Run() {
    for (std::uint32_t index = 0; index < groups_.size(); ++index) KeepValid(index);
    for (std::uint32_t index = 0; index < groups_.size(); ++index) Fill(index);
    while (BalanceReplicas()) {
    }
    BalancePrimaries();
  }

 private:
  struct Node {
    std::uint32_t domain = 0;
    double share = 0;
    std::vector<std::uint32_t> groups{};
  };
  // Orders servers from the emptiest to the fullest.
  struct Rank {
    double level;
    std::uint64_t scatter;
    ServerId server;
    double excess;
    friend auto operator<=>(const Rank&, const Rank&) = default;
  };

  Rank RankOf(ServerId server) const {
    const Node& node = nodes_.at(server);
    const double excess = static_cast<double>(node.groups.size()) - node.share;
    // While there is much room, fractions must not count: they would deal the servers out in the
    // same order in every round, and each would share its groups with the same few neighbours.
    return {excess < -1 ? std::floor(excess) : excess, Scatter(server, node.groups.size()), server,
            excess};
  }

  void Count(ServerId server, std::uint32_t index, bool gained) {
    ranks_.erase(RankOf(server));
    std::vector<std::uint32_t>& groups = nodes_.at(server).groups;
    if (gained) {
      groups.push_back(index);
    } else {
      std::erase(groups, index);
    }
    ranks_.insert(RankOf(server));
  }

  bool Fits(const Group& group, ServerId server, ServerId leaving = {}) const {
    const auto node = nodes_.find(server);
    return node != nodes_.end() && std::ranges::none_of(group.target, [&](ServerId member) {
             return member != leaving && nodes_.at(member).domain == node->second.domain;
           });
  }

  void TryToAdd(std::uint32_t index, ServerId server) {
    Group& group = groups_[index];
    if (group.target.size() >= width_ || !Fits(group, server)) return;
    group.target.push_back(server);
    Count(server, index, true);
  }

  // Vacancies go first to servers that have the data already.
  void KeepValid(std::uint32_t index) {
    Group& group = groups_[index];
    for (const ServerId server : std::exchange(group.target, {})) TryToAdd(index, server);
    for (const ServerId server : group.in_sync) TryToAdd(index, server);
    for (const ServerId server : group.standby) TryToAdd(index, server);
  }

  void Fill(std::uint32_t index) {
    const Group& group = groups_[index];
    while (group.target.size() < width_) {
      const auto emptiest =
          std::ranges::find_if(ranks_, [&](const Rank& rank) { return Fits(group, rank.server); });
      TryToAdd(index, emptiest->server);
    }
  }

  // The group that is cheapest to move: best one that `from` has yet to receive or `to` still has,
  // and then one that is not being moved already.
  std::optional<std::uint32_t> ChooseGroup(ServerId from, ServerId to) const {
    std::optional<std::tuple<int, std::ptrdiff_t, std::uint64_t, std::uint32_t>> best;
    for (const std::uint32_t index : nodes_.at(from).groups) {
      const Group& group = groups_[index];
      if (!Fits(group, to, from)) continue;
      const std::tuple cost{
          int{Holds(group, from)} - int{Holds(group, to)},
          std::ranges::count_if(group.target, [&](ServerId id) { return !Holds(group, id); }),
          Scatter(to, index), index};
      if (!best || cost < *best) best = cost;
    }
    if (!best) return std::nullopt;
    return std::get<3>(*best);
  }

  bool MoveOneTo(const Rank to) {
    for (auto from = ranks_.rbegin(); from->excess - to.excess > kWorthMoving; ++from) {
      const ServerId giver = from->server;
      if (const auto index = ChooseGroup(giver, to.server)) {
        std::ranges::replace(groups_[*index].target, giver, to.server);
        Count(giver, *index, false);
        Count(to.server, *index, true);
        return true;
      }
    }
    return false;
  }

  // Each move lowers the sum of the squared excesses, so this ends.
  bool BalanceReplicas() {
    std::set<ServerId> stuck;
    bool moved = false;
    for (;;) {
      const auto to = std::ranges::find_if(
          ranks_, [&](const Rank& rank) { return !stuck.contains(rank.server); });
      if (to == ranks_.end() || ranks_.rbegin()->excess - to->excess <= kWorthMoving) return moved;
      if (MoveOneTo(*to)) {
        moved = true;
      } else {
        stuck.insert(to->server);
      }
    }
  }

  void BalancePrimaries() {
    if (width_ == 0) return;
    std::map<ServerId, double> excess;
    for (const auto& [server, node] : nodes_) {
      excess[server] = -node.share / static_cast<double>(width_);
    }
    for (const Group& group : groups_) ++excess[group.target[0]];
    for (bool moved = true; moved;) {
      moved = false;
      for (Group& group : groups_) {
        ServerId& idlest =
            *std::ranges::min_element(group.target, {}, [&](ServerId id) { return excess[id]; });
        if (excess[group.target[0]] - excess[idlest] <= kWorthMoving) continue;
        --excess[group.target[0]];
        ++excess[idlest];
        std::swap(group.target[0], idlest);
        moved = true;
      }
    }
  }

  std::vector<Group>& groups_;
  const std::size_t width_;
  std::map<ServerId, Node> nodes_;
  std::set<Rank> ranks_;
};

}  // namespace

std::size_t CountDomains(const std::vector<Candidate>& candidates) {
  std::set<std::uint32_t> domains;
  for (const Candidate& candidate : candidates) domains.insert(candidate.domain);
  return domains.size();
}

void Place(Pool& pool, const std::vector<Candidate>& candidates) { Placer(pool, candidates).Run(); }

}  // namespace ark
