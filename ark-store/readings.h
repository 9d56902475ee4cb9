#pragma once

// Which points a history has, and which of them a time names.

#include <cstdint>

#include "ark-store/table.h"

namespace ark {

// Whether a manifest from a file or a peer is safe to work with.
bool IsSound(const spb::Manifest& manifest);
bool IsPoint(const spb::Manifest& manifest, const spb::StreamState& state, Stamp stamp);

// The point at a time within `run`. It reads at most one batch's records. `tables` ascend by
// number.
Result<Stamp> StampAt(const TableList& tables, const spb::Run& run, std::int64_t time);

// Fills in what a query says of a history, but for readings, sizes and trouble.
void Summarize(const spb::Manifest& manifest, const spb::StreamState& state, bool with_activity,
               spb::History& history);
// Adds the states that the disk had at `time` to a history that was summarized.
Status AddReadings(const spb::StreamState& state, const TableList& tables, std::int64_t time,
                   spb::History& history);

}  // namespace ark
