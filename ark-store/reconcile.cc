#include "ark-store/reconcile.h"

#include "ark-store/keeps.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

// Holds come before removals, so that one which was replaced is never absent.
std::vector<spb::KeepRequest> FindMissed(const VolumeHistory& history,
                                         std::span<const spb::History> theirs,
                                         const std::set<std::uint64_t>& removed) {
  spb::KeepRequest removals;
  std::set<std::string> snapshots{""};
  std::set<std::string> holds;
  history.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
    for (const spb::Pin& pin : manifest.pins()) {
      if (removed.contains(pin.id()) && !IsLocked(manifest, pin)) {
        removals.add_removed(pin.id());
      } else {
        snapshots.insert(pin.snapshot());
      }
    }
    for (const spb::Hold& hold : manifest.holds()) {
      if (removed.contains(hold.id())) {
        removals.add_removed(hold.id());
      } else {
        holds.insert(hold.tag());
      }
    }
  });
  std::vector<spb::KeepRequest> missed;
  for (const spb::History& other : theirs) {
    for (const spb::Hold& hold : other.holds()) {
      if (removed.contains(hold.id()) || !holds.insert(hold.tag()).second) continue;
      *missed.emplace_back().mutable_add_hold() = hold;
    }
  }
  if (!removals.removed().empty()) missed.push_back(std::move(removals));
  for (const spb::History& other : theirs) {
    for (const spb::Pin& pin : other.pins()) {
      if (removed.contains(pin.id()) || !snapshots.insert(pin.snapshot()).second) continue;
      *missed.emplace_back().mutable_add_snapshot() = pin;
    }
  }
  return missed;
}

}  // namespace

Status Reconcile(VolumeHistory& history, std::span<const spb::History> theirs,
                 const std::set<std::uint64_t>& removed, bool fed, const MendContext& context) {
  std::string lacking;
  bool behind = false;
  for (const spb::KeepRequest& request : FindMissed(history, theirs, removed)) {
    const Status kept = history.Keep(request);
    if (!kept.Is(ErrorCode::kOutOfRange)) continue;
    const spb::Pin& pin = request.add_snapshot();
    const auto at = history.Position();
    if (fed && at && (at->in_gap || at->complete < FromMessage(pin.stamp()))) {
      behind = true;
    } else {
      lacking = pin.snapshot();
    }
  }
  if (behind) return Error(ErrorCode::kBehind, "a history has yet to reach a snapshot");
  Status copied;
  if (!lacking.empty()) {
    const auto upkeep = history.AwaitUpkeep();
    copied = CopyFromAnyPeer(history, context);
  }
  history.SetTrouble(VolumeHistory::Concern::kCopies,
                     copied ? ""
                            : "only another store holds the snapshot '" + lacking +
                                  "', and it cannot be copied: " + copied.error().message());
  return {};
}

}  // namespace ark
