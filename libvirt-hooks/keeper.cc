#include "libvirt-hooks/keeper.h"

#include <fmt/core.h>
#include <libvirt/virterror.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "base/text/quantities.h"
#include "base/text/times.h"
#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

// How long a paused guest waits for the stores. The instant is pinned later if they take longer.
constexpr Duration kPinLimit = 5s;
// A file's time comes from a clock that lags by up to one tick.
constexpr Duration kFileClockTick = 10ms;

Result<Element> Describe(virDomainSnapshot* snapshot) {
  const std::unique_ptr<virDomainSnapshot, decltype(&virDomainSnapshotFree)> owner(
      snapshot, virDomainSnapshotFree);
  ARK_ASSIGN(const std::string xml,
             Taken(virDomainSnapshotGetXMLDesc(snapshot, 0), "cannot read a snapshot"));
  return Element::Parse(xml, "domainsnapshot");
}

Result<std::optional<Element>> CurrentSnapshot(const Domain& domain) {
  const int exists = virDomainHasCurrentSnapshot(domain.get(), 0);
  if (exists == 0) return std::optional<Element>();
  virDomainSnapshot* current = virDomainSnapshotCurrent(domain.get(), 0);
  if (current == nullptr) return LastError("cannot find the current snapshot");
  ARK_ASSIGN(Element snapshot, Describe(current));
  return std::optional(std::move(snapshot));
}

Result<std::vector<Element>> AllSnapshots(const Domain& domain) {
  virDomainSnapshot** list = nullptr;
  const int count =
      virDomainListAllSnapshots(domain.get(), &list, VIR_DOMAIN_SNAPSHOT_LIST_TOPOLOGICAL);
  if (count < 0) return LastError("cannot list the snapshots");
  const std::unique_ptr<void, decltype(&std::free)> owner(static_cast<void*>(list), std::free);
  std::vector<Element> snapshots;
  for (int i = 0; i < count; ++i) {
    // One that fails has just been deleted.
    if (auto snapshot = Describe(list[i])) snapshots.push_back(std::move(*snapshot));
  }
  return snapshots;
}

std::string KeyOf(const Element& snapshot) {
  return snapshot.Text("creationTime") + " " + snapshot.Text("name");
}

// For each disk that libvirt has left to a storage provider, whether it is one of `disks`.
std::vector<bool> ManualDisks(const Element& snapshot, const std::vector<ArkDisk>& disks) {
  std::vector<bool> ours;
  for (const Element& disk : snapshot.All("disks/disk[@snapshot='manual']")) {
    ours.push_back(std::ranges::count(disks, disk.Text("@name"), &ArkDisk::target) > 0);
  }
  return ours;
}

std::vector<ArkDisk> DisksIn(const Element& snapshot, const std::string& ark_dir) {
  const std::optional<Element> domain = snapshot.First("domain");
  return domain ? GuestDisksOf(*domain, ark_dir) : std::vector<ArkDisk>();
}

// The guest is paused when the last of its memory is written, so that is the snapshot's instant.
std::optional<WallTime> TimeOfMemory(const Element& snapshot) {
  struct stat file{};
  if (stat(snapshot.Text("memory/@file").c_str(), &file) != 0) return std::nullopt;
  const WallTime written(file.st_mtim.tv_sec * 1s + Duration(file.st_mtim.tv_nsec));
  return std::min<WallTime>(
      Present(), std::chrono::floor<std::chrono::microseconds>(written + kFileClockTick));
}

Result<bool> HasJob(const Domain& domain) {
  virDomainJobInfo job{};
  ARK_TRY(Checked(virDomainGetJobInfo(domain.get(), &job), "cannot read the domain's job"));
  return job.type != VIR_DOMAIN_JOB_NONE;
}

