// ark libvirt snapshot, freeze, snapshots

#include <fmt/format.h>
#include <glib.h>
#include <libvirt/virterror.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <thread>
#include <tuple>

#include "base/fd.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "cli/libvirt/handlers.h"
#include "cli/terminal.h"
#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/state.h"
#include "restore/subprocess.h"

namespace ark::virt {
namespace {

// How long `freeze` goes on offering the thaw to an agent, or a libvirtd, that does not answer.
constexpr Duration kThawLimit = std::chrono::hours(1);

// Done also when the guest has stopped.
Status Thaw(Invocation& call) {
  const Result<Guest> guest = Guest::Find(call);
  if (guest.Is(ErrorCode::kNotFound) || (guest && !guest->active)) return {};
  if (!guest) return guest.error();
  return Checked(virDomainFSThaw(guest->domain.get(), nullptr, 0, 0), "cannot thaw the guest");
}

// A freeze cannot be called off, and an agent that hangs may still carry it out later. So it is
// left to a process of its own, which thaws as soon as the agent answers, whatever becomes of us.
Result<WallTime> FreezeForAnInstant(Invocation& call, Duration limit) {
  std::vector<std::string> words{"/proc/self/exe",       "libvirt", "freeze",           "--connect",
                                 call.Text("--connect"), "--",      call.Text("DOMAIN")};
  const auto detach = [](void*) {
    setsid();
    dup2(STDOUT_FILENO, STDERR_FILENO);
  };
  int descriptor = -1;
  if (g_spawn_async_with_pipes(nullptr, NullTerminated(words).data(), nullptr, G_SPAWN_DEFAULT,
                               detach, nullptr, nullptr, nullptr, &descriptor, nullptr,
                               nullptr) == 0) {
    return Error(ErrorCode::kIo, "cannot run 'ark libvirt freeze'");
  }
  const Fd pipe(descriptor);
  const BootTime deadline = SystemClock().Now() + limit;
  std::string output;
  bool ended = false;
  while (!ended && SystemClock().Now() < deadline) {
    pollfd readable{pipe.get(), POLLIN};
    if (poll(&readable, 1, 20) <= 0) continue;
    std::array<char, 512> piece{};
    const ssize_t length = read(pipe.get(), piece.data(), piece.size());
    ended = length <= 0;
    if (!ended) output.append(piece.data(), static_cast<std::size_t>(length));
  }
  Result<WallTime> instant = ParseTime(output.substr(0, output.find('\n')), TimeContext::Current());
  if (instant && !ended)
    Note("The guest agent has not thawed yet; that goes on in the background.");
  if (instant) return instant;
  std::string_view complaint = Trim(output);
  TakePrefix(complaint, "ark: ");
  if (!complaint.empty()) return Error(ErrorCode::kIo, std::string(complaint));
  return Error(ErrorCode::kTimedOut,
               fmt::format("the guest agent did not answer in {}, and is told to thaw once it does",
                           FormatDuration(limit)));
}

Result<WallTime> QuietInstant(Invocation& call, const Guest& guest, Duration limit) {
  ARK_ASSIGN(const RunState now, StateOf(guest.domain));
  if (now.state != VIR_DOMAIN_RUNNING) return Error(ErrorCode::kBusy, "the guest is paused");
  ARK_ASSIGN(const std::string xml,
             Taken(virDomainGetXMLDesc(guest.domain.get(), 0), "cannot read the domain's XML"));
  ARK_ASSIGN(const Element live, Element::Parse(xml, "domain"));
  if (!live.First("devices/channel/target[@name='org.qemu.guest_agent.0'][@state='connected']")) {
    return Error(ErrorCode::kNotFound, "no guest agent is connected");
  }
  return FreezeForAnInstant(call, limit);
}

Status CheckCanSnapshot(const std::string& ark_dir, const Guest& guest, const Names& disks,
                        const std::string& snapshot) {
  if (disks.empty()) {
    return Error(
        ErrorCode::kNotFound,
        fmt::format("it has no disk in the cluster of {}; see 'ark libvirt adopt'", ark_dir));
  }
  for (const std::string& disk : disks) {
    ARK_ASSIGN(const bool held, HasWriter(ark_dir, disk));
    if (held && !guest.active) {
      return Error(
          ErrorCode::kBusy,
          fmt::format("it is stopped here, but volume '{}' is in use; run this on the host "
                      "that 'ark status' names",
                      disk));
    }
  }
  if (HasSnapshot(ark_dir, disks, snapshot)) {
    return Error(ErrorCode::kExists,
                 fmt::format("it has a snapshot '{}' already; choose another name, or remove that "
                             "with 'ark snapshot rm'",
                             snapshot));
  }
  return {};
}

Status TakeSnapshot(Invocation& call, const Guest& guest, Duration freeze_limit, Duration limit) {
  const std::string& ark_dir = call.ark_dir();
  const Names disks = NamesOf(GuestDisksOf(guest.definition, ark_dir));
  SnapshotNote note{.name = call.Text("SNAP"), .consistency = kShutOff};
  ARK_TRY(CheckCanSnapshot(ark_dir, guest, disks, note.name));
  ARK_ASSIGN(const std::string group, SaveDefinition(ark_dir, guest.definition));
  // Not while it is frozen: the guest never waits for the stores.
  ARK_TRY(SyncDisks(ark_dir, disks, limit));
  note.time = Present();
  if (guest.active) {
    const Result<WallTime> quiet = QuietInstant(call, guest, freeze_limit);
    if (!quiet) Note(fmt::format("Not frozen: {}.", quiet.error().message()));
    note.time = quiet.value_or(Present());
    note.consistency = quiet ? kFilesystemConsistent : kCrashConsistent;
  }
  ARK_TRY(PinSnapshot(ark_dir, disks, note.name, note.time, limit));
  ARK_ASSIGN(Ledger ledger, Ledger::Lock(ark_dir, guest.name));
  ARK_TRY(ledger.AddSnapshot(note));
  call.Report(Json::Object({{"name", note.name},
                            {"at", note.time},
                            {"consistency", note.consistency},
                            {"group", group},
                            {"volumes", disks}}),
              fmt::format("Created {}@{} at {} ({})", group, note.name, FormatTime(note.time),
                          note.consistency));
  return {};
}

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

Status Freeze(Invocation& call) {
  for (const int number : {SIGPIPE, SIGINT, SIGHUP}) (void)std::signal(number, SIG_IGN);
  ARK_ASSIGN(const Guest guest, Guest::Find(call));
  Status frozen =
      Checked(virDomainFSFreeze(guest.domain.get(), nullptr, 0, 0), "cannot freeze the guest");
  const WallTime instant = Present();
  const int code = virGetLastErrorCode();
  if (frozen) {
    call.Report(Json::Object({{"at", instant}}), FormatTime(instant));
    (void)std::fflush(stdout);
  } else if (code != VIR_ERR_AGENT_UNRESPONSIVE && code != VIR_ERR_OPERATION_TIMEOUT &&
             virConnectIsAlive(guest.connection.get()) == 1) {
    // A refusal: what is frozen, if anything, is somebody else's to thaw.
    return frozen;
  }
  const BootTime deadline = SystemClock().Now() + kThawLimit;
  for (;; std::this_thread::sleep_for(1s)) {
    const Status thawed = Thaw(call);
    if (thawed) return frozen;
    if (SystemClock().Now() > deadline) return thawed.error().While("run 'virsh domfsthaw'");
  }
}

Status Snapshot(Invocation& call) {
  ARK_TRY(call.AsUsage(CheckSnapshotName(call.Text("SNAP"))));
  ARK_ASSIGN(const Duration freeze_limit, call.Interval("--freeze-timeout"));
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  ARK_ASSIGN(const Guest guest, Guest::Find(call));
  const Status taken = TakeSnapshot(call, guest, freeze_limit, limit);
  if (!taken) return taken.error().While("cannot snapshot domain " + Quote(guest.name));
  return {};
}

// Those of the ledger's that the stores still have.
Status ListSnapshots(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  ARK_ASSIGN(const Ledger ledger, Ledger::Read(ark_dir, call.Text("DOMAIN")));
  if (ledger.States().empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("Ark knows no domain {}; 'ark ls' shows those that it knows, as "
                             "DOMAIN.libvirt",
                             Quote(call.Text("DOMAIN"))));
  }
  ARK_ASSIGN(const std::vector<SnapshotNote> notes, ledger.Snapshots());
  Json json = Json::Array();
  Table table{{"NAME", "AT", "CONSISTENCY", "MEMORY"}};
  for (const SnapshotNote& note : notes) {
    const Record* record = ledger.StateAt(note.time);
    ARK_ASSIGN(const Fields state,
               (record != nullptr ? record : ledger.States().front())->Unpack());
    ARK_ASSIGN(const Element definition, DefinitionIn(state));
    const Names disks = NamesOf(GuestDisksOf(definition, ark_dir));
    if (disks.empty()) continue;
    const Result<WallTime> time = ResolvePoint(ark_dir, disks.back() + "@" + note.name);
    if (!time && !time.Is(ErrorCode::kNotFound)) return time.error();
    if (!time || *time != note.time) continue;
    json.Push(Json::Object({{"name", note.name},
                            {"at", note.time},
                            {"consistency", note.consistency},
                            {"libvirt_name", TextOrNull(note.libvirt_name)},
                            {"memory_file", TextOrNull(note.memory_file)}}));
    table.push_back({note.name, FormatTime(note.time), note.consistency,
                     note.memory_file.empty() ? "-" : note.memory_file});
  }
  call.Report(json, FormatListing(table));
  return {};
}

}  // namespace ark::virt
