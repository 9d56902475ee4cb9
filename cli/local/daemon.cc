#include "cli/local/daemon.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <thread>

#include "base/clock.h"
#include "base/fd.h"
#include "base/text/ascii.h"
#include "base/units.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

// Time for an agent to upload what it holds, and for a chunk server to write a checkpoint.
constexpr Duration kTerminateLimit = 10s;
constexpr Duration kKillLimit = 20s;
constexpr Duration kLookInterval = 5ms;
// A larger log is set aside at the next start.
constexpr off_t kLogBytesMax = 16 * kMiB;
constexpr off_t kLogTailBytes = 1500;
// Where a daemon has its lock file; everything above is closed.
constexpr int kLockFd = 3;

std::string LockPath(const Daemon& daemon) {
  return daemon.ark_dir + "/run/" + daemon.name + ".lock";
}

flock WholeFile() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

// For a process that holds its lock.
DaemonState StateOf(pid_t pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  DaemonState state = DaemonState::kRunning;
  for (std::string line; std::getline(status, line);) {
    std::string_view value = line;
    if (TakePrefix(value, "State:\t")) {
      if (value.starts_with('Z') || value.starts_with('X')) return DaemonState::kDying;
      if (value.starts_with('T')) state = DaemonState::kFrozen;
    } else if (TakePrefix(value, "ShdPnd:\t")) {
      const std::uint64_t pending = std::strtoull(std::string(value).c_str(), nullptr, 16);
      if (((pending >> (SIGKILL - 1)) & 1) != 0) return DaemonState::kDying;
    }
  }
  return state;
}

// etcd refuses to start if a variable repeats one of its flags, and obeys those that do not.
std::vector<std::string> DaemonEnvironment(const Daemon& daemon) {
  std::vector<std::string> variables{"ARK_DIR=" + daemon.ark_dir};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("ETCD_") || variable.starts_with("ARK_DIR=") ||
        variable.starts_with("ARK_CREDENTIAL=")) {
      continue;
    }
    variables.emplace_back(variable);
  }
  return variables;
}

// After a fork: async-signal-safe calls only.
bool Detach(const char* folder, const char* log_path, const char* lock_path) {
  sigset_t none;
  sigemptyset(&none);
  for (int number = 1; number < NSIG; ++number) (void)std::signal(number, SIG_DFL);
  umask(S_IRWXG | S_IRWXO);
  // Each open takes the lowest descriptor that is free.
  closefrom(0);
  flock lock = WholeFile();
  return setsid() > 0 && pthread_sigmask(SIG_SETMASK, &none, nullptr) == 0 &&
         open("/dev/null", O_RDONLY) == STDIN_FILENO &&
         open(log_path, O_WRONLY | O_APPEND) == STDOUT_FILENO &&
         dup2(STDOUT_FILENO, STDERR_FILENO) == STDERR_FILENO &&
         open(lock_path, O_RDWR | O_CREAT, S_IRUSR | S_IWUSR) == kLockFd &&
         fcntl(kLockFd, F_SETLK, &lock) == 0 && chdir(folder) == 0;
}

// Returns its length.
Result<off_t> PrepareLog(const std::string& path) {
  struct stat facts{};
  if (stat(path.c_str(), &facts) == 0 && facts.st_size > kLogBytesMax) {
    (void)std::rename(path.c_str(), (path + ".1").c_str());
  }
  const Fd log(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!log.valid()) return Error::FromErrno(errno, path);
  return lseek(log.get(), 0, SEEK_END);
}

std::string LogTail(const std::string& path, off_t start) {
  std::ifstream log(path, std::ios::ate);
  const off_t from = std::max(start, static_cast<off_t>(log.tellg()) - kLogTailBytes);
  log.seekg(from);
  std::string tail;
  std::string line;
  if (from > start) std::getline(log, line);
  while (std::getline(log, line)) tail += "\n  " + line;
  return tail;
}

void SignalAll(const std::vector<Daemon>& daemons, int number) {
  for (const Daemon& daemon : daemons) {
    if (const auto pid = daemon.Look().pid) kill(*pid, number);
  }
}

// The first that is still there after `limit`.
const Daemon* AwaitDeath(const std::vector<Daemon>& daemons, Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  for (const Daemon& daemon : daemons) {
    while (daemon.Look().state != DaemonState::kDead) {
      if (SystemClock().Now() > deadline) return &daemon;
      std::this_thread::sleep_for(kLookInterval);
    }
  }
  return nullptr;
}

}  // namespace

std::string_view NameOf(DaemonState state) {
  if (state == DaemonState::kRunning) return "running";
  return state == DaemonState::kFrozen ? "frozen" : "dead";
}

bool Daemon::HasArgument(std::string_view argument) const {
  return std::ranges::count(arguments, argument) > 0;
}

Sighting Daemon::Look() const {
  const Fd file(open(LockPath(*this).c_str(), O_RDONLY | O_CLOEXEC));
  flock lock = WholeFile();
  if (!file.valid() || fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return {};
  if (lock.l_pid <= 0) return {.state = DaemonState::kRunning};
  return {StateOf(lock.l_pid), lock.l_pid};
}

Result<Launch> Launch::Start(const Daemon& daemon, const std::string& executable) {
  const std::string folder = daemon.ark_dir + "/run";
  const std::string log_path = daemon.LogPath();
  const std::string lock_path = LockPath(daemon);
  ARK_ASSIGN(const off_t log_start, PrepareLog(log_path));
  std::vector<std::string> words = daemon.arguments;
  words.insert(words.begin(), executable);
  std::vector<std::string> variables = DaemonEnvironment(daemon);
  const std::vector<char*> argv = NullTerminated(words);
  const std::vector<char*> envp = NullTerminated(variables);
  const std::string complaint = fmt::format("cannot lock {} and run {}\n", lock_path, executable);

  const pid_t pid = fork();
  if (pid < 0) return Error::FromErrno(errno, "starting " + daemon.name);
  if (pid == 0) {
    if (Detach(folder.c_str(), log_path.c_str(), lock_path.c_str())) {
      execve(argv[0], argv.data(), envp.data());
    }
    [[maybe_unused]] const ssize_t written =
        write(STDERR_FILENO, complaint.data(), complaint.size());
    _exit(EXIT_FAILURE);
  }
  Launch launch(pid, log_path, log_start);
  // From here on, whoever looks for the daemon finds it.
  while (daemon.Look().state == DaemonState::kDead && !launch.Obituary()) {
    std::this_thread::sleep_for(1ms);
  }
  return launch;
}

std::optional<std::string> Launch::Obituary() {
  int status = 0;
  if (!obituary_ && waitpid(pid_, &status, WNOHANG) != 0) {
    obituary_ = fmt::format("it {}; from {}:{}", DescribeExit(status), log_path_,
                            LogTail(log_path_, log_start_));
  }
  return obituary_;
}

Status StopDaemons(const std::vector<Daemon>& daemons) {
  SignalAll(daemons, SIGTERM);
  SignalAll(daemons, SIGCONT);
  if (AwaitDeath(daemons, kTerminateLimit) == nullptr) return {};
  SignalAll(daemons, SIGKILL);
  const Daemon* survivor = AwaitDeath(daemons, kKillLimit);
  if (survivor == nullptr) return {};
  return Error(ErrorCode::kBusy,
               fmt::format("cannot stop {}: it belongs to another user or container, or is stuck "
                           "on {}; see {}",
                           survivor->name, survivor->path, survivor->LogPath()));
}

}  // namespace ark
