#include "agent/idle_ticks.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace ark {
namespace {

// A volume's ticks grow twice as far apart each time, between these.
constexpr std::uint64_t kSecondsApartMin = 2;
constexpr std::uint64_t kSecondsApartMax = 16;
// Ticks a second for the whole host, while something is being written and while nothing is.
constexpr double kBusyRate = 2;
constexpr double kIdleRate = 0.2;
constexpr double kSavedTicksMax = 4;

}  // namespace

std::vector<VolumeId> IdleTicks::Choose(const std::vector<Sighting>& attached) {
  ++now_;
  std::map<VolumeId, Seen> seen;
  std::set<std::string_view> busy_groups;
  for (const Sighting& one : attached) {
    const auto old = seen_.find(one.volume);
    const bool written = old == seen_.end() || old->second.progress != one.progress;
    seen[one.volume] = written ? Seen{one.progress, now_, now_} : old->second;
    if (written) busy_groups.insert(one.group);
  }
  seen_ = std::move(seen);
  allowance_ = std::min(kSavedTicksMax, allowance_ + (busy_groups.empty() ? kIdleRate : kBusyRate));

  std::vector<std::tuple<std::uint64_t, std::uint64_t, VolumeId>> due;
  for (const Sighting& one : attached) {
    Seen& last = seen_[one.volume];
    if (!one.group.empty() && busy_groups.contains(one.group)) last.stirred = now_;
    const std::uint64_t apart = std::clamp(last.reached - std::min(last.reached, last.stirred),
                                           kSecondsApartMin, kSecondsApartMax);
    if (now_ - last.reached >= apart) due.emplace_back(apart, last.reached, one.volume);
  }
  std::ranges::sort(due);
  std::vector<VolumeId> chosen;
  for (const auto& [apart, reached, volume] : due) {
    if (allowance_ < 1) break;
    allowance_ -= 1;
    seen_[volume].reached = now_;
    chosen.push_back(volume);
  }
  return chosen;
}

}  // namespace ark
