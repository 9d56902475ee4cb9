#pragma once

#include <map>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "proto/cluster_state.h"

namespace ark {

// Decides which chunk servers are up, from their reports and their silence. A wrong verdict costs
// a short pause and a rejoin, never data.
class ServerHealth {
 public:
  // A little over three heartbeats.
  static constexpr Duration kSilenceLimit = 1600ms;
  // For a server to find a new leader, or to report after it has registered.
  static constexpr Duration kGrace = 3s;

  struct Entry {
    std::uint64_t incarnation = 0;
    std::optional<ServerReport> report{};  // Its last, in this incarnation and this term.
    BootTime heard{};
    BootTime deadline{};
    bool reachable = false;  // By the manager.
    bool up = false;
    BootTime down_since{};
    // Kept out for a growing time after each partition or repeated stall.
    BootTime held_until{};
    BootTime last_strike{};
    int strikes = 0;
    double repair_rate = 0;  // Bytes per second.
  };

  // Follows the servers that the map lists, and their restarts.
  void Track(const ClusterMap& map, BootTime now);
  // These three return whether the map may need to change as a result.
  // Requires a tracked server's current incarnation.
  bool Report(const ServerReport& report, BootTime now);
  bool ConnectionLost(ServerId server, std::uint64_t incarnation, BootTime now);
  bool Tick(const ClusterMap& map, BootTime now);
  // The manager itself was not listening, so silence means nothing.
  void Forgive(BootTime now);

  const std::map<ServerId, Entry>& entries() const { return entries_; }
  const Entry& at(ServerId server) const { return entries_.at(server); }
  // What the group's primary says about its current epoch, if anything.
  const GroupReport* CurrentReport(GroupKey key, const Group& group) const;

 private:
  using Link = std::pair<ServerId, ServerId>;  // The first cannot reach the second.

  bool Judge(ServerId server, Entry& entry, BootTime now);
  void NoteBrokenLinks(BootTime now);
  std::optional<ServerId> MostBlamed(const ClusterMap& map, BootTime now) const;

  std::map<ServerId, Entry> entries_;
  std::map<Link, BootTime> broken_since_;
  BootTime last_fall_;
};

}  // namespace ark
