#pragma once

// SwitchTables as rows, and the order in which one set of rows safely becomes another.

#include <array>
#include <compare>
#include <cstdint>
#include <vector>

#include "base/result.h"
#include "switch-ctl/runtime/tables.h"

namespace ark {

// Fields and parameters are in the order of the P4 program. Those that a table lacks are zero.
struct SwitchEntry {
  struct Key {
    // The bits that a prefix leaves open. It comes first so that narrow prefixes sort first.
    std::uint32_t open_bits = 0;
    std::array<std::uint32_t, 6> fields{};
    auto operator<=>(const Key&) const = default;
  };
  using Params = std::array<std::uint64_t, 5>;
  // Stands for an action that we never write: it differs from every action of ours.
  static constexpr Params kForeignAction = {~0ULL, ~0ULL, ~0ULL, ~0ULL, ~0ULL};

  Key key;
  Params params{};
  bool operator==(const SwitchEntry&) const = default;
};

// Indexed by SwitchTable, each sorted by key.
using SwitchEntries = std::array<std::vector<SwitchEntry>, kSwitchTables>;

SwitchEntries ToEntries(const SwitchTables& tables);
void SortEntries(SwitchEntries& entries);
// How many keys are in only one of them, or have different actions.
std::uint64_t CountDifferences(const SwitchEntries& first, const SwitchEntries& second);

struct SwitchUpdate {
  enum class Kind : std::uint8_t { kInsert, kModify, kDelete };
  Kind kind;
  SwitchEntry entry;
};

// Updates that may be applied in any order, but only once all earlier steps have been.
struct SwitchStep {
  SwitchTable table;
  std::vector<SwitchUpdate> updates;
};

// Make before break. If both ends pass CheckTables(), each packet changes from its old group to
// its new one, and is never without a next hop. Only when a table cannot hold its old and new
// entries at once do old ones go first, and their packets meanwhile follow the next wider rule.
// kNoSpace if that would leave packets with nothing to follow.
Result<std::vector<SwitchStep>> PlanSteps(const SwitchEntries& from, const SwitchEntries& to,
                                          const TableSizes& sizes);

}  // namespace ark
