// ark map, ark unmap

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <thread>
#include <tuple>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/installation.h"
#include "cli/terminal.h"
#include "frontends/ublk/driver.h"
#include "frontends/ublk/mappings.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

namespace fs = std::filesystem;
using ublk::DiskPath;
using ublk::Driver;
using ublk::Mapping;

// udev looks at a disk whenever a writer has closed it.
constexpr Duration kUsePatience = 2s;
// A server ends by itself when its disk has gone, once it has sealed the history.
constexpr Duration kSealLimit = 15s;

std::string_view StateOf(const Mapping& mapping) {
  if (mapping.pid) return "serving";
  return mapping.has_server ? "starting" : "waiting";
}

Json AsJson(const Mapping& mapping) {
  return Json::Object({{"device", DiskPath(mapping.device)},
                       {"name", mapping.name},
                       {"size", mapping.size},
                       {"read_only", mapping.point_ns != 0},
                       {"queues", mapping.queues},
                       {"state", StateOf(mapping)},
                       {"pid", mapping.pid},
                       {"dir", mapping.ark_dir}});
}

// A device's path names it whichever cluster it is of.
Result<Mapping> Find(Driver& driver, const Invocation& call, const std::string& text) {
  std::error_code ignored;
  const auto point = ParsePoint(text, TimeContext::Current());
  ARK_ASSIGN(std::vector<Mapping> mappings, ublk::ListMappings(driver));
  std::erase_if(mappings, [&](const Mapping& mapping) {
    if (text.starts_with('/')) return text != DiskPath(mapping.device);
    return !fs::equivalent(mapping.ark_dir, call.ark_dir(), ignored) ||
           !(mapping.IsCalled(text) || (point && mapping.name == FormatPoint(*point)));
  });
  if (mappings.size() == 1) return mappings[0];
  if (mappings.empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("{} is not mapped on this host; see 'ark map'", Quote(text)));
  }
  return Error(ErrorCode::kInvalid,
               fmt::format("{} is mapped several times; name one of the devices that 'ark map' "
                           "lists",
                           Quote(text)));
}

Status List(const Invocation& call) {
  std::vector<Mapping> mappings;
  if (access(Driver::kPath, F_OK) == 0) {
    ARK_ASSIGN(Driver driver, Driver::Open());
    ARK_ASSIGN(mappings, ublk::ListMappings(driver));
  }
  Json json = Json::Array();
  Table table{{"DEVICE", "NAME", "SIZE", "STATE", "PID"}};
  for (const Mapping& mapping : mappings) {
    if (!mapping.has_disk) continue;
    json.Push(AsJson(mapping));
    table.push_back({DiskPath(mapping.device), mapping.name, FormatSize(mapping.size),
                     std::string(StateOf(mapping)),
                     mapping.pid ? std::to_string(*mapping.pid) : "-"});
  }
  call.Report(json, FormatListing(table));
  return {};
}

// The unit would end with its server, and nothing would start the successor again.
Status CheckNoUnitRuns(const Mapping& mapping) {
  if (!mapping.pid) return {};
  std::ifstream groups(fmt::format("/proc/{}/cgroup", *mapping.pid));
  for (std::string line; std::getline(groups, line);) {
    const std::size_t unit = line.rfind("/ark-ublk@");
    if (unit == std::string::npos) continue;
    return Error(ErrorCode::kBusy, fmt::format("systemd serves {}; run 'systemctl restart {}'",
                                               DiskPath(mapping.device), line.substr(unit + 1)));
  }
  return {};
}

Status Map(Invocation& call) {
  if (!call.Has("POINT")) {
    if (call.Has("--restart")) return call.WrongUsage("--restart needs a volume or a device");
    return List(call);
  }
  std::string name = call.Text("POINT");
  std::string ark_dir = call.ark_dir();
  const bool by_device = name.starts_with('/');
  if (!by_device) ARK_TRY(call.Point("POINT"));
  ARK_ASSIGN(const std::uint64_t queues, call.Number("--queues", 1, 32));
  ARK_ASSIGN(const std::uint64_t threads, call.Number("--transmit-threads", 0, 64));
  // If it fails, the next step says what is needed.
  if (access(Driver::kPath, F_OK) != 0) std::ignore = RunProgram({"/sbin/modprobe", "ublk_drv"});
  ARK_ASSIGN(Driver driver, Driver::Open());
  ARK_ASSIGN(const std::string program, FindDaemonProgram("ark-ublk"));
  if (by_device || call.Has("--restart")) {
    ARK_ASSIGN(const Mapping old, Find(driver, call, name));
    name = old.name;
    ark_dir = old.ark_dir;
    if (call.Has("--restart")) {
      ARK_TRY(CheckNoUnitRuns(old));
      ARK_TRY(ublk::StopServer(old));
    }
  }
  ARK_ASSIGN(const ProgramOutput started,
             RunProgram({program, "--detach", "--dir=" + ark_dir, "--volume=" + name,
                         fmt::format("--queues={}", queues),
                         fmt::format("--transmit-threads={}", threads)}));
  if (!started.ExitedWith(0)) {
    constexpr std::string_view kPrefix = "error: ";
    const std::size_t at = started.err.rfind(kPrefix);
    return Error(ErrorCode::kIo, at == std::string::npos
                                     ? started.Complaint()
                                     : std::string(Trim(started.err.substr(at + kPrefix.size()))))
        .While("cannot map " + Quote(name));
  }
  ARK_ASSIGN(const Mapping mapping, Find(driver, call, std::string(Trim(started.out))));
  if (mapping.point_ns != 0) {
    Note(fmt::format("{} is read-only, as of {}", name,
                     FormatTime(WallTime(Duration(mapping.point_ns)))));
  }
  // Nothing but the device, for scripts.
  call.Report(AsJson(mapping), DiskPath(mapping.device));
  return {};
}

