#pragma once

// The processes of a one-machine cluster.
//
// A daemon holds a POSIX lock on run/NAME.lock from before its exec until it dies, and the kernel
// names the holder. So no pid is ever stored: a recycled one, a zombie or a reboot cannot pass for
// a daemon, and none is lost if `ark up` is killed while starting it.

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace ark {

enum class DaemonState : std::uint8_t { kRunning, kFrozen, kDying, kDead };
std::string_view NameOf(DaemonState state);

struct Sighting {
  DaemonState state = DaemonState::kDead;
  std::optional<pid_t> pid{};  // Nothing if dead, or in a pid namespace that cannot be seen.
};

struct Daemon {
  std::string ark_dir;
  std::string name;
  std::string role;
  std::string path;  // Its device or data folder.
  std::string program;
  std::vector<std::string> arguments;
  // Removed once it is dead: sockets that it would refuse to bind over, and addresses whose ports
  // may become another cluster's.
  std::vector<std::string> leftovers{};

  std::string LogPath() const { return ark_dir + "/logs/" + name + ".log"; }
  // Where it tells Prometheus its address.
  std::string TargetPath() const { return ark_dir + "/run/" + name + ".metrics.json"; }
  bool HasArgument(std::string_view argument) const;
  Sighting Look() const;
};

// A daemon that this process started: in its own session, with run/ as its working folder, its log
// for output, and none of our descriptors.
class Launch {
 public:
  static Result<Launch> Start(const Daemon& daemon, const std::string& executable);
  // Once it has ended: how, with the last lines that it logged.
  std::optional<std::string> Obituary();

 private:
  Launch(pid_t pid, std::string log_path, off_t log_start)
      : pid_(pid), log_path_(std::move(log_path)), log_start_(log_start) {}

  pid_t pid_;
  std::string log_path_;
  off_t log_start_;
  std::optional<std::string> obituary_;
};

// Asks them all to end, frozen ones too, kills those that take too long, and waits until they are
// gone.
Status StopDaemons(const std::vector<Daemon>& daemons);

}  // namespace ark
