// ark libvirt restore, revert

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "base/text/quantities.h"
#include "cli/libvirt/handlers.h"
#include "cli/local/installation.h"
#include "cli/local/membership.h"
#include "cli/terminal.h"
#include "libvirt-hooks/moment.h"
#include "libvirt-hooks/state.h"
#include "proto/agent/history_control.h"

namespace ark::virt {
namespace {

Result<Moment> Locate(Invocation& call, const Connection& connection, const std::string& name,
                      const std::string& when) {
  std::optional<Element> present;
  if (const Result<Domain> domain = FindDomain(connection, name)) {
    ARK_ASSIGN(present, DefinitionOf(*domain));
  }
  ARK_ASSIGN(Moment moment, FindMoment(call.ark_dir(), name, when, present));
  if (moment.later_state) {
    Note(fmt::format(
        "Ark has no definition of {} from then, so the XML, NVRAM and TPM are those of {}.",
        Quote(name), FormatTime(*moment.later_state)));
  }
  // Ark may be installed elsewhere than it was.
  if (const auto emulator = moment.definition.First("devices/emulator");
      emulator && emulator->Text(".").ends_with("/ark-emulator")) {
    ARK_ASSIGN(const std::string own, FindPreload("ark-emulator"));
    emulator->SetText(own);
  }
  return moment;
}

Status CheckIsNew(const Connection& connection, const std::string& name) {
  const Result<Domain> found = FindDomain(connection, name);
  if (found.Is(ErrorCode::kNotFound)) return {};
  if (!found) return found.error();
  return Error(ErrorCode::kExists,
               fmt::format("domain {} exists; choose another name, or roll it back with 'ark "
                           "libvirt revert'",
                           Quote(name)));
}

// Leaves no file behind if it fails.
Result<Domain> DefineCopy(const Connection& connection, const Moment& moment) {
  const Names files = StateFilesOf(moment.definition);
  for (const std::string& file : files) {
    if (!PathExists(file)) continue;
    return Error(
        ErrorCode::kExists,
        fmt::format("{} is left from another guest; remove it, or choose another name", file));
  }
  const Status installed = InstallFiles(moment.definition, moment.state);
  Result<Domain> domain = installed ? Define(connection, moment.definition) : installed.error();
  for (const std::string& file : files) {
    if (!domain) unlink(file.c_str());
  }
  return domain;
}

// Memory goes only with the very disks that it was saved beside.
Status CheckMemory(const std::string& ark_dir, const Moment& moment, const SnapshotNote& note) {
  const std::string identity = IdentityOf(note.memory_file);
  if (identity.empty() || identity != note.memory_identity) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("the snapshot's memory file {} is missing or has changed; put it back "
                             "with its time, or add --no-memory",
                             Quote(note.memory_file)));
  }
  const std::vector<Element> foreign = ForeignDisksOf(moment.definition, ark_dir);
  if (foreign.empty()) return {};
  return Error(
      ErrorCode::kUnsupported,
      fmt::format("disk {} is not in Ark and cannot go back with the memory; add --no-memory",
                  foreign.front().Text("target/@dev")));
}

// Before the guest is stopped, so that a refusal costs it nothing.
Status CheckDisksAreOwn(const std::string& ark_dir, const Guest& guest, const Moment& moment) {
  const Names attached = guest.active ? NamesOf(GuestDisksOf(guest.definition, ark_dir)) : Names();
  for (const ArkDisk& disk : moment.disks) {
    const Result<bool> held = HasWriter(ark_dir, disk.name);
    if (!held) return held.error().While("use 'ark libvirt restore' instead");
    if (*held && std::ranges::count(attached, disk.name) == 0) {
      ARK_TRY(OpenDisk::Open(ark_dir, disk.name, OpenDisk::Mode::kWrite));
    }
  }
  return {};
}

