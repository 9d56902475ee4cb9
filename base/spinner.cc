#include "base/spinner.h"

#include <sched.h>

#include <algorithm>

namespace ark {
namespace {

constexpr int kMissesMax = 3;
// A thread that keeps the core for this long is computing. Behind it a poller waits out a whole
// time slice, where a sleeper would be woken at once.
constexpr Duration kCrowdedTurn = 500us;
constexpr Duration kRestMin = 2ms;
constexpr Duration kRestMax = 1s;

struct Crowding {
  BootTime rest_until;
  Duration rest{};
};
thread_local Crowding crowding;

}  // namespace

bool Spinner::ShouldSpin(BootTime now) const {
  return misses_ < kMissesMax && now - began_ < limit_ && now >= crowding.rest_until;
}

void Spinner::GiveWay(const Clock& clock) {
  const BootTime before = clock.Now();
  sched_yield();
  const BootTime after = clock.Now();
  if (after - before < kCrowdedTurn) return;
  const bool again = before - crowding.rest_until < 2 * kRestMin;
  crowding.rest = again ? std::clamp(4 * crowding.rest, kRestMin, kRestMax) : kRestMin;
  crowding.rest_until = after + crowding.rest;
}

void Spinner::End(BootTime now) {
  misses_ = now - began_ < limit_ ? 0 : std::min(misses_ + 1, kMissesMax);
}

}  // namespace ark
