#pragma once

// The stores' answers to one query, sorted by volume and lane. For this folder's .cc files only.

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "proto/history/history.h"
#include "proto/history/messages.h"

namespace ark {

// One store's history of one lane.
struct HistoryCopy {
  StoreApi* store = nullptr;
  std::string data_address;
  spb::History history;
  // The ids of snapshots and holds whose removal this store has missed. They are not in `history`.
  std::vector<std::uint64_t> outdated{};
};
using LaneCopies = std::vector<HistoryCopy>;
// Orders copies by how far they reach. One that is damaged comes before all others.
std::tuple<bool, Stamp, std::int64_t> NewnessOf(const HistoryCopy& copy);

struct SurveyedVolume {
  spb::Facts facts;  // The newest that any store has.
  std::vector<LaneCopies> lanes;
};

// A history begins with an empty disk, which a restored volume never was.
inline bool IsFalseStart(const SurveyedVolume& volume, Stamp stamp) {
  return volume.facts.restored() && stamp == Stamp{};
}

// Whether the clock may have shown `time` during a gap that came after the point `since`, or in any
// gap. The copy does not know what the disk was then, whatever other reading of that time it has.
bool MayHaveMissed(const spb::History& history, WallTime time, Stamp since = {});

// Empty if some store has each of its lanes.
std::string DescribeMissingLane(const SurveyedVolume& volume);

struct Survey {
  std::vector<SurveyedVolume> volumes;  // Oldest first.
  std::vector<std::string> silent;      // Why each store that did not answer did not.
  std::vector<std::string> unreadable;
  std::optional<Duration> full_in;  // Of the stores that hold any of the volumes.
  bool all_have_unreadable = true;
};

spb::QueryRequest QueryFor(const std::string& name, const HistoryClient::Live& live);
// kUnavailable if no store answers, and kNotFound if none has the name that was asked for.
Result<Survey> TakeSurvey(const std::vector<std::shared_ptr<StoreApi>>& stores, bool at_once,
                          const spb::QueryRequest& query);
// For the id of a snapshot or a hold.
std::uint64_t NewKeepId();
// The volume that has the name now, or had it last.
Result<const SurveyedVolume*> NewestVolume(const Survey& survey, const HistoryClient::Live& live);

// Of volumes that held one name.
Timeline TimelineOf(std::span<const SurveyedVolume> volumes);
// Says why `time` is not a point, and names its neighbours.
Error RefuseTime(const Timeline& timeline, WallTime time);

}  // namespace ark
