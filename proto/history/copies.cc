#include "proto/history/copies.h"

#include <fmt/core.h>

#include <algorithm>

#include "proto/history/batch.h"

namespace ark {
namespace {

// One state has two stamps only between epochs, where histories that caught up in different ways
// have different records.
bool IsSameState(Stamp lower, Stamp higher) {
  return lower == higher || (higher.sequence == kLastSequence && lower.epoch == higher.epoch) ||
         (higher.sequence == 0 && lower.epoch < higher.epoch);
}

}  // namespace

std::vector<const HistoryCopy*> CopiesOf(std::span<const SurveyedVolume> volumes) {
  std::vector<const HistoryCopy*> all;
  for (const SurveyedVolume& volume : volumes) {
    for (const LaneCopies& copies : volume.lanes) {
      for (const HistoryCopy& copy : copies) all.push_back(&copy);
    }
  }
  return all;
}

const spb::Pin* FindSnapshot(const HistoryCopy& copy, const std::string& snapshot) {
  const auto pin = std::ranges::find(copy.history.pins(), snapshot, &spb::Pin::snapshot);
  return pin == copy.history.pins().end() ? nullptr : &*pin;
}

Error NoSnapshot(const std::string& name, const std::string& snapshot) {
  return {
      ErrorCode::kNotFound,
      fmt::format("volume '{0}' has no snapshot '{1}'; see 'ark snapshot ls {0}'", name, snapshot)};
}

std::optional<LanePoint> Align(const spb::History& history, LanePoint own, LanePoint highest) {
  if (Holds(history, highest.stamp)) return highest;
  return IsSameState(own.stamp, highest.stamp) ? std::optional(own) : std::nullopt;
}

}  // namespace ark
