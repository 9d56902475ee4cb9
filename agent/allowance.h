#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>

#include "base/turnstile.h"
#include "proto/agent/socket.h"

namespace ark {

// One grant holder's share of the agent, over all its connections. It grows with its disks, all of
// which may attach at once when an agent starts.
class Allowance {
 public:
  explicit Allowance(Loop& loop) : loop_(loop) {
    while (lanes_.size() < kLanes) lanes_.emplace_back(loop);
  }

  void SetDisks(std::size_t disks) { disks_ = disks; }
  std::size_t connections_max() const { return kSpareConnections + 2 * disks_; }

  // Books a request, and says how long it must wait.
  Duration Book(AgentOp op) {
    const BootTime now = loop_.Now();
    const Duration burst = kBurst + static_cast<int>(disks_) * kBurstPerDisk;
    const bool maps_memory = op == AgentOp::kRing || op == AgentOp::kMeter;
    booked_until_ = std::max(booked_until_, now) + (maps_memory ? kMappingCost : kRequestCost);
    return std::max(booked_until_ - now - burst, Duration());
  }
  // Forgetting it now gives its holder nothing.
  bool rested() const { return booked_until_ <= loop_.Now(); }

  // A request runs only during a turn here, so that no holder has more than a few of the threads
  // that call the manager and the stores.
  Turnstile& Lane() {
    const auto idle = std::ranges::find_if(lanes_, &Turnstile::idle);
    return idle != lanes_.end() ? *idle : lanes_[next_lane_++ % kLanes];
  }

 private:
  static constexpr std::size_t kLanes = 4;
  static constexpr std::size_t kSpareConnections = 16;
  // 100 requests a second, or 4 rings and meters. Attaching a disk costs about 600 ms.
  static constexpr Duration kRequestCost = 10ms;
  static constexpr Duration kMappingCost = 250ms;
  static constexpr Duration kBurst = 5s;
  static constexpr Duration kBurstPerDisk = 2s;

  Loop& loop_;
  std::size_t disks_ = 0;
  BootTime booked_until_;
  std::deque<Turnstile> lanes_;
  std::size_t next_lane_ = 0;
};

}  // namespace ark
