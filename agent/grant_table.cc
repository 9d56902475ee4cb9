#include "agent/grant_table.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <sstream>

#include "base/log.h"
#include "client/claims/claims.h"

namespace ark {
namespace {

using Kind = Grant::Kind;
using Mode = GrantedDisk::Mode;

// More than the guests of any one host.
constexpr std::size_t kGrantsMax = 4096;

// Empty if the process cannot be seen.
std::string BirthOf(pid_t pid) { return NbdClient::Of(pid).birth; }

bool HasEnded(const Grant& grant) {
  return grant.pid != 0 && NbdClient{grant.pid, grant.birth}.HasEnded();
}

// libvirt locks a domain's pid file, which only root can open for writing, in the process that then
// becomes QEMU. The kernel names the holder, so no other process can pass for it. What the file
// says counts for nothing: QEMU inherits the descriptor, and can write there.
Status BindToQemu(Grant& grant) {
  grant.pid = 0;
  grant.birth.clear();
  const Fd file(open(grant.pid_file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file.valid() && errno == ENOENT) return {};
  flock lock{.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (!file.valid() || fcntl(file.get(), F_GETLK, &lock) != 0) {
    return Error(ErrorCode::kUnavailable,
                 Error::FromErrno(errno, "the agent cannot read " + grant.pid_file).message());
  }
  if (lock.l_type != F_WRLCK || lock.l_pid <= 0) return {};
  const pid_t holder = lock.l_pid;
  std::string birth = BirthOf(holder);
  // It may have ended in between, and its pid have gone to another.
  lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  if (fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type != F_WRLCK || lock.l_pid != holder) {
    return {};
  }
  if (birth.empty()) {
    return Error(ErrorCode::kUnavailable, fmt::format("the agent cannot read /proc/{}", holder));
  }
  grant.pid = holder;
  grant.birth = std::move(birth);
  return {};
}

Status Bind(Grant& grant) {
  if (grant.kind == Kind::kDomain) return BindToQemu(grant);
  if (grant.kind == Kind::kUser) {
    grant.pid = 0;
    return {};
  }
  grant.birth = BirthOf(grant.pid);
  if (!grant.birth.empty()) return {};
  return Error(ErrorCode::kNotFound, fmt::format("there is no process {}", grant.pid));
}

bool SameHolder(const Grant& one, const Grant& other) {
  if (one.kind != other.kind) return false;
  if (one.kind == Kind::kDomain) return one.domain == other.domain;
  return one.kind == Kind::kUser ? one.user == other.user : one.pid == other.pid;
}

bool IsProcessOf(const Grant& grant, const SocketPeer& peer) {
  return grant.pid != 0 && grant.pid == peer.pid && grant.birth == peer.birth;
}

// The disks that a holder has after a change. `old` is empty for a new one.
Result<std::vector<GrantedDisk>> Apply(GrantChange change, const Grant& asked, const Grant& old) {
  std::vector<GrantedDisk> disks;
  if (change != GrantChange::kReplace) disks = old.disks;
  const bool same_process = asked.pid != 0 && asked.pid == old.pid && asked.birth == old.birth;
  for (GrantedDisk disk : asked.disks) {
    const auto named = [&disk](const GrantedDisk& other) { return other.name == disk.name; };
    if (change == GrantChange::kRemove) {
      if (std::erase_if(disks, named) > 0) continue;
      return Error(ErrorCode::kNotFound, asked.Refuse("'" + disk.name + "'").message());
    }
    if (change == GrantChange::kAdd) std::erase_if(disks, named);
    if (disk.mode == Mode::kBacking) {
      const bool wrote = std::ranges::count(old.disks, GrantedDisk{disk.name, Mode::kWrite}) > 0;
      disk.mode = same_process && wrote ? Mode::kWrite : Mode::kRead;
    }
    disks.push_back(std::move(disk));
  }
  return disks;
}

}  // namespace

Result<GrantTable> GrantTable::Open(std::string folder, std::vector<uid_t> domain_users) {
  GrantTable table(std::move(folder), std::move(domain_users));
  // Without its grants a peer is refused, which is no reason to refuse the others.
  for (const bool of_users : {true, false}) {
    const Status loaded = table.Load(of_users);
    if (loaded.Is(ErrorCode::kUnsupported) && of_users) return loaded.error();
    if (!loaded) Log(LogLevel::kWarning, "{}", loaded.error().message());
  }
  // A start that was under way may have been given up, and the name be another domain's by now.
  std::erase_if(table.grants_,
                [](const Grant& grant) { return grant.kind == Kind::kDomain && grant.pid == 0; });
  table.DropEnded();
  return table;
}

std::string GrantTable::PathOf(bool of_users) const {
  return folder_ + (of_users ? "/grants.json" : "/running-grants.json");
}

Status GrantTable::Load(bool of_users) {
  const std::string path = PathOf(of_users);
  const std::ifstream file(path);
  if (!file) return errno == ENOENT ? Status() : Error::FromErrno(errno, "cannot read " + path);
  std::ostringstream text;
  text << file.rdbuf();
  const Result<std::vector<Grant>> loaded = DecodeGrants(text.str());
  if (!loaded) return loaded.error().While("cannot use " + path);
  grants_.insert(grants_.end(), loaded->begin(), loaded->end());
  return {};
}

Status GrantTable::Save(bool of_users) const {
  std::vector<Grant> chosen = grants_;
  std::erase_if(chosen, [&](const Grant& one) { return (one.kind == Kind::kUser) != of_users; });
  const std::string text = EncodeGrants(chosen);
  const std::string path = PathOf(of_users);
  const std::string draft = path + ".new";
  const Fd folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  // A short write sets none.
  if (file.valid()) errno = ENOSPC;
  if (file.valid() && write(file.get(), text.data(), text.size()) == std::ssize(text) &&
      (!of_users || fsync(file.get()) == 0) && std::rename(draft.c_str(), path.c_str()) == 0 &&
      (!of_users || fsync(folder.get()) == 0)) {
    return {};
  }
  return Error::FromErrno(errno, "cannot write " + path);
}

// A full disk must not keep a guest from starting. Nor may the next agent find an older grant.
void GrantTable::SaveRunning() const {
  const Status saved = Save(false);
  if (saved) return;
  Log(LogLevel::kWarning, "{}", saved.error().message());
  unlink(PathOf(false).c_str());
}

void GrantTable::DropEnded() { std::erase_if(grants_, HasEnded); }

const std::vector<Grant>& GrantTable::List() {
  DropEnded();
  return grants_;
}

Status GrantTable::Change(GrantChange change, Grant grant) {
  const Error too_many(ErrorCode::kInvalid,
                       fmt::format("a host has at most {} grants, of at most {} disks each",
                                   kGrantsMax, kGrantedDisksMax));
  if (grant.disks.size() > kGrantedDisksMax) return too_many;
  const bool withdrawn = change == GrantChange::kRemove && grant.disks.empty();
  if (!withdrawn) ARK_TRY(Bind(grant));
  const auto same = [&grant](const Grant& other) { return SameHolder(grant, other); };
  const auto found = std::ranges::find_if(grants_, same);
  const Grant old = found == grants_.end() || HasEnded(*found) ? Grant() : *found;
  if (withdrawn && found == grants_.end()) {
    return Error(ErrorCode::kNotFound, grant.Describe() + " has no grant; see 'ark grant ls'");
  }
  ARK_ASSIGN(grant.disks, Apply(change, grant, old));
  // The listener repeats itself, in case this agent has lost what it said.
  if (!withdrawn && grant == old) return {};
  DropEnded();
  if (grant.disks.size() > kGrantedDisksMax ||
      (grants_.size() >= kGrantsMax && std::ranges::none_of(grants_, same))) {
    return too_many;
  }
  std::vector<Grant> before = grants_;
  std::erase_if(grants_, same);
  // A domain without disks may yet have one plugged in.
  if (!withdrawn && (grant.kind == Kind::kDomain || !grant.disks.empty())) grants_.push_back(grant);
  if (grant.kind != Kind::kUser) {
    SaveRunning();
  } else if (Status saved = Save(true); !saved) {
    grants_ = std::move(before);
    return saved;
  }
  Log(LogLevel::kInfo, "{} now has {} disks", grant.Describe(), withdrawn ? 0 : grant.disks.size());
  return {};
}

Result<SocketPeer> GrantTable::Identify(uid_t user, pid_t pid) {
  SocketPeer peer{.user = user, .pid = pid, .trusted = user == 0 || user == geteuid()};
  if (peer.trusted) return peer;
  peer.birth = BirthOf(pid);
  const bool runs_domains = std::ranges::count(domain_users_, user) > 0;
  Status doubt;
  if (peer.birth.empty() && pid != 0) {
    doubt = Error(ErrorCode::kUnavailable, fmt::format("the agent cannot read /proc/{}", pid));
  }
  // The hook grants a domain its disks before its QEMU exists.
  for (Grant& grant : grants_) {
    if (!runs_domains || grant.kind != Kind::kDomain || grant.pid != 0) continue;
    if (Status bound = BindToQemu(grant); !bound) doubt = std::move(bound);
    if (grant.pid != 0) SaveRunning();
  }
  if (Find(peer)) return peer;
  if (!doubt) return doubt.error();
  return Error(ErrorCode::kDenied,
               fmt::format("process {} of user {} has been granted no volume; {}", pid, user,
                           runs_domains ? "libvirtd must be reloaded after 'ark libvirt setup', "
                                          "and other programs need 'ark grant add'"
                                        : "see 'ark grant add', or for libvirt's guests 'ark "
                                          "libvirt setup --user'"));
}

std::optional<Grant> GrantTable::Find(const SocketPeer& peer) const {
  std::optional<Grant> all;
  for (const Grant& grant : grants_) {
    if (grant.kind == Kind::kUser ? grant.user != peer.user : !IsProcessOf(grant, peer)) continue;
    if (grant.kind == Kind::kDomain && std::ranges::count(domain_users_, peer.user) == 0) continue;
    std::vector<GrantedDisk> earlier = all ? std::move(all->disks) : std::vector<GrantedDisk>();
    if (!all || grant.kind > all->kind) all = grant;
    all->disks = std::move(earlier);
    all->disks.insert(all->disks.end(), grant.disks.begin(), grant.disks.end());
  }
  return all;
}

bool GrantTable::IsAnotherDomains(const SocketPeer& peer, const std::string& volume) const {
  const PointName live{.volume = volume};
  return std::ranges::any_of(grants_, [&](const Grant& grant) {
    return grant.kind == Kind::kDomain && grant.pid != 0 && !IsProcessOf(grant, peer) &&
           grant.ReachOf(live) == Reach::kWrite && !HasEnded(grant);
  });
}

}  // namespace ark