// One question for all of it. `ark revert` would ask too, but only once the guest has been stopped.
Status ConfirmLosses(Invocation& call, const Guest& guest, const Moment& moment) {
  Names losses;
  if (guest.active || virDomainHasManagedSaveImage(guest.domain.get(), 0) == 1) {
    losses.emplace_back("destroys what it holds in memory");
  }
  const Names own = NamesOf(GuestDisksOf(guest.definition, call.ark_dir()));
  for (const ArkDisk& disk : moment.disks) {
    ARK_ASSIGN(const ProtectionReport report, QueryProtection(call.ark_dir(), disk.name));
    if (report.state == Protection::kOff || report.state == Protection::kStalled) {
      losses.push_back(
          fmt::format("destroys the newest writes of volume '{}', whose protection is {}",
                      disk.name, NameOf(report.state)));
    }
    if (std::ranges::count(own, disk.name) == 0) {
      losses.push_back(
          fmt::format("also rolls back volume '{}', which is no longer its disk", disk.name));
    }
  }
  if (losses.empty()) return {};
  return call.Confirm(
      fmt::format("reverting {} {}", Quote(guest.name), fmt::join(losses, ", and ")));
}

Status Stop(const Guest& guest) {
  if (guest.active) {
    ARK_TRY(Checked(virDomainDestroyFlags(guest.domain.get(), 0), "cannot stop the domain"));
  }
  if (virDomainHasManagedSaveImage(guest.domain.get(), 0) != 1) return {};
  return Checked(virDomainManagedSaveRemove(guest.domain.get(), 0), "cannot discard its memory");
}

// As a group, so that all go back or none does. Returns the snapshot that holds what they were.
Result<std::optional<std::string>> RevertDisks(Invocation& call, const Guest& guest,
                                               const Moment& moment) {
  const auto when_of = [](const std::string& point) { return point.substr(point.find('@') + 1); };
  std::string when = when_of(moment.points.front());
  for (const std::string& point : moment.points) {
    if (when_of(point) != when) when = FormatUnixSeconds(moment.time);
  }
  const std::string wanted = ArkNameOf(guest.name);
  const Names then = NamesOf(moment.disks);
  const Names now = NamesOf(GuestDisksOf(guest.definition, call.ark_dir()));
  ARK_ASSIGN(const std::string group, Regroup(call.ark_dir(), wanted, then, now));
  const Result<Json> reverted = RunArk(call, {"revert", group + "@" + when});
  if (!reverted) {
    std::ignore = Regroup(call.ark_dir(), wanted, now, then);
    return reverted.error();
  }
  Names done;
  for (const Json& name : (*reverted)["volumes"].Elements()) {
    done.push_back(name.AsString().value_or(""));
  }
  if (!std::ranges::is_permutation(done, then)) {
    return Error(ErrorCode::kStale, fmt::format("the group '{}' was changed meanwhile", group));
  }
  const std::optional<std::string> undo = (*reverted)["undo"].AsString();
  return undo ? std::optional(when_of(*undo)) : std::nullopt;
}

Result<std::optional<std::string>> RollBack(Invocation& call, const Guest& guest,
                                            const Moment& moment) {
  ARK_ASSIGN(std::optional<std::string> undo, RevertDisks(call, guest, moment));
  ARK_TRY(InstallFiles(moment.definition, moment.state));
  ARK_TRY(Define(guest.connection, moment.definition));
  ARK_TRY(SaveDefinition(call.ark_dir(), moment.definition));
  return undo;
}

}  // namespace

