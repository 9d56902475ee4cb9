#pragma once

// Reads every byte of a table against its checksums, and changes nothing.

#include <map>
#include <optional>
#include <vector>

#include "ark-store/volume_history.h"

namespace ark {

// The entries that lie in each piece, by the piece's position.
using PieceMap = std::map<std::uint32_t, std::vector<Entry>>;

struct TableDamage {
  PieceMap pieces;
  std::optional<Error> structure;  // In the header, the index or a batch's records.
};

inline bool FlatOut() { return false; }

// Fails for damage to the structure.
Status CheckTable(const Table& table, PieceMap& damaged, const GiveWay& give_way = FlatOut);
// By name, so that a file which was deleted or replaced while it is open is noticed too.
TableDamage FindDamage(const VolumeHistory& history, const Table& table,
                       const GiveWay& give_way = FlatOut);

}  // namespace ark
