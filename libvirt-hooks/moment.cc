#include "libvirt-hooks/moment.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/text/names.h"
#include "base/text/quantities.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

Result<Names> DisksIn(const std::string& ark_dir, const Record& record) {
  ARK_ASSIGN(const Fields state, record.Unpack());
  ARK_ASSIGN(const Element definition, DefinitionIn(state));
  return NamesOf(GuestDisksOf(definition, ark_dir));
}

// Each disk has a latest point of its own, and the guest's is the earliest of them.
Result<WallTime> LatestOf(const std::string& ark_dir, const Record& newest) {
  ARK_ASSIGN(const Names disks, DisksIn(ark_dir, newest));
  std::optional<WallTime> earliest;
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const WallTime time, ResolvePoint(ark_dir, disk + "@latest"));
    earliest = std::min(earliest.value_or(time), time);
  }
  return earliest.value_or(newest.time);
}

// It may have been made with `ark snapshot create`, and on disks that have been unplugged since.
Result<WallTime> TimeOfSnapshot(const std::string& ark_dir, const std::string& domain,
                                const std::vector<const Record*>& states,
                                const std::string& snapshot) {
  std::set<std::string> asked;
  for (const Record* state : states | std::views::reverse) {
    ARK_ASSIGN(const Names disks, DisksIn(ark_dir, *state));
    for (const std::string& disk : disks) {
      if (!asked.insert(disk).second) continue;
      Result<WallTime> time = ResolvePoint(ark_dir, fmt::format("{}@{}", disk, snapshot));
      if (!time.Is(ErrorCode::kNotFound)) return time;
    }
  }
  return Error(ErrorCode::kNotFound,
               fmt::format("domain {} has no snapshot '{}'; see 'ark libvirt snapshots'",
                           Quote(domain), snapshot));
}

// By name where it can be: a snapshot outlives the history around it.
Result<std::string> PointOf(const std::string& ark_dir, const std::string& disk,
                            const std::string& snapshot, WallTime time) {
  if (!snapshot.empty()) {
    std::string point = disk + "@" + snapshot;
    if (ResolvePoint(ark_dir, point).value_or(WallTime()) == time) return point;
  }
  std::string point = disk + "@" + FormatUnixSeconds(time);
  ARK_TRY(ResolvePoint(ark_dir, point));
  return point;
}

struct Instant {
  WallTime time;
  std::string snapshot;
  std::optional<SnapshotNote> note;
};

Result<Instant> FindInstant(const std::string& ark_dir, const std::string& domain,
                            const std::string& when, const Ledger& ledger,
                            const std::vector<const Record*>& states) {
  ARK_ASSIGN(const std::vector<SnapshotNote> notes, ledger.Snapshots());
  const auto newest = notes | std::views::reverse;
  const auto note = std::ranges::find_if(newest, [&](const SnapshotNote& any) {
    return any.name == when || (!when.empty() && any.libvirt_name == when);
  });
  if (note != newest.end() && note->name != when) return Instant{note->time, note->name, *note};
  ARK_ASSIGN(const PointName point,
             ParsePoint(ArkNameOf(domain) + "@" + when, TimeContext::Current()));
  if (point.kind == PointName::Kind::kTime) return Instant{point.time};
  if (point.kind != PointName::Kind::kSnapshot) {
    ARK_ASSIGN(const WallTime latest, LatestOf(ark_dir, *states.back()));
    return Instant{latest};
  }
  const Result<WallTime> time = TimeOfSnapshot(ark_dir, domain, states, point.snapshot);
  if (note != newest.end()) {
    // libvirt's snapshot may have got no pin, as when an older one had its name.
    const bool unpinned = time ? *time < note->time : time.Is(ErrorCode::kNotFound);
    if ((time && *time == note->time) || (unpinned && !note->libvirt_name.empty())) {
      return Instant{note->time, note->name, *note};
    }
  }
  if (!time) return time.error();
  return Instant{*time, point.snapshot};
}

}  // namespace

Result<Moment> FindMoment(const std::string& ark_dir, const std::string& domain,
                          const std::string& when, const std::optional<Element>& present) {
  ARK_ASSIGN(const Ledger ledger, Ledger::Read(ark_dir, domain));
  std::vector<const Record*> states = ledger.States();
  std::optional<Record> stand_in;
  if (states.empty()) {
    if (!present) {
      return Error(ErrorCode::kNotFound,
                   fmt::format("neither libvirt nor Ark knows a domain {}; 'ark ls' shows those "
                               "that Ark knows, as DOMAIN.libvirt",
                               Quote(domain)));
    }
    ARK_ASSIGN(const Fields state, CaptureState(*present));
    ARK_ASSIGN(stand_in, Record::Pack(Record::Kind::kState, Present(), state));
    states.push_back(&*stand_in);
  }
  ARK_ASSIGN(const Instant instant, FindInstant(ark_dir, domain, when, ledger, states));
  const Record* record = ledger.StateAt(instant.time);
  std::optional<WallTime> later_state;
  if (record == nullptr) {
    record = states.front();
    later_state = record->time;
  }
  ARK_ASSIGN(Fields state, record->Unpack());
  ARK_ASSIGN(const Element definition, DefinitionIn(state));
  Moment moment{instant.time, std::move(state), definition, GuestDisksOf(definition, ark_dir),
                {},           instant.note,     later_state};
  if (moment.disks.empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("at {}, domain {} had no disk in the cluster of {}; see 'ark libvirt "
                             "adopt'",
                             FormatTime(instant.time), Quote(domain), ark_dir));
  }
  for (const ArkDisk& disk : moment.disks) {
    ARK_ASSIGN(moment.points.emplace_back(),
               PointOf(ark_dir, disk.name, instant.snapshot, instant.time));
  }
  return moment;
}

}  // namespace ark::virt