// A process that has the disk or one of its partitions open. The kernel tells only of those that
// have it exclusively.
std::optional<std::string> FindUser(const std::string& disk) {
  std::error_code ignored;
  for (fs::directory_iterator process("/proc", ignored); process != fs::directory_iterator();
       process.increment(ignored)) {
    const std::string pid = process->path().filename();
    if (pid.find_first_not_of("0123456789") != std::string::npos) continue;
    for (fs::directory_iterator file(process->path() / "fd", ignored);
         file != fs::directory_iterator(); file.increment(ignored)) {
      const std::string target = fs::read_symlink(file->path(), ignored);
      if (target != disk && !target.starts_with(disk + "p")) continue;
      std::string program;
      std::getline(std::ifstream(process->path() / "comm"), program);
      return fmt::format("{} (pid {}) has it open", program, pid);
    }
  }
  return std::nullopt;
}

// Returns the disk, flushed. Nothing can mount it while the result is open.
Result<Fd> ClaimUnused(const Mapping& mapping) {
  const std::string disk = DiskPath(mapping.device);
  if (!mapping.pid) {
    return Error(ErrorCode::kBusy,
                 fmt::format("{0} has no server, and writes may be waiting for one; run 'ark map "
                             "{0}' first, or drop them with --force",
                             disk));
  }
  const BootTime deadline = SystemClock().Now() + kUsePatience;
  for (;; std::this_thread::sleep_for(100ms)) {
    std::optional<std::string> use = FindUser(disk);
    if (!use) {
      Fd claimed(open(disk.c_str(), O_RDONLY | O_EXCL | O_CLOEXEC));
      if (claimed.valid() && fsync(claimed.get()) == 0) return claimed;
      if (errno != EBUSY) return Error::FromErrno(errno, "flushing " + disk);
      use = "it is mounted, or a part of another device";
    }
    if (SystemClock().Now() >= deadline) {
      return Error(ErrorCode::kBusy,
                   fmt::format("{} is in use: {}; end that first, or use --force", disk, *use));
    }
  }
}

Status Unmap(Invocation& call) {
  ARK_ASSIGN(Driver driver, Driver::Open());
  ARK_ASSIGN(const Mapping mapping, Find(driver, call, call.Text("POINT")));
  const std::string disk = DiskPath(mapping.device);
  Fd claimed;
  if (call.Has("--force")) {
    ARK_TRY(call.Confirm(fmt::format("forcing {} away fails its unfinished writes", disk)));
    // The kernel would wait for the requests that it holds, however long the cluster is away.
    ARK_TRY(ublk::StopServer(mapping));
  } else if (mapping.has_disk) {
    ARK_ASSIGN(claimed, ClaimUnused(mapping));
  }
  ARK_TRY(driver.Stop(mapping.device));
  claimed = {};
  if (!ublk::AwaitServersEnd(mapping, kSealLimit)) ARK_TRY(ublk::StopServer(mapping));
  ARK_TRY(ublk::RemoveMapping(driver, mapping));
  call.Report(Json::Object({{"device", disk}, {"name", mapping.name}}),
              fmt::format("Unmapped {} from {}.", mapping.name, disk));
  return {};
}

const CommandFamily kFamily(Section::kVolumes, [] {
  return std::vector<Command>{
      {"map",
       "Make a volume or a point a block device of this host, or list those",
       Map,
       {Argument("POINT", "VOLUME, VOLUME@WHEN, or a device that waits for a server").Optional(),
        Option("--queues", "N", "Of a new device; it gets at most one for each CPU").Default("4"),
        Option("--transmit-threads", "N", "More threads to talk to the chunk servers").Default("0"),
        Flag("--restart", "Replace the device's server, as after an upgrade; its IO waits")}},
      {"unmap",
       "Remove such a block device",
       Unmap,
       {Argument("POINT", "The device, or what it was mapped as"),
        Flag("--force", "Even if it is in use or has no server; unfinished writes fail")}}};
});

}  // namespace
}  // namespace ark