// A person may have resumed the guest and paused it again, or begun another snapshot.
Status ResumeAfter(const Domain& domain, const std::optional<Element>& snapshot, int reason) {
  ARK_ASSIGN(const bool busy, HasJob(domain));
  ARK_ASSIGN(const std::optional<Element> current, CurrentSnapshot(domain));
  ARK_ASSIGN(const RunState now, StateOf(domain));
  if (busy || !now.IsPausedFor(reason) ||
      (current && (!snapshot || KeyOf(*current) != KeyOf(*snapshot)))) {
    return {};
  }
  Log(LogLevel::kInfo, "resuming {}, which is paused for a snapshot at {}",
      Quote(virDomainGetName(domain.get())), FormatTime(Present()));
  return Checked(virDomainResume(domain.get()), "cannot resume it");
}

}  // namespace

void Keeper::Tend(const Domain& domain) {
  const Status outcome = Attempt(domain);
  const std::string failure = outcome ? "" : outcome.error().message();
  if (std::exchange(last_failure_, failure) != failure && !outcome) {
    Log(LogLevel::kWarning, "domain {}: {}", Quote(virDomainGetName(domain.get())), failure);
  }
}

Status Keeper::Attempt(const Domain& domain) {
  ARK_ASSIGN(const Element definition, DefinitionOf(domain));
  if (GuestDisksOf(definition, ark_dir_).empty() && saved_.empty()) return {};
  ARK_ASSIGN(const RunState now, StateOf(domain));
  const bool paused = now.state == VIR_DOMAIN_PAUSED;
  paused_since_ = paused ? std::optional(paused_since_.value_or(Present())) : std::nullopt;
  if (now.state == VIR_DOMAIN_SHUTOFF || now.IsPausedFor(VIR_DOMAIN_PAUSED_MIGRATION) ||
      now.IsPausedFor(VIR_DOMAIN_PAUSED_STARTING_UP)) {
    return {};
  }
  if (paused) {
    ARK_ASSIGN(const bool busy, HasJob(domain));
    if (busy) return {};
  }
  ARK_ASSIGN(const std::optional<Element> current, CurrentSnapshot(domain));
  const std::string key = current ? KeyOf(*current) : "";
  const std::string mark = fmt::format("{}/run/resumed-{}", ark_dir_, definition.Text("uuid"));
  const bool resumed_before = ReadFile(mark).value_or("") == key;
  // libvirt gives no reason for the pause that ends a --live snapshot, nor for a "stop" sent to
  // QEMU's monitor. So that one counts only until the guest has once been seen to run on.
  const bool held = now.IsPausedFor(VIR_DOMAIN_PAUSED_SNAPSHOT) ||
                    (now.IsPausedFor(VIR_DOMAIN_PAUSED_UNKNOWN) && current && !resumed_before &&
                     current->First("self::*[state='running']/disks/disk[@snapshot='manual']"));

  const Result<Fields> state = CaptureState(definition);
  Status taken;
  if (current && key != snapshot_) {
    taken = TakeSnapshots(domain, *current, held ? std::optional(now.reason) : std::nullopt,
                          state.value_or(Fields()));
  }
  // Whatever has failed: the history has this instant, and backup never stalls a guest.
  if (held && !(current && WaitsForOthers(*current))) {
    ARK_TRY(ResumeAfter(domain, current, now.reason));
  }
  if (!resumed_before) {
    ARK_ASSIGN(const RunState after, StateOf(domain));
    if (after.state == VIR_DOMAIN_RUNNING) ARK_TRY(ReplaceFile(mark, key, 0600));
  }
  if (!state) return state.error();
  if (*state != saved_) {
    const WallTime time = Present();
    ARK_ASSIGN(Ledger ledger, Ledger::Lock(ark_dir_, definition.Text("name")));
    ARK_TRY(RecordState(ark_dir_, ledger, *state, time));
    saved_ = *state;
  }
  return taken;
}

bool Keeper::WaitsForOthers(const Element& snapshot) const {
  return std::ranges::count(ManualDisks(snapshot, DisksIn(snapshot, ark_dir_)), false) > 0;
}

