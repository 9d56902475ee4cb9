// ark-ublk: serves one volume or point as a block device of this host; see docs/ublk.md.

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <thread>
#include <tuple>

#include "base/daemon.h"
#include "base/flags/daemon_flags.h"
#include "base/log.h"
#include "base/random_id.h"
#include "base/text/names.h"
#include "frontends/ublk/mappings.h"
#include "frontends/ublk/server.h"

namespace ark::ublk {
namespace {

// For the agent to see that the last server is dead.
constexpr Duration kHandoverLimit = 10s;
// A server that was just killed keeps its lock for a moment.
constexpr Duration kDyingLimit = 1s;

struct Options {
  std::string ark_dir;
  std::string volume;
  std::uint16_t queues = 4;
  unsigned transmit_threads = 0;
  bool detach = false;
};

// Ends the parent once the device serves, or with the child's status. Returns in the child, with
// the pipe on which it says that the device serves.
Result<Fd> Detach() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return Error::FromErrno(errno, "creating a pipe");
  const Fd news(ends[0]);
  Fd teller(ends[1]);
  const pid_t child = fork();
  if (child < 0) return Error::FromErrno(errno, "starting the server");
  if (child == 0) {
    setsid();
    // It would keep a filesystem from being unmounted.
    if (chdir("/") != 0) return Error::FromErrno(errno, "leaving the working folder");
    return teller;
  }
  teller = {};
  char serving = 0;
  if (read(news.get(), &serving, 1) == 1) std::_Exit(EXIT_SUCCESS);
  int status = 0;
  waitpid(child, &status, 0);
  std::_Exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE);
}

void TellSystemd() {
  const char* path = secure_getenv("NOTIFY_SOCKET");
  if (path == nullptr) return;
  sockaddr_un address{AF_UNIX};
  const std::size_t length =
      std::string_view(path).copy(&address.sun_path[0], sizeof address.sun_path - 1);
  if (address.sun_path[0] == '@') address.sun_path[0] = '\0';
  constexpr std::string_view kReady = "READY=1";
  const Fd teller(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sendto(teller.get(), kReady.data(), kReady.size(), 0, reinterpret_cast<sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length));
}

class Daemon {
 public:
  Daemon(Options options, Driver driver, Fd parent)
      : options_(std::move(options)), driver_(std::move(driver)), parent_(std::move(parent)) {}

  Status Run() {
    ARK_ASSIGN(const PointName point, ParsePoint(options_.volume, TimeContext::Current()));
    ARK_ASSIGN(const std::optional<Mapping> old, FindOld(FormatPoint(point)));
    if (old && !AwaitServersEnd(*old, kDyingLimit)) {
      if (!options_.detach) {
        return Error(ErrorCode::kBusy, fmt::format("{} is served already", DiskPath(old->device)));
      }
      fmt::print("{}\n", DiskPath(old->device));
      return {};
    }
    const ark_client_options how{.struct_size = sizeof how,
                                 .directory = options_.ark_dir.c_str(),
                                 .transmit_threads = options_.transmit_threads};
    if (const int result = ark_client_create(&how, &client_); result < 0) {
      return Error::FromErrno(-result, "creating an Ark client");
    }
    Status outcome = old ? Recover(*old) : Create(point);
    // No server has taken it.
    if (volume_ != nullptr) ark_close(volume_, nullptr, nullptr);
    return outcome;
  }

 private:
  // A relative time names a mapping only while that waits for a server.
  Result<std::optional<Mapping>> FindOld(const std::string& name) {
    ARK_ASSIGN(const std::vector<Mapping> mappings, ListMappings(driver_));
    std::optional<Mapping> found;
    for (const Mapping& mapping : mappings) {
      if (!mapping.has_disk && !mapping.has_server) {
        ARK_TRY(RemoveMapping(driver_, mapping));
      } else if (mapping.ark_dir == options_.ark_dir &&
                 (mapping.name == name ||
                  (!found && !mapping.has_server && mapping.asked == options_.volume))) {
        found = mapping;
      }
    }
    return found;
  }

  Status Check(int result) const {
    if (result == 0) return {};
    return Error(Error::FromErrno(-result, "").code(), ark_last_error(client_));
  }

  // Returns the instant of a point, or zero.
  Result<std::int64_t> OpenVolume(const std::string& name) {
    ARK_TRY(Check(ark_open(client_, name.c_str(), nullptr, &volume_, nullptr, nullptr)));
    std::int64_t point_ns = 0;
    ark_point_time(volume_, &point_ns);
    return point_ns;
  }

  Status Create(PointName point) {
    mapping_ = {.token = RandomId(), .ark_dir = options_.ark_dir, .asked = options_.volume};
    ARK_ASSIGN(mapping_.point_ns, OpenVolume(FormatPoint(point)));
    if (point.kind == PointName::Kind::kLive) {
      ARK_TRY(Check(ark_activate_as(volume_, mapping_.token, 0, nullptr, nullptr)));
    } else if (point.kind == PointName::Kind::kLatest) {
      point.kind = PointName::Kind::kTime;
      point.time = WallTime(Duration(mapping_.point_ns));
    }
    mapping_.name = FormatPoint(point);
    mapping_.size = ark_size(volume_);
    ARK_ASSIGN(const ublksrv_ctrl_dev_info info, driver_.Add(options_.queues, mapping_.token));
    mapping_.device = info.dev_id;
    const Status outcome = [&]() -> Status {
      ARK_ASSIGN(lock_, RecordMapping(mapping_));
      ARK_TRY(driver_.SetShape(info.dev_id, mapping_.size, mapping_.point_ns != 0));
      return Serve(info);
    }();
    if (!outcome && !live_) std::ignore = RemoveMapping(driver_, mapping_);
    return outcome;
  }

