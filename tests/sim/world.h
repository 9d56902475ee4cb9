#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <random>
#include <set>
#include <string>

#include "base/loop.h"
#include "tests/sim/fake_clock.h"

namespace ark {

using HostId = int;

// One seeded universe: a clock, the loops of its processes, and which hosts can hear which.
class World {
 public:
  // A process's loop. Its owner destroys everything that runs on it first.
  class Process : public Loop, public Linked {
   public:
    Process(World& world, HostId its_host) : Loop(world.clock), host(its_host) {
      world.processes_.push_back(*this);
    }
    const HostId host;
    bool frozen = false;
  };

  explicit World(std::uint64_t seed) : random_(seed) {}

  // Runs the next loop that has work, moving time on if none has any now.
  void Step();
  // False if `done` is still false after `limit`.
  template <typename Done>
  bool RunUntil(Duration limit, Done done) {
    const BootTime deadline = clock.Now() + limit;
    Timer wake(loop, [] {});
    wake.Start(limit);
    while (!done()) {
      if (clock.Now() >= deadline) return false;
      Step();
    }
    return true;
  }
  void RunFor(Duration time) {
    RunUntil(time, [] { return false; });
  }

  // These avoid the standard distributions, whose results differ between libraries.
  std::uint64_t Below(std::uint64_t bound) { return random_() % bound; }
  bool Chance(double probability) {
    return static_cast<double>(random_() >> 11) < probability * 0x1p53;
  }
  Duration Between(Duration least, Duration most) {
    return least + Duration(Below(static_cast<std::uint64_t>((most - least).count()) + 1));
  }

  bool Hears(HostId from, HostId to) const { return !blocked.contains({from, to}); }
  // Notes that a fault happened or a rare path was taken.
  void Reached(const std::string& what, std::uint64_t times = 1) { reached[what] += times; }
  // Notes a broken promise; only the first is kept.
  void Violation(const std::string& what);

  FakeClock clock;
  std::set<std::pair<HostId, HostId>> blocked;
  std::map<std::string, std::uint64_t> reached;
  std::string violation;

 private:
  std::mt19937_64 random_;
  List<Process> processes_;

 public:
  // For the network and the scenario. It never freezes.
  Process loop{*this, -1};
};

}  // namespace ark
