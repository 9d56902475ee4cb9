#include "ark-store/table_check.h"

#include <fmt/core.h>

namespace ark {
namespace {

Status CheckBatches(const Table& table, File& file, const PieceMap& indexed,
                    const GiveWay& give_way) {
  const std::uint64_t end = table.info().data_bytes();
  for (std::uint64_t position = sizeof(TableHeader); position < end;) {
    give_way();
    const auto batch = ReadBatch(file, position, end);
    if (!batch) return batch.error().While(fmt::format("{} at byte {}", table.path(), position));
    position += batch->header.payload_position();
    for (const Piece& piece : batch->pieces) {
      if (!indexed.contains(static_cast<std::uint32_t>(position))) {
        ARK_TRY(table.ReadPiece(position, piece, Buffer::Allocate(piece.raw_bytes).bytes()));
      }
      position += piece.stored_bytes;
    }
  }
  return {};
}

}  // namespace

Status CheckTable(const Table& table, PieceMap& damaged, const GiveWay& give_way) {
  ARK_ASSIGN(const auto file, table.file());
  ARK_TRY(table.CheckDirectory());
  Table::PageCache cache;
  std::vector<Entry> entries;
  ARK_TRY(table.Find({0, kVolumeBytesMax}, cache, entries));
  PieceMap pieces;
  for (const Entry& entry : entries) {
    if (entry.has_data()) pieces[entry.position].push_back(entry);
  }
  for (const auto& [position, users] : pieces) {
    give_way();
    const Piece& piece = users.front().piece;
    if (!table.ReadPiece(position, piece, Buffer::Allocate(piece.raw_bytes).bytes())) {
      damaged.emplace(position, users);
    }
  }
  ARK_TRY(table.Marks());
  if (!table.info().layer()) ARK_TRY(CheckBatches(table, *file, pieces, give_way));
  // An append may be rewriting an open segment's header just now.
  if (!ReadTableHeader(*file, table.path())) ARK_TRY(ReadTableHeader(*file, table.path()));
  return {};
}

TableDamage FindDamage(const VolumeHistory& history, const Table& table, const GiveWay& give_way) {
  TableDamage damage;
  const spb::TableInfo& info = table.info();
  Status checked = CheckTable(table, damage.pieces, give_way);
  if (const auto named = OpenTable(history.shelf(), history.key(), info)->file();
      checked && !named && history.Uses(info.number())) {
    checked = named.error();
  }
  if (!checked) damage.structure = checked.error();
  return damage;
}

}  // namespace ark
