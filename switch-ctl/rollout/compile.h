#pragma once

// From rules to the tables of one switch.

#include <cstdint>
#include <string>
#include <vector>

#include "switch-ctl/rollout/view.h"
#include "switch-ctl/runtime/tables.h"

namespace ark::gray {

// The ids below it are for the neighbours in a switch's Wiring, and those from it on for backends.
inline constexpr std::uint32_t kFirstBackendHop = 32768;
// Bounds the neighbours on one port too, so that their ids stay below that.
inline constexpr std::uint32_t kNeighboursOnPortMax = kFirstBackendHop / (kSwitchPortMax + 2) - 1;

Status CheckWiring(const Wiring& wiring);

// What the switch of `sidecar` is to hold now.
SwitchTables Compile(const View& view, const Report& sidecar);
// The most entries that it will hold, at whatever stage each rollout is.
TableSizes PeakEntries(const View& view, const Report& sidecar);

// Rendezvous hashing: a bucket's backend changes only if that one leaves, or for one that joins.
// It depends on nothing but the names, so all switches agree. `pool` is not empty.
const Backend& OwnerOf(std::uint32_t bucket, const std::vector<const Backend*>& pool);

// The share of slots nearest to a percentage, and never none.
std::uint16_t SlotsOf(std::uint32_t basis_points);

}  // namespace ark::gray
