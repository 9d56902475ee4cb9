// ark vhost-user start, stop, ls, serve

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <thread>

#include "base/daemon.h"
#include "base/epoll_reactor.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/daemon.h"
#include "cli/local/installation.h"
#include "frontends/vhost-user/paths.h"
#include "frontends/vhost-user/server.h"
#include "proto/agent/socket.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr Duration kLimit = 30s;
constexpr Duration kRecheck = 5ms;

// A daemon opens the name anew at each start, and must find the same disk.
Result<std::string> FixedName(Invocation& call) {
  ARK_ASSIGN(const PointName point, call.Point("NAME"));
  if (point.kind != PointName::Kind::kLatest) return FormatPoint(point);
  return call.WrongUsage("'latest' moves; name a snapshot or a time");
}

Result<vhost::Export> FindExport(Invocation& call) {
  vhost::Export served{.ark_dir = call.ark_dir()};
  ARK_ASSIGN(served.name, FixedName(call));
  ARK_ASSIGN(served.loader, FindPreload("ark-qemu.so"));
  ARK_ASSIGN(served.daemon, FindDaemonProgram("qemu-storage-daemon"));
  return served;
}

Json Describe(const std::string& ark_dir, const std::string& name, pid_t pid) {
  return Json::Object({{"name", name}, {"socket", vhost::SocketPath(ark_dir, name)}, {"pid", pid}});
}

Status CheckExists(const vhost::Export& served) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const bool is_point = served.name.find('@') != std::string::npos;
  ARK_TRY(reactor->BlockOn(AskAgent(*reactor, served.ark_dir,
                                    is_point ? AgentOp::kOpenPoint : AgentOp::kOpen, served.name,
                                    kLimit)));
  return {};
}

Result<pid_t> LaunchServer(const vhost::Export& served) {
  ARK_TRY(CheckExists(served));
  ARK_ASSIGN(const std::string program, FindDaemonProgram("ark"));
  for (const char* name : {"/logs", "/run"}) {
    const std::string folder = served.ark_dir + name;
    if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      return Error::FromErrno(errno, "cannot create " + folder);
    }
  }
  const Daemon daemon{.ark_dir = served.ark_dir,
                      .name = "vhost-user-" + served.name,
                      .arguments = {"vhost-user", "serve", served.name}};
  ARK_ASSIGN(Launch launch, Launch::Start(daemon, program));
  for (const BootTime deadline = SystemClock().Now() + kLimit;;
       std::this_thread::sleep_for(kRecheck)) {
    // It may have lost a race with another like it.
    const std::optional<std::string> obituary = launch.Obituary();
    ARK_ASSIGN(const std::optional<pid_t> pid, vhost::FindServer(served.ark_dir, served.name));
    if (pid) return *pid;
    if ((obituary && daemon.Look().state == DaemonState::kDead) || SystemClock().Now() > deadline) {
      return Error(ErrorCode::kIo,
                   "the server has not started: " + obituary.value_or("see " + daemon.LogPath()));
    }
  }
}

Status Start(Invocation& call) {
  ARK_ASSIGN(const vhost::Export served, FindExport(call));
  ARK_ASSIGN(std::optional<pid_t> pid, vhost::FindServer(served.ark_dir, served.name));
  if (!pid) {
    ARK_ASSIGN(pid, LaunchServer(served));
  }
  call.Report(
      Describe(served.ark_dir, served.name, pid.value_or(0)),
      fmt::format("Serving {} on {}", served.name, vhost::SocketPath(served.ark_dir, served.name)));
  return {};
}

Status Stop(Invocation& call) {
  ARK_ASSIGN(const std::string name, FixedName(call));
  ARK_ASSIGN(const std::optional<pid_t> pid, vhost::FindServer(call.ark_dir(), name));
  if (!pid || *pid <= 0) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("{} is not being served; see 'ark vhost-user ls'", Quote(name)));
  }
  if (kill(*pid, SIGTERM) != 0) return Error::FromErrno(errno, "cannot stop the server");
  // The socket goes last, once the daemon has given the volume up.
  const std::string socket = vhost::SocketPath(call.ark_dir(), name);
  const Daemon daemon{.ark_dir = call.ark_dir(), .name = "vhost-user-" + name};
  for (const BootTime deadline = SystemClock().Now() + kLimit;
       (access(socket.c_str(), F_OK) == 0 && kill(*pid, 0) == 0) || daemon.Look().pid == pid;
       std::this_thread::sleep_for(kRecheck)) {
    if (SystemClock().Now() > deadline) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("the server, process {}, has not ended", *pid));
    }
  }
  call.Report(Describe(call.ark_dir(), name, *pid), fmt::format("Stopped serving {}.", name));
  return {};
}

Status Show(Invocation& call) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& file :
       std::filesystem::directory_iterator(vhost::FolderOf(call.ark_dir()), absent)) {
    if (file.path().extension() == vhost::kSocketSuffix) names.push_back(file.path().stem());
  }
  if (absent && absent.value() != ENOENT) {
    return Error::FromErrno(absent.value(), "cannot read " + vhost::FolderOf(call.ark_dir()));
  }
  std::ranges::sort(names);
  Json json = Json::Array();
  std::string text;
  for (const std::string& name : names) {
    ARK_ASSIGN(const std::optional<pid_t> pid, vhost::FindServer(call.ark_dir(), name));
    if (!pid) continue;
    json.Push(Describe(call.ark_dir(), name, *pid));
    text += fmt::format("{}{}  {}", text.empty() ? "" : "\n", name,
                        vhost::SocketPath(call.ark_dir(), name));
  }
  call.Report(json, text.empty() ? "Nothing is being served." : text);
  return {};
}

Status Serve(Invocation& call) {
  ARK_ASSIGN(vhost::Export served, FindExport(call));
  InitDaemon("ark-vhost-user");
  served.is_superseded = [&call](const NbdClaim& claim) {
    // This process may have outlived the credential that it started with.
    UseCommandCredential(call.ark_dir());
    v1::GetVolumeRequest request;
    request.set_name(claim.volume);
    const auto found = ManagerClient(call.ark_dir()).Call(manager_rpc::kGetVolume, request);
    return found ? found->volume().tenure() != claim.tenure : found.Is(ErrorCode::kNotFound);
  };
  return vhost::Serve(served);
}

const CommandFamily kFamily(Section::kImages, [] {
  const Parameter name = Argument("NAME", "VOLUME, or VOLUME@WHEN for a read-only disk");
  return std::vector<Command>{
      {"vhost-user start", "Serve a volume or point to a guest over vhost-user-blk", Start, {name}},
      {"vhost-user stop", "Stop that; a guest's IO waits until the next start", Stop, {name}},
      {"vhost-user ls", "List what this host serves that way", Show},
      {"vhost-user serve", "Serve it in the foreground", Serve, {name}}};
});

}  // namespace
}  // namespace ark
