#include "client/claims/claims.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <sstream>

#include "base/fd.h"

namespace ark {
namespace {

constexpr std::string_view kHead = "ark-nbd-claim 1\n";
// After the program's name in /proc/PID/stat.
constexpr int kFieldsToStartTime = 20;

Result<std::string> ReadSmallFile(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 2048> bytes{};
  const ssize_t length = file.valid() ? read(file.get(), bytes.data(), bytes.size()) : -1;
  if (length < 0) return Error::FromErrno(errno == ESRCH ? ENOENT : errno, "cannot read " + path);
  return std::string(bytes.data(), static_cast<std::size_t>(length));
}

Result<NbdClient> Identify(pid_t pid) {
  const Result<std::string> boot = ReadSmallFile("/proc/sys/kernel/random/boot_id");
  if (!boot) return Error(ErrorCode::kIo, boot.error().message());
  ARK_ASSIGN(const std::string stat, ReadSmallFile(fmt::format("/proc/{}/stat", pid)));
  const std::size_t open = stat.find('(');
  const std::size_t close = stat.rfind(')');
  if (close == std::string::npos || open > close) return Error(ErrorCode::kIo, "no process name");
  std::istringstream fields(stat.substr(close + 1));
  std::string start_time;
  for (int i = 0; i < kFieldsToStartTime; ++i) fields >> start_time;
  std::string program = stat.substr(open + 1, close - open - 1);
  std::ranges::replace_if(program, [](unsigned char c) { return c <= ' ' || c > '~'; }, '?');
  return NbdClient{pid, fmt::format("{}.{}", boot->substr(0, boot->find('\n')), start_time),
                   std::move(program)};
}

std::string FolderOf(const std::string& ark_dir, std::string_view within) {
  return fmt::format("{}/{}", ark_dir, within);
}

std::string PathOf(const std::string& ark_dir, const NbdClaim& claim, std::string_view within) {
  if (!claim.path.empty()) return claim.path;
  return fmt::format("{}/{}@{}.{}", FolderOf(ark_dir, within), claim.volume, claim.client.pid,
                     claim.client.birth);
}

NbdClaim Decode(const std::string& text) {
  if (!text.starts_with(kHead) || !text.ends_with('\n')) return {};
  NbdClaim claim;
  std::istringstream lines(text.substr(kHead.size()));
  lines >> std::hex >> claim.tenure >> std::dec >> claim.client.pid;
  lines.ignore();
  std::getline(lines, claim.client.birth);
  std::getline(lines, claim.client.program);
  return lines ? claim : NbdClaim();
}

bool SyncFolder(const std::string& path) {
  const Fd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return folder.valid() && fsync(folder.get()) == 0;
}

}  // namespace

NbdClient NbdClient::Of(pid_t pid) { return Identify(pid).value_or(NbdClient{.pid = pid}); }

bool NbdClient::IsGuest() const {
  return program.starts_with("qemu-system") || program == "kvm" || program == "qemu-kvm";
}

bool NbdClient::IsDirect() const {
  return IsGuest() || program == "qemu-io" || program == "qemu-img" || program == "nbdcopy" ||
         program == "fio";
}

bool NbdClient::HasEnded() const {
  const Result<NbdClient> now = Identify(pid);
  return now ? now->birth != birth : now.Is(ErrorCode::kNotFound);
}

std::string NbdClient::Describe() const {
  return program.empty() ? "an unknown client" : fmt::format("{} (pid {})", program, pid);
}

Result<std::vector<NbdClaim>> ListClaims(const std::string& ark_dir, const std::string& volume,
                                         std::string_view within) {
  namespace fs = std::filesystem;
  std::vector<NbdClaim> claims;
  std::error_code error;
  for (fs::directory_iterator file(FolderOf(ark_dir, within), error);
       file != fs::directory_iterator(); file.increment(error)) {
    const std::string name = file->path().filename();
    const std::size_t at = name.find('@');
    if (at == std::string::npos || (!volume.empty() && name.substr(0, at) != volume)) continue;
    const Result<std::string> text = ReadSmallFile(file->path());
    if (text.Is(ErrorCode::kNotFound)) continue;
    if (!text) return text.error();
    NbdClaim claim = Decode(*text);
    claim.volume = name.substr(0, at);
    claim.path = file->path();
    if (claim.client.IsDirect() && claim.client.HasEnded()) {
      unlink(claim.path.c_str());
    } else {
      claims.push_back(std::move(claim));
    }
  }
  if (error && error.value() != ENOENT) {
    return Error::FromErrno(error.value(), "cannot read " + FolderOf(ark_dir, within));
  }
  return claims;
}

Status SaveClaim(const std::string& ark_dir, const NbdClaim& claim, std::string_view within) {
  const std::string folder = FolderOf(ark_dir, within);
  const std::string path = PathOf(ark_dir, claim, within);
  const std::string draft = fmt::format("{}/.draft-{}", folder, getpid());
  const std::string text = fmt::format("{}{:016x}\n{}\n{}\n{}\n", kHead, claim.tenure,
                                       claim.client.pid, claim.client.birth, claim.client.program);
  if (mkdir(folder.c_str(), 0700) == 0 ? !SyncFolder(ark_dir) : errno != EEXIST) {
    return Error::FromErrno(errno, "cannot create " + folder);
  }
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  // A short write sets none.
  if (file.valid()) errno = ENOSPC;
  if (!file.valid() || write(file.get(), text.data(), text.size()) != std::ssize(text) ||
      fsync(file.get()) != 0 || std::rename(draft.c_str(), path.c_str()) != 0 ||
      !SyncFolder(folder)) {
    Error failure = Error::FromErrno(errno, "cannot write " + path);
    unlink(draft.c_str());
    return failure;
  }
  return {};
}

// Not durably: a claim that a power cut brings back can only refuse a write.
Status RemoveClaim(const std::string& ark_dir, const NbdClaim& claim, std::string_view within) {
  const std::string path = PathOf(ark_dir, claim, within);
  if (unlink(path.c_str()) == 0 || errno == ENOENT) return {};
  return Error::FromErrno(errno, "cannot remove " + path);
}

}  // namespace ark
