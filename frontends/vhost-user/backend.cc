#include "frontends/vhost-user/backend.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <grp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <thread>

#include "base/text/json.h"
#include "frontends/vhost-user/paths.h"
#include "proto/agent/grants.h"
#include "proto/cluster_folder.h"
#include "restore/subprocess.h"

namespace ark::vhost {
namespace {

// QEMU asks for a queue for each virtual CPU, and an unused one costs nothing.
constexpr int kQueuesMax = 255;
constexpr int kListenerFd = 3;
// A request, the protocol's version and a length. The reply has 8 bytes more.
constexpr std::array<std::uint32_t, 3> kGetFeatures{1, 1, 0};
// Longer than libark waits to retire from a pool, and for the agent to seal a history.
constexpr Duration kStopLimit = 12s;

// A listener with one connection waiting, and no name by which another could come.
Result<std::pair<Fd, Fd>> ListenPrivately(const std::string& ark_dir) {
  const std::string path = FolderOf(ark_dir) + "/private";
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return Error::FromErrno(errno, "cannot create " + path);
  }
  const Fd folder(open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  const std::string name = fmt::format("/proc/self/fd/{}/{}", folder.get(), getpid());
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[0], name.size());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  Fd listener(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  Fd connection(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  unlink(name.c_str());
  if (bind(listener.get(), generic, sizeof address) != 0 || listen(listener.get(), 1) != 0 ||
      connect(connection.get(), generic, sizeof address) != 0 || unlink(name.c_str()) != 0) {
    return Error::FromErrno(errno, "cannot make a socket in " + path);
  }
  return std::pair(std::move(listener), std::move(connection));
}

// -blockdev takes only QEMU's own drivers, so the volume is named as an export of the gateway. The
// driver takes that over. The gateway knows no name with a '?', and so cannot stand in for it
// unnoticed, and without the tenure.
std::vector<std::string> CommandLine(const Export& served, const Backend::Options& options) {
  const bool writable = options.tenure != 0;
  const Json server = Json::Object({{"type", "unix"}, {"path", NbdSocketPath(served.ark_dir)}});
  const Json node =
      Json::Object({{"driver", "nbd"},
                    {"node-name", "disk"},
                    {"server", server},
                    {"export", fmt::format("ark/{}?{}={}", served.name,
                                           options.resume ? "resume" : "tenure", options.tenure)},
                    {"read-only", !writable},
                    {"discard", "unmap"}});
  const Json device = Json::Object(
      {{"type", "vhost-user-blk"},
       {"id", "disk"},
       {"node-name", "disk"},
       {"writable", writable},
       {"num-queues", kQueuesMax},
       {"addr", Json::Object({{"type", "fd"}, {"str", std::to_string(kListenerFd)}})}});
  return {served.daemon, "--blockdev", node.Dump(), "--export", device.Dump()};
}

// In the child, which goes on once its parent has sent a byte through `start`.
bool Prepare(int start, int listener, const ucred* become, pid_t parent) {
  char go = 0;
  sigset_t none;
  sigemptyset(&none);
  if (read(start, &go, 1) != 1 || dup2(listener, kListenerFd) != kListenerFd) return false;
  closefrom(kListenerFd + 1);
  // A change of user clears the signal. It is SIGKILL, so that two daemons never share the queues.
  return fcntl(kListenerFd, F_SETFD, 0) == 0 && chdir("/") == 0 &&
         pthread_sigmask(SIG_SETMASK, &none, nullptr) == 0 &&
         (become == nullptr ||
          (setgroups(0, nullptr) == 0 && setgid(become->gid) == 0 && setuid(become->uid) == 0)) &&
         prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent;
}

}  // namespace

Result<std::unique_ptr<Backend>> Backend::Start(const Export& served, const Options& options) {
  ARK_ASSIGN(auto ends, ListenPrivately(served.ark_dir));
  const bool demoted = geteuid() == 0 && options.guest.uid != 0;
  std::vector<std::string> words = CommandLine(served, options);
  // LD_PRELOAD cannot hold a path with spaces, but LD_LIBRARY_PATH can.
  const std::filesystem::path loader = served.loader;
  std::vector<std::string> variables{"LD_LIBRARY_PATH=" + loader.parent_path().string(),
                                     "LD_PRELOAD=" + loader.filename().string()};
  if (demoted) variables.emplace_back("ARK_UNTRACEABLE=1");
  const std::vector<char*> argv = NullTerminated(words);
  const std::vector<char*> envp = NullTerminated(variables);
  std::array<int, 2> pipe_ends{};
  if (pipe2(pipe_ends.data(), O_CLOEXEC) != 0) return Error::FromErrno(errno, "making a pipe");
  const Fd awaited(pipe_ends[0]);
  Fd start(pipe_ends[1]);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return Error::FromErrno(errno, "starting qemu-storage-daemon");
  if (pid == 0) {
    start = {};
    if (Prepare(awaited.get(), ends.first.get(), demoted ? &options.guest : nullptr, parent)) {
      execve(argv[0], argv.data(), envp.data());
    }
    _exit(EXIT_FAILURE);
  }
  auto backend = std::make_unique<Backend>();
  backend->pid_ = pid;
  backend->socket_ = std::move(ends.second);
  // Closed before the backend is destroyed, so that a child that is still waiting gives up.
  const Fd starter = std::move(start);
  if (demoted) {
    const auto mode = options.tenure != 0 ? GrantedDisk::Mode::kWrite : GrantedDisk::Mode::kRead;
    const Grant grant{.kind = Grant::Kind::kProcess, .pid = pid, .disks = {{served.name, mode}}};
    ARK_TRY(ChangeGrant(served.ark_dir, GrantChange::kReplace, grant));
  }
  // The daemon answers this once it has the volume.
  send(backend->socket(), kGetFeatures.data(), sizeof kGetFeatures, MSG_NOSIGNAL);
  if (write(starter.get(), "!", 1) != 1) return Error::FromErrno(errno, "writing to a pipe");
  return backend;
}

bool Backend::IsReady() const {
  std::array<char, sizeof kGetFeatures + sizeof(std::uint64_t)> reply{};
  const timeval limit{.tv_sec = kStopLimit / 1s};
  setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  return recv(socket_.get(), reply.data(), reply.size(), MSG_WAITALL) == std::ssize(reply);
}

std::string Backend::Stop() {
  if (pid_ == 0) return {};
  const pid_t pid = std::exchange(pid_, 0);
  kill(pid, SIGTERM);
  const BootTime deadline = SystemClock().Now() + kStopLimit;
  int status = 0;
  while (waitpid(pid, &status, WNOHANG) == 0) {
    if (SystemClock().Now() > deadline) kill(pid, SIGKILL);
    std::this_thread::sleep_for(2ms);
  }
  return DescribeExit(status);
}

}  // namespace ark::vhost
