#include "cli/local/membership.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "cli/local/installation.h"
#include "cli/local/own_authority.h"
#include "cli/local/supervisor.h"
#include "cli/terminal.h"
#include "proto/control/manager_client.h"

namespace ark {

namespace fs = std::filesystem;

bool PathExists(const std::string& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Status MakePrivateFolder(const std::string& path) {
  std::error_code failure;
  const bool created = fs::create_directories(path, failure);
  if (failure) return Error::FromErrno(failure.value(), "cannot create the folder " + path);
  // A folder with other things in it keeps its mode; all that Ark puts there is private anyway.
  if (created || fs::is_empty(path, failure)) chmod(path.c_str(), S_IRWXU);
  return {};
}

Result<Fd> LockFolder(const std::string& ark_dir) {
  Fd folder(open(ark_dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid() || flock(folder.get(), LOCK_EX) != 0) {
    return Error::FromErrno(errno, "cannot lock " + ark_dir);
  }
  return folder;
}

Result<std::vector<std::string>> StartLayout(const std::string& ark_dir, const Layout& layout) {
  const std::vector<Daemon> daemons = DaemonsOf(ark_dir, layout);
  for (const Daemon& daemon : daemons) ARK_TRY(FindDaemonProgram(daemon.program));
  umask(S_IRWXG | S_IRWXO);
  for (const char* folder : {"/run", "/logs", "/manager"})
    ARK_TRY(MakePrivateFolder(ark_dir + folder));
  if (!layout.node) ARK_TRY(EnsureOwnAuthority(ark_dir, daemons));
  CatchInterrupts();
  // A full disk must not keep a cluster from starting.
  if (LoadLayout(ark_dir).value_or(std::nullopt) != layout) ARK_TRY(SaveLayout(ark_dir, layout));
  return BringUp(ark_dir, daemons, /*whole_cluster=*/!layout.node);
}

Result<std::vector<std::string>> StartFirstLayout(const std::string& ark_dir,
                                                  const Layout& layout) {
  const std::vector<Daemon> daemons = DaemonsOf(ark_dir, layout);
  std::vector<std::string> created{LayoutPath(ark_dir), ConfigPath(ark_dir),
                                   ark_dir + "/agent.sock"};
  for (const Daemon& daemon : daemons) {
    if (!PathExists(daemon.path)) created.push_back(daemon.path);
  }
  if (!layout.node && !PathExists(ark_dir + "/credentials"))
    created.push_back(ark_dir + "/credentials");
  auto started = StartLayout(ark_dir, layout);
  if (!started && BringDown(daemons)) {
    std::error_code ignored;
    for (const std::string& path : created) fs::remove_all(path, ignored);
  }
  return started;
}

Status CheckUnused(const std::string& ark_dir) {
  if (!PathExists(LayoutPath(ark_dir)) && !PathExists(ConfigPath(ark_dir))) return {};
  return Error(ErrorCode::kExists, fmt::format("{} already belongs to a cluster; 'ark up' starts "
                                               "its daemons, or set ARK_DIR to another folder",
                                               ark_dir));
}

Status CreateNode(const std::string& ark_dir, const NodeSettings& node,
                  const std::vector<std::string>& managers) {
  ARK_TRY(MakePrivateFolder(ark_dir));
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_TRY(CheckUnused(ark_dir));
  if (node.etcd.empty()) ARK_TRY(ManagerClient(managers).Call(manager_rpc::kGetStatus, {}));
  ARK_TRY(WriteClusterConfig(ark_dir, managers));
  ARK_TRY(StartFirstLayout(ark_dir, {.node = node}));
  return {};
}

Result<std::string> AddDaemon(const std::string& ark_dir, const std::function<void(Layout&)>& add) {
  const Error no_node(
      ErrorCode::kNotFound,
      fmt::format("{} runs no daemons; first run 'ark up', 'ark cluster init' or 'ark node join'. "
                  "Where systemd runs them, start the unit ark-chunk@ or ark-store instead",
                  ark_dir));
  if (!PathExists(ark_dir)) return no_node;
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_ASSIGN(const std::optional<Layout> old, LoadLayout(ark_dir));
  if (!old) return no_node;
  ARK_TRY(ManagerClient(ark_dir).Call(manager_rpc::kGetStatus, {}));
  Layout layout = *old;
  add(layout);
  std::vector<Daemon> added = DaemonsOf(ark_dir, layout);
  const std::vector<Daemon> existing = DaemonsOf(ark_dir, *old);
  std::erase_if(added, [&](const Daemon& daemon) {
    return std::ranges::count(existing, daemon.name, &Daemon::name) > 0;
  });
  const Daemon& daemon = added.at(0);
  if (const auto user = std::ranges::find(existing, daemon.path, &Daemon::path);
      user != existing.end()) {
    return Error(ErrorCode::kExists,
                 fmt::format("{} is already that of {}; 'ark up' starts it if it is dead",
                             daemon.path, user->name));
  }

  CatchInterrupts();
  ARK_TRY(SaveLayout(ark_dir, layout));
  const auto started = BringUp(ark_dir, added, /*whole_cluster=*/false);
  if (started) return daemon.name;
  // One that lives may have joined, and so stays on record.
  if (daemon.Look().state == DaemonState::kDead) ARK_TRY(SaveLayout(ark_dir, *old));
  return started.error();
}

Status RestartDaemon(const std::string& ark_dir, const Daemon& daemon) {
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_TRY(StopDaemons({daemon}));
  CatchInterrupts();
  ARK_TRY(BringUp(ark_dir, {daemon}, /*whole_cluster=*/false));
  return {};
}

Status RetireDaemon(const std::string& ark_dir, const std::string& name, const std::string& path) {
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_ASSIGN(std::optional<Layout> layout, LoadLayout(ark_dir));
  if (!layout) return {};
  for (const Daemon& daemon : DaemonsOf(ark_dir, *layout)) {
    std::error_code ignored;
    if (daemon.name != name ||
        fs::weakly_canonical(daemon.path, ignored) != fs::weakly_canonical(path, ignored))
      continue;
    ARK_TRY(StopDaemons({daemon}));
    // Or Prometheus would report it down for ever.
    fs::remove(daemon.TargetPath(), ignored);
    layout->retired.push_back(name);
    return SaveLayout(ark_dir, *layout);
  }
  return {};
}

}  // namespace ark
