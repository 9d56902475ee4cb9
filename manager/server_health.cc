#include "manager/server_health.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/log.h"

namespace ark {
namespace {

// Long enough for everybody on either side of a partition to have had their say.
constexpr Duration kHearing = 500ms;
constexpr Duration kHoldMin = 4s;
constexpr int kHoldDoublingsMax = 6;
constexpr Duration kStrikesForgottenAfter = 600s;
constexpr Duration kRateWindow = 3s;

bool HasRecentStrike(const ServerHealth::Entry& entry, BootTime now) {
  return entry.strikes > 0 && now - entry.last_strike < kStrikesForgottenAfter;
}

void Strike(ServerHealth::Entry& entry, BootTime now) {
  if (!HasRecentStrike(entry, now)) entry.strikes = 0;
  entry.held_until = now + kHoldMin * (1 << std::min(entry.strikes, kHoldDoublingsMax));
  entry.last_strike = now;
  ++entry.strikes;
}

void UpdateRate(ServerHealth::Entry& entry, const ServerReport& report, BootTime now) {
  using Seconds = std::chrono::duration<double>;
  if (!entry.report || report.repaired_bytes < entry.report->repaired_bytes) return;
  const double window = Seconds(kRateWindow).count();
  const auto copied = static_cast<double>(report.repaired_bytes - entry.report->repaired_bytes);
  entry.repair_rate =
      (entry.repair_rate * window + copied) / (window + Seconds(now - entry.heard).count());
}

const char* WhyDown(const ServerHealth::Entry& entry) {
  if (entry.report && !entry.report->failure.empty()) return "its device failed";
  if (!entry.reachable) return "it is gone or silent";
  if (entry.report && entry.report->stalled) return "its device hangs";
  return "it is cut off from other servers";
}

}  // namespace

void ServerHealth::Track(const ClusterMap& map, BootTime now) {
  std::erase_if(entries_, [&](const auto& entry) { return !map.FindServer(entry.first); });
  for (const Server& server : map.servers) {
    Entry& entry = entries_[server.id];
    if (entry.incarnation == server.incarnation) continue;
    entry.incarnation = server.incarnation;
    entry.report.reset();
    entry.heard = entry.down_since = entry.held_until = now;
    entry.deadline = now + kGrace;
    entry.reachable = entry.up = server.up;
    entry.repair_rate = 0;
    if (!server.up) last_fall_ = now;
  }
}

bool ServerHealth::Report(const ServerReport& report, BootTime now) {
  Entry& entry = entries_.at(report.server);
  const bool news =
      !entry.report || entry.heard <= last_fall_ || entry.report->settled != report.settled ||
      entry.report->failure != report.failure || entry.report->lost_blocks != report.lost_blocks ||
      std::ranges::any_of(report.groups,
                          [](const GroupReport& group) { return !group.caught_up.empty(); });
  if (entry.report && entry.report->stalled && !report.stalled) {
    const bool repeated = HasRecentStrike(entry, now);
    Strike(entry, now);
    if (!repeated) entry.held_until = now;
  }
  UpdateRate(entry, report, now);
  std::string failure = entry.report ? entry.report->failure : "";
  entry.report = report;
  if (!failure.empty()) entry.report->failure = std::move(failure);
  std::ranges::sort(entry.report->groups, {}, &GroupReport::group);
  entry.heard = now;
  entry.deadline = now + kSilenceLimit;
  entry.reachable = true;
  return Judge(report.server, entry, now) || news;
}

bool ServerHealth::ConnectionLost(ServerId server, std::uint64_t incarnation, BootTime now) {
  const auto found = entries_.find(server);
  if (found == entries_.end() || found->second.incarnation != incarnation) return false;
  found->second.reachable = false;
  return Judge(server, found->second, now);
}

bool ServerHealth::Tick(const ClusterMap& map, BootTime now) {
  bool changed = false;
  for (auto& [server, entry] : entries_) {
    if (now > entry.deadline) entry.reachable = false;
    changed = Judge(server, entry, now) || changed;
  }
  NoteBrokenLinks(now);
  if (const auto blamed = MostBlamed(map, now)) {
    Strike(entries_.at(*blamed), now);
    changed = Judge(*blamed, entries_.at(*blamed), now) || changed;
  }
  return changed;
}

void ServerHealth::Forgive(BootTime now) {
  for (auto& [server, entry] : entries_) entry.deadline = std::max(entry.deadline, now + kGrace);
  broken_since_.clear();
}

bool ServerHealth::Judge(ServerId server, Entry& entry, BootTime now) {
  const bool ailing = entry.report && (entry.report->stalled || !entry.report->failure.empty());
  const bool up = entry.reachable && !ailing && now >= entry.held_until;
  if (up == entry.up) return false;
  entry.up = up;
  if (up) {
    Log(LogLevel::kInfo, "server {} is up", server.value);
  } else {
    Log(LogLevel::kWarning, "server {} is down: {}", server.value, WhyDown(entry));
    entry.down_since = last_fall_ = now;
  }
  return true;
}

void ServerHealth::NoteBrokenLinks(BootTime now) {
  std::map<Link, BootTime> broken;
  for (const auto& [server, entry] : entries_) {
    if (!entry.up || !entry.report) continue;
    for (const ServerId peer : entry.report->unreachable) {
      const auto accused = entries_.find(peer);
      if (peer == server || accused == entries_.end() || !accused->second.up) continue;
      const auto known = broken_since_.find({server, peer});
      broken[{server, peer}] = known == broken_since_.end() ? now : known->second;
    }
  }
  broken_since_ = std::move(broken);
}

std::optional<ServerId> ServerHealth::MostBlamed(const ClusterMap& map, BootTime now) const {
  // If either end has fallen silent it is not a partition, and silence will decide.
  const bool ripe = std::ranges::any_of(broken_since_, [&](const auto& broken) {
    const auto& [link, since] = broken;
    return now - since >= kHearing && at(link.first).heard > since && at(link.second).heard > since;
  });
  if (!ripe) return std::nullopt;

  std::map<ServerId, std::set<ServerId>> peers;
  std::map<ServerId, int> accusations;
  for (const auto& [link, since] : broken_since_) {
    peers[link.first].insert(link.second);
    peers[link.second].insert(link.first);
    ++accusations[link.second];
  }
  // Evicting the only working member of a group would end nothing.
  std::set<ServerId> needed;
  for (const Pool& pool : map.pools) {
    for (const Group& group : pool.groups) {
      std::vector<ServerId> up = group.in_sync;
      std::erase_if(up, [&](ServerId server) { return !at(server).up; });
      if (up.size() == 1) needed.insert(up[0]);
    }
  }
  const auto blame = [&](const auto& entry) {
    const ServerId server = entry.first;
    return std::tuple(!needed.contains(server), entry.second.size(),
                      HasRecentStrike(at(server), now), accusations[server], server);
  };
  return std::ranges::max_element(peers, {}, blame)->first;
}

const GroupReport* ServerHealth::CurrentReport(GroupKey key, const Group& group) const {
  if (group.in_sync.empty()) return nullptr;
  const std::optional<ServerReport>& report = at(group.in_sync[0]).report;
  if (!report) return nullptr;
  const auto found = std::ranges::lower_bound(report->groups, key, {}, &GroupReport::group);
  const bool current =
      found != report->groups.end() && found->group == key && found->epoch == group.epoch;
  return current ? &*found : nullptr;
}

}  // namespace ark
