// ark libvirt setup

#include <fmt/format.h>
#include <glib.h>
#include <pwd.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/text/quantities.h"
#include "cli/libvirt/handlers.h"
#include "cli/local/installation.h"
#include "cli/local/layout.h"
#include "cli/local/membership.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHookPath = "/etc/libvirt/hooks/qemu.d/ark";
constexpr const char* kAppArmorFolder = "/etc/apparmor.d";

std::string ShellWord(const std::string& text) {
  const std::unique_ptr<gchar, decltype(&g_free)> quoted(g_shell_quote(text.c_str()), g_free);
  return quoted.get();
}

std::string AppArmorWord(const std::string& path, std::string_view pattern = "") {
  std::string word = "\"";
  for (const char c : path) {
    const bool plain = g_ascii_isalnum(c) || std::string_view("/._-").find(c) != std::string::npos;
    word += plain ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return fmt::format("{}{}\"", word, pattern);
}

// The user may have other ways in, such as an ACL, so this only warns.
void WarnIfHidden(const fs::path& file, const std::string& user) {
  for (fs::path folder = file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    struct stat facts{};
    if (stat(folder.c_str(), &facts) != 0 || (facts.st_mode & S_IXOTH) != 0) continue;
    Note(
        fmt::format("Warning: {} may be unable to reach {}, since {} is closed to other users. "
                    "Use a place such as /var/lib/ark or /usr/local.",
                    user, file.string(), folder.string()));
    return;
  }
}

Result<std::vector<std::uint64_t>> FindUsers(Invocation& call, const std::string& emulator) {
  std::vector<std::uint64_t> uids;
  for (const std::string& user : call.Has("--user") ? call.All("--user") : Names{"libvirt-qemu"}) {
    const passwd* account = getpwnam(user.c_str());  // NOLINT(concurrency-mt-unsafe): one thread.
    if (account == nullptr && !call.Has("--user")) continue;
    if (account == nullptr) {
      return Error(
          ErrorCode::kNotFound,
          fmt::format("there is no user {}; give the one in libvirt's qemu.conf", Quote(user)));
    }
    if (account->pw_uid == 0) continue;
    uids.push_back(account->pw_uid);
    WarnIfHidden(call.ark_dir(), user);
    WarnIfHidden(emulator, user);
  }
  return uids;
}

Status InstallHook(const std::string& ark_dir, const std::string& program) {
  const std::string script = fmt::format(
      "#!/bin/sh\n"
      "# Written by 'ark libvirt setup'.\n"
      "# Removing Ark must not keep other guests from starting.\n"
      "[ -x {1} ] || exit 0\n"
      "ARK_DIR={0} exec {1} libvirt hook -- \"$2\"\n",
      ShellWord(ark_dir), ShellWord(program));
  return ReplaceFile(kHookPath, script, 0755);
}

// Ark's rules have a file of their own, which the profile's local part includes.
Status InstallRules(const std::string& local_part, const std::string& name, const Names& rules) {
  const std::string own = "abstractions/" + name;
  ARK_TRY(ReplaceFile(
      fmt::format("{}/{}", kAppArmorFolder, own),
      fmt::format("# Written by 'ark libvirt setup'.\n{},\n", fmt::join(rules, ",\n")), 0644));
  const std::string path = fmt::format("{}/local/{}", kAppArmorFolder, local_part);
  const std::string include = fmt::format("include if exists <{}>", own);
  std::string text;
  std::ifstream old(path);
  for (std::string line; std::getline(old, line);) {
    if (line == include) return {};
    text += line + "\n";
  }
  return ReplaceFile(path, text + include + "\n", 0644);
}

Status InstallAppArmor(const std::string& ark_dir, const std::string& program,
                       const fs::path& emulator) {
  const fs::path folder = emulator.parent_path();
  ARK_TRY(InstallRules(
      "abstractions/libvirt-qemu", "ark-qemu",
      {AppArmorWord(emulator) + " rmix", AppArmorWord(folder, "/*.so") + " mr",
       AppArmorWord(folder.parent_path(), "/**libark.so*") + " mr",
       AppArmorWord(ark_dir + "/") + " r", AppArmorWord(ark_dir, "/{agent,nbd}.sock") + " rw",
       AppArmorWord(ark_dir, "/rdma.conf") + " r",
       AppArmorWord(ark_dir, "/vhost-user/*.sock") + " rw",
       AppArmorWord(ark_dir, "/agent/writers/*") + " rk"}));
  return InstallRules("usr.sbin.libvirtd", "ark-libvirtd",
                      {AppArmorWord(emulator) + " PUx", AppArmorWord(program) + " PUx"});
}

// Restarts the daemons whose arguments change. Running guests carry on meanwhile.
Status Enrol(const std::string& ark_dir, const std::string& uri,
             const std::vector<std::uint64_t>& uids) {
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_ASSIGN(const std::optional<Layout> old, LoadLayout(ark_dir));
  if (!old) return Error(ErrorCode::kNotFound, ark_dir + " has just been emptied");
  Layout layout = *old;
  layout.libvirt = uri;
  for (const std::uint64_t uid : uids) {
    if (std::ranges::count(layout.allowed_uids, uid) == 0) layout.allowed_uids.push_back(uid);
  }
  std::error_code failure;
  // Enough to reach the sockets. All else in the folder is private.
  if (!uids.empty())
    fs::permissions(ark_dir, fs::perms::others_exec | fs::perms::group_exec, fs::perm_options::add,
                    failure);
  if (failure) return Error::FromErrno(failure.value(), "cannot change the mode of " + ark_dir);
  const std::vector<Daemon> wanted = DaemonsOf(ark_dir, layout);
  std::vector<Daemon> outdated = DaemonsOf(ark_dir, *old);
  std::erase_if(outdated, [&](const Daemon& daemon) {
    return std::ranges::count(wanted, daemon.arguments, &Daemon::arguments) > 0;
  });
  ARK_TRY(StopDaemons(outdated));
  ARK_TRY(StartLayout(ark_dir, layout));
  return {};
}

}  // namespace