Status Restore(Invocation& call) {
  const std::string& point = call.Text("DOMAIN@WHEN");
  const std::string& name = call.Text("NEWDOMAIN");
  const std::size_t at = point.rfind('@');
  if (at == std::string::npos || at == 0 || at + 1 == point.size()) {
    return call.WrongUsage(
        fmt::format("{} is no point; write DOMAIN@WHEN, as in web@latest", Quote(point)));
  }
  if (name.empty() || name.find_first_of("/\n") != std::string::npos) {
    return call.WrongUsage(fmt::format("{} cannot be a domain's name", Quote(name)));
  }
  ARK_ASSIGN(const Connection connection, Connect(call.Text("--connect")));
  ARK_TRY(CheckIsNew(connection, name));
  ARK_ASSIGN(const Moment moment,
             Locate(call, connection, point.substr(0, at), point.substr(at + 1)));
  for (const std::string& what :
       MakeSeparate(moment.definition, name, call.ark_dir(), call.Has("--network"))) {
    Note(fmt::format("Left out {}.", what));
  }
  CatchInterrupts();
  NewVolumes volumes(call);
  for (std::size_t i = 0; i < moment.disks.size(); ++i) {
    ARK_ASSIGN(const std::string volume, volumes.Choose(name, moment.disks[i].target));
    ARK_TRY(RunArk(call, {"restore", moment.points[i], volume}, {"--pool", "--bwlimit"}));
    volumes.Add(volume);
    RenameSource(moment.disks[i].element, volume);
  }
  ARK_ASSIGN(const Domain domain, DefineCopy(connection, moment));
  const Names disks = volumes.Keep();
  ARK_ASSIGN(const std::string group, SaveDefinition(call.ark_dir(), moment.definition));
  const bool start = !call.Has("--no-start");
  if (start) {
    ARK_TRY(Checked(virDomainCreate(domain.get()),
                    fmt::format("domain {} is restored, but does not start", Quote(name))));
  }
  call.Report(
      Json::Object({{"domain", name},
                    {"at", moment.time},
                    {"group", group},
                    {"volumes", disks},
                    {"running", start}}),
      fmt::format("Restored {} as it was at {}, as {}. It is {}, with its network {}, while {} "
                  "fill in the background.",
                  point.substr(0, at), FormatTime(moment.time), name, start ? "running" : "defined",
                  call.Has("--network") ? "connected" : "disconnected", fmt::join(disks, ", ")));
  return {};
}

Status Revert(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  ARK_ASSIGN(const Guest guest, Guest::Find(call));
  ARK_ASSIGN(const Moment moment, Locate(call, guest.connection, guest.name, call.Text("SNAP")));
  const SnapshotNote note = moment.snapshot.value_or(SnapshotNote());
  const bool with_memory = !note.memory_file.empty() && !call.Has("--no-memory");
  if (with_memory) ARK_TRY(CheckMemory(ark_dir, moment, note));
  if (moment.definition.Text("uuid") != guest.definition.Text("uuid")) {
    return Error(
        ErrorCode::kExists,
        fmt::format("at that time {} was the name of another domain; use 'ark libvirt restore'",
                    Quote(guest.name)));
  }
  ARK_TRY(CheckDisksAreOwn(ark_dir, guest, moment));
  for (const Element& disk : ForeignDisksOf(moment.definition, ark_dir)) {
    Note(fmt::format("Disk {} is not in Ark, and stays as it is.", disk.Text("target/@dev")));
  }
  ARK_TRY(ConfirmLosses(call, guest, moment));
  ARK_TRY(SaveDefinition(ark_dir, guest.definition));
  ARK_TRY(Stop(guest));
  const Result<std::optional<std::string>> undo = RollBack(call, guest, moment);
  if (!undo) {
    return undo.error().While(fmt::format(
        "domain {} is stopped, and its revert is unfinished; run this again before starting it",
        Quote(guest.name)));
  }
  const std::string doing =
      fmt::format("domain {} is reverted, but does not start", Quote(guest.name));
  if (with_memory) {
    ARK_TRY(Checked(virDomainRestoreFlags(guest.connection.get(), note.memory_file.c_str(), nullptr,
                                          VIR_DOMAIN_SAVE_RUNNING),
                    doing));
  } else if (guest.active) {
    ARK_TRY(Checked(virDomainCreate(guest.domain.get()), doing));
  }
  const char* state = guest.active ? "It is booting." : "It is stopped.";
  call.Report(Json::Object({{"domain", guest.name},
                            {"at", moment.time},
                            {"memory", with_memory},
                            {"running", with_memory || guest.active},
                            {"undo", *undo}}),
              fmt::format("Reverted {} to {}. {}{}", guest.name, FormatTime(moment.time),
                          with_memory ? "It runs on from its saved memory." : state,
                          *undo ? "\nTo undo it, revert to the snapshot " + **undo + "." : ""));
  return {};
}

}  // namespace ark::virt
