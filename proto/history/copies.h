#pragma once

// Looks into the copies that a survey found. For this folder's .cc files only.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "proto/history/survey.h"

namespace ark {

struct LanePoint {
  Stamp stamp;
  std::uint64_t size;
};
LanePoint PointOf(const auto& message) { return {FromMessage(message.stamp()), message.size()}; }

std::vector<const HistoryCopy*> CopiesOf(std::span<const SurveyedVolume> volumes);
const spb::Pin* FindSnapshot(const HistoryCopy& copy, const std::string& snapshot);
Error NoSnapshot(const std::string& name, const std::string& snapshot);

// Copies with different gaps may each know another reading of a time that the clock showed twice.
// So each is taken at the `highest` stamp that any has found, or not at all.
std::optional<LanePoint> Align(const spb::History& history, LanePoint own, LanePoint highest);

}  // namespace ark
