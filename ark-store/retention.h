#pragma once

// What a history keeps, as functions of its manifest.
//
// The *horizon* is the start of the first run. Every moment since is a point; before it, only pins
// are. Nothing here reads a wall clock: a point expires by the history's *age*, which counts how
// long a store has been running with it, so neither a clock step nor an outage expires anything.

#include <optional>
#include <string>
#include <vector>

#include "ark-store/table.h"
#include "proto/history/policy.h"

namespace ark {

inline constexpr std::string_view kBaseTier = "base";
inline constexpr std::string_view kSnapshotTier = "snapshot";

// With the lock applied.
RetentionPolicy PolicyOf(const spb::Manifest& manifest);
// The horizon moves this far at a time, which keeps the layers few.
Duration ExpiryStep(const RetentionPolicy& policy);
// The manifest's state must be current.
void TakeFacts(spb::Manifest& manifest, const spb::Facts& facts);
void DropPinsPast(spb::Manifest& manifest, Stamp stamp);

// Notes that the store has the newest point at the present age.
void TakeSample(spb::Manifest& manifest, const spb::StreamState& state);
// Whether losing the age since `saved_age` in a crash would delay expiry noticeably.
bool ShouldSaveAge(const spb::Manifest& manifest, const spb::StreamState& state,
                   std::int64_t saved_age);

// Where the horizon should move to, if it is time.
std::optional<spb::AgeSample> DueHorizon(const spb::Manifest& manifest,
                                         const spb::StreamState& state);
// Pins the tiers' points on the way. Needs a manifest without an open segment.
Status AdvanceHorizon(spb::Manifest& manifest, const TableList& tables, const spb::AgeSample& to);

// For each pin, the tier that keeps it, or nothing if it has expired.
std::vector<std::string> TiersOfPins(const spb::Manifest& manifest);
void DropExpiredPins(spb::Manifest& manifest);
// Whether all is over for the history of a removed volume.
bool HasExpired(const spb::Manifest& manifest);

// The next merge that is worth its cost. Where space is `tight`, it takes one segment at a time.
std::optional<spb::Merge> PlanMerge(const spb::Manifest& manifest, const spb::StreamState& state,
                                    bool tight);
// Such a merge may free nothing until its end, and so need more room than the reserve.
bool SpansSegments(const spb::Manifest& manifest, const spb::Merge& merge);

}  // namespace ark
