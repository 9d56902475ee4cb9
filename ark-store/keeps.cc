#include "ark-store/keeps.h"

#include <fmt/core.h>

#include <set>

#include "ark-store/readings.h"
#include "ark-store/stream_state.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr int kPinsMax = 100'000;
constexpr int kHoldsMax = 1000;
// 32 KiB of manifest, and half a year of hourly snapshots. A store that is away for more removals
// brings the oldest back, which loses nothing.
constexpr int kRemovalsMax = 4096;

bool WasRemoved(const spb::Manifest& manifest, std::uint64_t id) {
  return std::ranges::count(manifest.removed(), id) > 0;
}

void NoteRemoval(spb::Manifest& manifest, std::uint64_t id) {
  if (id == 0 || WasRemoved(manifest, id)) return;
  auto& removed = *manifest.mutable_removed();
  if (removed.size() >= kRemovalsMax) removed.erase(removed.begin());
  removed.Add(id);
}

template <typename List, typename Predicate>
void RemoveIf(spb::Manifest& manifest, List* list, Predicate predicate) {
  EraseIf(list, [&](const auto& item) {
    if (!predicate(item)) return false;
    NoteRemoval(manifest, item.id());
    return true;
  });
}

void RemoveByIds(spb::Manifest& manifest, const auto& list) {
  std::set<std::uint64_t> ids(list.begin(), list.end());
  ids.erase(0);
  RemoveIf(manifest, manifest.mutable_pins(),
           [&](const spb::Pin& pin) { return ids.contains(pin.id()) && !IsLocked(manifest, pin); });
  RemoveIf(manifest, manifest.mutable_holds(),
           [&](const spb::Hold& hold) { return ids.contains(hold.id()); });
}

// Removing either would take both.
Status CheckIdIsFree(const spb::Manifest& manifest, std::uint64_t id) {
  if (id == 0 || (std::ranges::count(manifest.pins(), id, &spb::Pin::id) == 0 &&
                  std::ranges::count(manifest.holds(), id, &spb::Hold::id) == 0)) {
    return {};
  }
  return Error(ErrorCode::kExists, "another snapshot or hold has that id");
}

Status AddSnapshot(spb::Manifest& manifest, const spb::Pin& wanted) {
  ARK_TRY(CheckSnapshotName(wanted.snapshot()));
  const Stamp stamp = FromMessage(wanted.stamp());
  spb::Pin pin;
  pin.set_size(SizeAt(manifest.state(), stamp));
  for (const spb::Pin& other : manifest.pins()) {
    const bool same_point = FromMessage(other.stamp()) == stamp;
    if (same_point) pin.set_size(other.size());
    if (other.snapshot() != wanted.snapshot()) continue;
    if (same_point && other.time() == wanted.time()) return {};
    return Error(ErrorCode::kExists, "a snapshot of that name exists");
  }
  ARK_TRY(CheckIdIsFree(manifest, wanted.id()));
  if (!IsPoint(manifest, manifest.state(), stamp)) {
    return Error(ErrorCode::kOutOfRange, "the store does not hold that point");
  }
  if (manifest.pins_size() >= kPinsMax) {
    return Error(ErrorCode::kNoSpace, fmt::format("a volume keeps at most {} points", kPinsMax));
  }
  pin.set_snapshot(wanted.snapshot());
  pin.set_id(wanted.id());
  pin.set_time(wanted.time());
  pin.set_age(manifest.age());
  Assign(pin.mutable_stamp(), stamp);
  InsertPin(manifest, std::move(pin));
  return {};
}

Status RemoveSnapshot(spb::Manifest& manifest, const std::string& name) {
  auto& pins = *manifest.mutable_pins();
  const auto pin = std::ranges::find(pins, name, &spb::Pin::snapshot);
  if (name.empty() || pin == pins.end()) return {};
  if (IsLocked(manifest, *pin)) {
    const Duration left(pin->age() + manifest.lock() - manifest.age());
    return Error(ErrorCode::kDenied,
                 "the volume's lock keeps the snapshot for another " + FormatRoughDuration(left));
  }
  NoteRemoval(manifest, pin->id());
  pins.erase(pin);
  return {};
}

