#include "agent/writer_locks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace ark {
namespace {

// The value of one line of /proc/PID/status, or nothing.
std::string ProcessStatus(pid_t process, std::string_view key) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

}  // namespace

Result<WriterLocks> WriterLocks::Open(std::string folder) {
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
    return Error::FromErrno(errno, "creating " + folder);
  }
  WriterLocks locks(std::move(folder));
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(locks.folder_, error)) {
    const std::string name = file.path().filename();
    char* rest = nullptr;
    const std::uint64_t token = std::strtoull(name.c_str(), &rest, 16);
    if (*rest != '.') continue;
    locks.writers_[token].process = static_cast<pid_t>(std::strtol(rest + 1, nullptr, 10));
  }
  if (error) return Error::FromErrno(error.value(), "reading " + locks.folder_);
  return locks;
}

std::string WriterLocks::PathOf(std::uint64_t token) const {
  return fmt::format("{}/{:016x}.{}", folder_, token, writers_.at(token).process);
}

Result<Fd> WriterLocks::Create(std::uint64_t token, pid_t process) {
  writers_[token] = {.process = process};
  Fd lock(open(PathOf(token).c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!lock.valid() || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    Error error = Error::FromErrno(errno, "creating " + PathOf(token));
    Remove(token);
    return error;
  }
  return lock;
}

void WriterLocks::SetConnected(std::uint64_t token, bool connected) {
  // A connection vouches for a writer whose file has been lost.
  if (connected || writers_.contains(token)) writers_[token].connected = connected;
}

void WriterLocks::Remove(std::uint64_t token) {
  if (!writers_.contains(token)) return;
  unlink(PathOf(token).c_str());
  writers_.erase(token);
}

bool WriterLocks::IsAlive(std::uint64_t token) {
  const auto found = writers_.find(token);
  if (found == writers_.end()) return false;
  if (found->second.connected) return true;
  const Fd lock(open(PathOf(token).c_str(), O_RDONLY | O_CLOEXEC));
  // In doubt it is alive: the cost of the other mistake is a running guest's disk.
  if (lock.valid() ? flock(lock.get(), LOCK_EX | LOCK_NB) != 0 : errno != ENOENT) return true;
  Remove(token);
  return false;
}

std::vector<std::uint64_t> WriterLocks::Alive() {
  std::vector<std::uint64_t> tokens;
  tokens.reserve(writers_.size());
  for (const auto& [token, writer] : writers_) tokens.push_back(token);
  std::erase_if(tokens, [this](std::uint64_t token) { return !IsAlive(token); });
  return tokens;
}

bool WriterLocks::IsDying(std::uint64_t token) const {
  const auto found = writers_.find(token);
  if (found == writers_.end()) return false;
  const std::string pending = ProcessStatus(found->second.process, "ShdPnd:\t");
  return (std::strtoull(pending.c_str(), nullptr, 16) >> (SIGKILL - 1) & 1) != 0;
}

std::string WriterLocks::ProgramOf(std::uint64_t token) const {
  const pid_t process = writers_.contains(token) ? writers_.at(token).process : 0;
  std::string name = ProcessStatus(process, "Name:\t");
  // A process names itself with any bytes, and protobuf takes only UTF-8.
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return name;
}

std::string WriterLocks::Describe(std::uint64_t token) const {
  const pid_t process = writers_.contains(token) ? writers_.at(token).process : 0;
  const std::string name = ProcessStatus(process, "Name:\t");
  return name.empty() ? "another process" : fmt::format("{} (pid {})", name, process);
}

}  // namespace ark