Status Setup(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(ark_dir));
  // Without a layout it is systemd that runs the daemons, as the operator configures them.
  if (!layout && !PathExists(ark_dir + "/agent.sock")) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("{} runs no agent; first run 'ark up' or 'ark node join', or start "
                             "the unit ark-agent",
                             ark_dir));
  }
  ARK_ASSIGN(const std::string program, FindDaemonProgram("ark-libvirt"));
  ARK_ASSIGN(const std::string emulator, FindPreload("ark-emulator"));
  ARK_ASSIGN(const std::vector<std::uint64_t> uids, FindUsers(call, emulator));
  if (const Status installed = InstallHook(ark_dir, program); !installed) {
    return installed.error().While("cannot install the hook, which needs root");
  }
  const bool confined = PathExists(fmt::format("{}/abstractions/libvirt-qemu", kAppArmorFolder));
  if (confined) ARK_TRY(InstallAppArmor(ark_dir, program, emulator));
  std::string steps;
  if (layout) {
    ARK_TRY(
        Enrol(ark_dir, call.Has("--connect") ? call.Text("--connect") : "qemu:///system", uids));
  } else {
    steps = "  systemctl enable --now ark-libvirt\n";
    if (!uids.empty()) {
      Note(
          fmt::format("Set allow-uid = [{}] in /etc/ark/agent.toml and /etc/ark/nbd.toml, and "
                      "restart ark-agent and ark-nbd.",
                      fmt::join(uids, ", ")));
    }
  }
  if (confined) steps += "  systemctl reload apparmor\n";
  call.Report(
      Json::Object(
          {{"hook", kHookPath}, {"emulator", emulator}, {"uids", uids}, {"apparmor", confined}}),
      fmt::format("Installed {}{}. To finish, run:\n{}  systemctl reload libvirtd", kHookPath,
                  layout ? " and started the listener" : "", steps));
  return {};
}

}  // namespace ark::virt