  // The kernel's caches, and the requests that wait, are right only if nothing else has changed
  // what the name means.
  Status Recover(const Mapping& old) {
    mapping_ = old;
    ARK_ASSIGN(lock_, AdoptMapping(mapping_));
    ARK_ASSIGN(const std::int64_t point_ns, OpenVolume(mapping_.name));
    int result = point_ns == mapping_.point_ns ? 0 : -ESTALE;
    if (point_ns == 0) {
      const BootTime deadline = SystemClock().Now() + kHandoverLimit;
      while ((result = ark_activate_as(volume_, mapping_.token, ARK_ACTIVATE_RESUME, nullptr,
                                       nullptr)) == -EBUSY &&
             SystemClock().Now() < deadline) {
        std::this_thread::sleep_for(100ms);
      }
    }
    if (result == -ESTALE || (result == 0 && ark_size(volume_) != mapping_.size)) {
      return Error(ErrorCode::kFenced,
                   fmt::format("'{0}' has been written or replaced since {1} lost its server, so "
                               "that device cannot go on; run 'ark unmap --force {1}'",
                               mapping_.name, DiskPath(mapping_.device)));
    }
    ARK_TRY(Check(result));
    ARK_TRY(driver_.BeginRecovery(mapping_.device));
    ARK_ASSIGN(const ublksrv_ctrl_dev_info info, driver_.Describe(mapping_.device));
    return Serve(info);
  }

  Status Serve(const ublksrv_ctrl_dev_info& info) {
    ARK_ASSIGN(const auto server, Server::Open(info, *client_, *volume_));
    volume_ = nullptr;
    return server->Run(driver_, [this] { Announce(); });
  }

  void Announce() {
    live_ = true;
    fmt::print("{}\n", DiskPath(mapping_.device));
    (void)std::fflush(stdout);
    if (parent_.valid()) {
      const Fd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
      const Fd log(open(LogPath(mapping_.device).c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC,
                        S_IRUSR | S_IWUSR));
      dup2(nothing.get(), STDIN_FILENO);
      dup2(nothing.get(), STDOUT_FILENO);
      dup2((log.valid() ? log : nothing).get(), STDERR_FILENO);
      [[maybe_unused]] const ssize_t told = write(parent_.get(), "1", 1);
      parent_ = {};
    }
    TellSystemd();
    Log(LogLevel::kInfo, "serving '{}' as {}", mapping_.name, DiskPath(mapping_.device));
  }

  const Options options_;
  Driver driver_;
  Fd parent_;
  Fd lock_;
  Mapping mapping_;
  ark_client* client_ = nullptr;  // Lasts as long as the process.
  ark_volume* volume_ = nullptr;
  bool live_ = false;
};

Status Start(Options options) {
  std::error_code ignored;
  options.ark_dir = std::filesystem::weakly_canonical(
      std::filesystem::absolute(options.ark_dir, ignored) / ".", ignored);
  if (options.ark_dir.ends_with('/')) options.ark_dir.pop_back();
  Fd parent;
  if (options.detach) {
    // A caller's lock or pipe would stay open for as long as the device.
    closefrom(STDERR_FILENO + 1);
    ARK_ASSIGN(parent, Detach());
  }
  InitDaemon("ark-ublk");
  ark_set_logger([](int, const char* message) { Log(LogLevel::kWarning, "{}", message); });
  // Short of memory, the kernel must not make this process wait for writes to its own device.
  prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0);
  ARK_ASSIGN(Driver driver, Driver::Open());
  return Daemon(std::move(options), std::move(driver), std::move(parent)).Run();
}

}  // namespace
}  // namespace ark::ublk

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  ark::ublk::Options options;
  CLI::App app("Serves an Ark volume, or a point in its past, as a block device of this host.",
               "ark-ublk");
  const CLI::Option* volume =
      app.add_option("--volume", options.volume,
                     "VOLUME or VOLUME@WHEN; if its device waits for a server, that one goes on")
          ->type_name("NAME")
          ->required();
  app.add_option("--dir", options.ark_dir, "The folder with agent.sock")
      ->type_name("FOLDER")
      ->required();
  app.add_option("--queues", options.queues, "The queues of a new device; at most one for each CPU")
      ->check(CLI::Range(1, 32))
      ->capture_default_str();
  app.add_option("--transmit-threads", options.transmit_threads,
                 "Threads that talk to the chunk servers, besides the one that serves the queues")
      ->check(CLI::Range(0, int{ARK_TRANSMIT_THREADS_MAX}));
  app.add_flag("--detach", options.detach, "Go into the background once the device can be used")
      ->configurable(false);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv, volume)) return *status;
  const ark::Status outcome = ark::ublk::Start(std::move(options));
  if (!outcome) fmt::print(stderr, "error: {}\n", outcome.error().message());
  // With 2, systemd does not try again.
  if (outcome.Is(ark::ErrorCode::kFenced)) return 2;
  return outcome ? 0 : 1;
}
