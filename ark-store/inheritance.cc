#include "ark-store/inheritance.h"

#include <algorithm>
#include <array>

#include "ark-store/readings.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

Result<Stamp> FindPoint(const VolumeHistory& parent, const spb::Manifest& child) {
  const spb::Facts& facts = child.facts();
  Result<Stamp> found = Error(ErrorCode::kNotFound, "the store does not have the point");
  parent.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& state) {
    if (manifest.lane() != child.lane() || manifest.facts().lanes() != facts.lanes()) return;
    const auto pin = std::ranges::find(manifest.pins(), facts.parent_pin(), &spb::Pin::snapshot);
    if (pin == manifest.pins().end()) return;
    const Stamp stamp = FromMessage(pin->stamp());
    if (IsPoint(manifest, state, stamp) && stamp.epoch.value < facts.first_epoch() &&
        pin->size() == facts.created_size()) {
      found = stamp;
    }
  });
  return found;
}

// The numbers change, but not their order, which breaks ties between entries.
Status LinkTables(const spb::Manifest& from, Stamp point, VolumeHistory& child, spb::Manifest& to) {
  std::vector<spb::TableInfo> tables(from.tables().begin(), from.tables().end());
  std::erase_if(tables, [point](const auto& info) { return FromMessage(info.lowest()) > point; });
  std::ranges::sort(tables, {}, &spb::TableInfo::number);
  std::array<std::vector<Folder::NewName>, 2> links;
  for (spb::TableInfo& info : tables) {
    const std::string name = TableName(KeyOf(from.facts(), from.lane()), info.number());
    info.set_number(child.ReserveTableNumber());
    links.at(info.in_layer_folder() ? 1 : 0)
        .push_back({name, TableName(child.key(), info.number())});
    if (info.origin().empty()) info.set_origin(name);
    info.set_inherited(true);
    Assign(info.mutable_highest(), std::min(FromMessage(info.highest()), point));
    info.clear_first_change();
    *to.add_tables() = std::move(info);
  }
  ARK_TRY(child.shelf().folder(false).Link(links[0]));
  return child.shelf().folder(true).Link(links[1]);
}

// As if a writer had made the disk so, and gone, at the moment of the volume's creation.
void StartAt(Stamp start, spb::Manifest& manifest) {
  spb::StreamState& state = *manifest.mutable_state();
  for (spb::Stamp* stamp :
       {state.mutable_position()->mutable_head(), state.mutable_position()->mutable_complete(),
        state.mutable_runs(0)->mutable_first(), state.mutable_runs(0)->mutable_last(),
        manifest.mutable_merged()}) {
    Assign(stamp, start);
  }
  manifest.set_wants_past(false);
}

}  // namespace

Status Inherit(VolumeHistory& child, VolumeHistory& parent) {
  spb::Manifest manifest = child.Snapshot().manifest;
  ARK_TRY(FindPoint(parent, manifest));
  // In a step of its own: until that is durable, recovery may still cut the segment's file.
  ARK_TRY(parent.Edit([](spb::Manifest&, const TableList&) { return Status(); }, true));
  ARK_ASSIGN(const Stamp point, FindPoint(parent, manifest));
  Status done = Error(ErrorCode::kNotFound, "the point has just expired");
  // No merge can remove a file meanwhile.
  parent.Inspect([&](const spb::Manifest& theirs, const spb::StreamState& state) {
    if (IsPoint(theirs, state, point)) done = LinkTables(theirs, point, child, manifest);
  });
  StartAt({WriterEpoch(manifest.facts().first_epoch()), 0}, manifest);
  if (done) done = child.Replace(manifest);
  for (const spb::TableInfo& info : manifest.tables()) {
    if (child.Uses(info.number())) continue;
    (void)child.shelf()
        .folder(info.in_layer_folder())
        .Remove(TableName(child.key(), info.number()));
  }
  return done;
}

}  // namespace ark
