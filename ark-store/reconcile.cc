#include "ark-store/reconcile.h"

#include <set>

#include "ark-store/retention.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

std::vector<spb::KeepRequest> FindMissing(const VolumeHistory& history,
                                          std::span<const spb::History> theirs) {
  std::set<std::string> snapshots{""};
  std::set<std::string> holds;
  history.Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
    for (const spb::Pin& pin : manifest.pins()) snapshots.insert(pin.snapshot());
    for (const spb::Hold& hold : manifest.holds()) holds.insert(hold.tag());
  });
  std::vector<spb::KeepRequest> missing;
  for (const spb::History& other : theirs) {
    for (const spb::Hold& hold : other.holds()) {
      if (holds.insert(hold.tag()).second) *missing.emplace_back().mutable_add_hold() = hold;
    }
    for (const spb::Pin& pin : other.pins()) {
      if (!snapshots.insert(pin.snapshot()).second) continue;
      *missing.emplace_back().mutable_add_snapshot() = pin;
    }
  }
  return missing;
}

}  // namespace

Status Reconcile(VolumeHistory& history, std::span<const spb::History> theirs, bool fed,
                 const MendContext& context) {
  std::string lacking;
  bool behind = false;
  for (const spb::KeepRequest& request : FindMissing(history, theirs)) {
    const Status kept = history.Keep(request, /*unless_removed=*/true);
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
  const Status copied = lacking.empty() ? Status() : CopyFromAnyPeer(history, context);
  history.SetTrouble(VolumeHistory::Concern::kCopies,
                     copied ? ""
                            : "only another store holds the snapshot '" + lacking +
                                  "', and it cannot be copied: " + copied.error().message());
  return {};
}

}  // namespace ark
