// ark grant add, rm, ls

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>
#include <filesystem>
#include <limits>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/layout.h"
#include "proto/agent/grants.h"

namespace ark {
namespace {

using Mode = GrantedDisk::Mode;

Result<Grant> HolderOf(Invocation& call) {
  if (call.Has("--user") == call.Has("--pid")) {
    return call.WrongUsage("give either --user or --pid");
  }
  if (call.Has("--pid")) {
    ARK_ASSIGN(const std::uint64_t pid, call.Number("--pid", 1, std::numeric_limits<pid_t>::max()));
    return Grant{.kind = Grant::Kind::kProcess, .pid = static_cast<pid_t>(pid)};
  }
  const std::string& user = call.Text("--user");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  if (const passwd* account = getpwnam(user.c_str())) return Grant{.user = account->pw_uid};
  if (user.find_first_not_of("0123456789") != std::string::npos) {
    return Error(ErrorCode::kNotFound, "there is no user " + Quote(user));
  }
  ARK_ASSIGN(const std::uint64_t uid, call.Number("--user", 0, std::numeric_limits<uid_t>::max()));
  return Grant{.user = static_cast<uid_t>(uid)};
}

Result<Grant> GrantOf(Invocation& call, Mode mode) {
  ARK_ASSIGN(Grant grant, HolderOf(call));
  for (const std::string& name : call.All("NAME")) {
    ARK_ASSIGN(const PointName point, call.AsUsage(ParsePoint(name, TimeContext::Current())));
    const bool live = point.kind == PointName::Kind::kLive;
    grant.disks.push_back({FormatPoint(point), live ? mode : Mode::kRead});
  }
  return grant;
}

// That of `ark up` is closed at first. All in it but the sockets stays so.
Status OpenFolder(const std::string& ark_dir) {
  namespace fs = std::filesystem;
  std::error_code failure;
  if (!fs::exists(LayoutPath(ark_dir), failure)) return {};
  fs::permissions(ark_dir, fs::perms::others_exec | fs::perms::group_exec, fs::perm_options::add,
                  failure);
  if (failure) return Error::FromErrno(failure.value(), "cannot change the mode of " + ark_dir);
  return {};
}

Json ToJson(const Grant& grant) {
  Json disks = Json::Array();
  for (const GrantedDisk& disk : grant.disks) {
    disks.Push(Json::Object({{"name", disk.name}, {"writable", disk.mode == Mode::kWrite}}));
  }
  return Json::Object({{"user", grant.kind == Grant::Kind::kUser ? Json(grant.user) : Json()},
                       {"pid", grant.pid != 0 ? Json(grant.pid) : Json()},
                       {"domain", grant.kind == Grant::Kind::kDomain ? Json(grant.domain) : Json()},
                       {"disks", disks}});
}

std::string DisksOf(const Grant& grant) {
  std::vector<std::string> names(grant.disks.size());
  std::ranges::transform(grant.disks, names.begin(), [](const GrantedDisk& disk) {
    return disk.mode == Mode::kWrite ? disk.name : disk.name + " (read-only)";
  });
  return fmt::format("{}", fmt::join(names, ", "));
}

Status Add(Invocation& call) {
  ARK_ASSIGN(const Grant grant,
             GrantOf(call, call.Has("--read-only") ? Mode::kRead : Mode::kWrite));
  ARK_TRY(ChangeGrant(call.ark_dir(), GrantChange::kAdd, grant));
  ARK_TRY(OpenFolder(call.ark_dir()));
  call.Report(ToJson(grant), fmt::format("Granted {} to {}.", DisksOf(grant), grant.Describe()));
  return {};
}

Status Remove(Invocation& call) {
  ARK_ASSIGN(const Grant grant, GrantOf(call, Mode::kWrite));
  ARK_TRY(ChangeGrant(call.ark_dir(), GrantChange::kRemove, grant));
  const std::string what =
      grant.disks.empty() ? "every disk" : fmt::format("{}", fmt::join(call.All("NAME"), ", "));
  call.Report(ToJson(grant), fmt::format("Withdrew {} from {}.", what, grant.Describe()));
  return {};
}

Status Show(Invocation& call) {
  ARK_ASSIGN(const std::vector<Grant> grants, ListGrants(call.ark_dir()));
  Json json = Json::Array();
  std::string text;
  for (const Grant& grant : grants) {
    if (grant.disks.empty()) continue;
    json.Push(ToJson(grant));
    text += fmt::format("{}{}: {}", text.empty() ? "" : "\n", grant.Describe(), DisksOf(grant));
  }
  call.Report(json, text.empty() ? "This host has no grants." : text);
  return {};
}

const CommandFamily kFamily(Section::kVolumes, [] {
  const Parameter names = Arguments("NAME", "VOLUME with its past, or only VOLUME@WHEN");
  const Parameter user = Option("--user", "USER", "Every process of this user");
  const Parameter pid = Option("--pid", "PID", "One process, for as long as it runs");
  return std::vector<Command>{
      {"grant add",
       "Let a user or process on this host open volumes",
       Add,
       {names, user, pid, Flag("--read-only", "Without writing")}},
      {"grant rm", "Withdraw some of its volumes, or all", Remove, {names.Optional(), user, pid}},
      {"grant ls", "List what this host's users, processes and domains may open", Show}};
});

}  // namespace
}  // namespace ark