Status ReleaseHold(spb::Manifest& manifest, const std::string& tag) {
  ARK_TRY(CheckName(tag, "hold"));
  RemoveIf(manifest, manifest.mutable_holds(),
           [&](const spb::Hold& hold) { return hold.tag() == tag; });
  return {};
}

// It takes the place of one with the same tag.
Status AddHold(spb::Manifest& manifest, const spb::Hold& wanted) {
  EraseIf(manifest.mutable_holds(), [&](const spb::Hold& hold) {
    return hold.id() == wanted.id() && hold.tag() == wanted.tag();
  });
  ARK_TRY(CheckIdIsFree(manifest, wanted.id()));
  ARK_TRY(ReleaseHold(manifest, wanted.tag()));
  if (manifest.holds_size() >= kHoldsMax) {
    return Error(ErrorCode::kNoSpace, fmt::format("a volume has at most {} holds", kHoldsMax));
  }
  // Field by field, since a message also carries whatever unknown fields it came with.
  spb::Hold& hold = *manifest.add_holds();
  hold.set_tag(wanted.tag());
  hold.set_since(wanted.since());
  hold.set_id(wanted.id());
  return {};
}

}  // namespace

bool IsLocked(const spb::Manifest& manifest, const spb::Pin& pin) {
  return manifest.age() - pin.age() < manifest.lock();
}

void InsertPin(spb::Manifest& manifest, spb::Pin pin) {
  const auto order = [](const spb::Pin& p) { return std::pair(FromMessage(p.stamp()), p.time()); };
  auto& pins = *manifest.mutable_pins();
  pins.Add(std::move(pin));
  for (int i = pins.size() - 1; i > 0 && order(pins[i]) < order(pins[i - 1]); --i) {
    pins.SwapElements(i, i - 1);
  }
}

Status ApplyKeep(spb::Manifest& manifest, const spb::KeepRequest& request) {
  RemoveByIds(manifest, request.removed());
  if (WasRemoved(manifest, request.add_snapshot().id()) ||
      WasRemoved(manifest, request.add_hold().id())) {
    return Error(ErrorCode::kStale, "it has been removed meanwhile");
  }
  if (request.has_add_snapshot()) return AddSnapshot(manifest, request.add_snapshot());
  if (request.has_remove_snapshot()) return RemoveSnapshot(manifest, request.remove_snapshot());
  if (request.has_add_hold()) return AddHold(manifest, request.add_hold());
  if (request.has_release_hold()) return ReleaseHold(manifest, request.release_hold());
  return {};
}

Status CarryKeeps(const spb::Manifest& mine, spb::Manifest& copy) {
  RemoveByIds(copy, mine.removed());
  std::set<std::pair<std::string, std::int64_t>> snapshots;
  for (const spb::Pin& pin : copy.pins()) snapshots.emplace(pin.snapshot(), pin.time());
  for (const spb::Pin& pin : mine.pins()) {
    if (!IsSnapshot(pin) || snapshots.contains({pin.snapshot(), pin.time()}) ||
        (WasRemoved(copy, pin.id()) && !IsLocked(mine, pin)) || AddSnapshot(copy, pin)) {
      continue;
    }
    return Error(ErrorCode::kStale,
                 fmt::format("the other store lacks the snapshot '{}'", pin.snapshot()));
  }
  for (const spb::Hold& hold : mine.holds()) {
    if (WasRemoved(copy, hold.id()) ||
        std::ranges::count(copy.holds(), hold.tag(), &spb::Hold::tag) > 0) {
      continue;
    }
    *copy.add_holds() = hold;
  }
  for (const std::uint64_t id : mine.removed()) NoteRemoval(copy, id);
  return {};
}

}  // namespace ark
