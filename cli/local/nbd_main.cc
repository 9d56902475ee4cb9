// ark-nbd: becomes the NBD gateway that `ark up` would start, for a host where systemd does that.

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "base/fd.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/monitoring_flags.h"
#include "cli/local/installation.h"
#include "cli/local/layout.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

// nbdkit does not replace the socket of one that has died. The path is relative, to be short.
Status RemoveDeadSocket(const std::string& path) {
  const sockaddr_un address{AF_UNIX, "../nbd.sock"};
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN) {
    return Error(ErrorCode::kBusy, "another gateway is serving " + path);
  }
  if (errno == ENOENT || (errno == ECONNREFUSED && unlink(path.c_str()) == 0)) return {};
  return Error::FromErrno(errno, "cannot replace " + path);
}

// Returns only if it fails.
Status BecomeGateway(const std::string& ark_dir, const std::vector<uid_t>& users,
                     const MetricsOptions& metrics) {
  Layout layout;
  layout.allowed_uids.assign(users.begin(), users.end());
  const std::vector<Daemon> daemons = DaemonsOf(ark_dir, layout);
  const Daemon& gateway = *std::ranges::find(daemons, "nbd", &Daemon::role);
  ARK_ASSIGN(const std::string program, FindDaemonProgram(gateway.program));
  std::error_code ignored;
  const std::string target_file = std::filesystem::absolute(metrics.target_file, ignored);
  // Its arguments count on a working folder just below the cluster's. This one has its claims.
  const std::string folder = ark_dir + "/nbd";
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) || chdir(folder.c_str()) != 0) {
    return Error::FromErrno(errno, "cannot use " + folder);
  }
  ARK_TRY(RemoveDeadSocket(gateway.path));
  std::vector<std::string> words = gateway.arguments;
  // Unlike under `ark up`, there are metrics only if they are asked for.
  std::erase_if(words, [](const std::string& word) { return word.starts_with("metrics-"); });
  if (!metrics.listen.empty()) words.push_back("metrics-listen=" + metrics.listen);
  if (!metrics.target_file.empty()) words.push_back("metrics-target-file=" + target_file);
  words.insert(words.begin(), program);
  execv(program.c_str(), NullTerminated(words).data());
  return Error::FromErrno(errno, "cannot run " + program);
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) {
  std::string ark_dir;
  std::vector<uid_t> users;
  CLI::App app("Serves Ark volumes and their past over NBD, on a Unix socket.", "ark-nbd");
  app.add_option("--dir", ark_dir, "The folder with agent.sock, and for nbd.sock")
      ->type_name("FOLDER")
      ->required();
  ark::AddUsers(app, "--allow-uid", users, "A user as whom libvirt runs guests");
  ark::MetricsOptions metrics;
  ark::AddMetricsFlags(app, metrics);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv)) return *status;
  std::error_code ignored;
  const ark::Status failed =
      ark::BecomeGateway(std::filesystem::absolute(ark_dir, ignored), users, metrics);
  fmt::print(stderr, "error: {}\n", failed.error().message());
  return 1;
}