Status Keeper::TakeSnapshots(const Domain& domain, const Element& current, std::optional<int> held,
                             const Fields& state) {
  // While the history is catching up, the present is no point.
  const bool stores_answer =
      !held || SyncDisks(ark_dir_, NamesOf(DisksIn(current, ark_dir_)), kPinLimit);
  const WallTime present = Present();
  // The pause must have lasted up to `present`.
  ARK_ASSIGN(const RunState now, StateOf(domain));
  ARK_ASSIGN(const std::vector<Element> snapshots, AllSnapshots(domain));
  // The list includes a snapshot that is still being written.
  ARK_ASSIGN(const bool busy, HasJob(domain));
  if (busy) return {};
  for (const Element& snapshot : snapshots) {
    std::optional<WallTime> time = TimeOfMemory(snapshot);
    const WallTime created(std::strtoll(snapshot.Text("creationTime").c_str(), nullptr, 10) * 1s);
    const bool paused_before =
        now.state == VIR_DOMAIN_PAUSED && paused_since_ && *paused_since_ < created + 1s;
    const bool is_now = (held && now.IsPausedFor(*held) && KeyOf(snapshot) == KeyOf(current)) ||
                        (!time && paused_before);
    if (is_now && (!time || held == VIR_DOMAIN_PAUSED_SNAPSHOT)) time = present;
    ARK_TRY(TakeSnapshot(virDomainGetName(domain.get()), snapshot, time,
                         is_now && !state.empty() ? &state : nullptr, stores_answer));
  }
  if (held && stores_answer) pins_.AwaitAttempt(kPinLimit);
  snapshot_ = KeyOf(current);
  return {};
}

// The ledger comes first, so that a listener that dies before the pin finds the same instant again.
Status Keeper::TakeSnapshot(const std::string& domain, const Element& snapshot,
                            std::optional<WallTime> time, const Fields* state, bool stores_answer) {
  const std::vector<ArkDisk> disks = DisksIn(snapshot, ark_dir_);
  if (std::ranges::count(ManualDisks(snapshot, disks), true) == 0) return {};
  SnapshotNote note{.libvirt_name = snapshot.Text("name"),
                    .libvirt_time = snapshot.Text("creationTime"),
                    .memory_file = snapshot.Text("memory/@file")};
  ARK_ASSIGN(const Ledger known, Ledger::Read(ark_dir_, domain));
  ARK_ASSIGN(const std::vector<SnapshotNote> notes, known.Snapshots());
  note.memory_identity = IdentityOf(note.memory_file);
  for (const SnapshotNote& old : notes) {
    if (old.libvirt_name != note.libvirt_name || old.libvirt_time != note.libvirt_time) continue;
    // Once the guest has run on, a missing snapshot may be one that somebody has removed.
    return state != nullptr ? pins_.Owe(NamesOf(disks), old.name, old.time) : Status();
  }
  if (!time) {
    Log(LogLevel::kWarning, "snapshot {} of {} is not taken: the guest has run on since",
        Quote(note.libvirt_name), Quote(domain));
    return {};
  }
  note.time = *time;
  note.consistency = note.memory_file.empty() ? kCrashConsistent : kWithMemory;
  note.name = SnapshotNameOf(note.libvirt_name);
  if ((stores_answer || std::ranges::count(notes, note.name, &SnapshotNote::name) > 0) &&
      HasSnapshot(ark_dir_, NamesOf(disks), note.name)) {
    note.name += "-" + note.libvirt_time;
  }
  ARK_ASSIGN(Ledger ledger, Ledger::Lock(ark_dir_, domain));
  if (state != nullptr) ARK_TRY(ledger.AddState(note.time, *state));
  ARK_TRY(ledger.AddSnapshot(note));
  return pins_.Owe(NamesOf(disks), note.name, note.time);
}

}  // namespace ark::virt
