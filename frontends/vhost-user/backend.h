#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/fd.h"
#include "base/result.h"
#include "client/claims/claims.h"

namespace ark::vhost {

struct Export {
  std::string ark_dir;
  std::string name;    // VOLUME, or VOLUME@WHEN with a WHEN that is fixed.
  std::string loader;  // The path of ark-qemu.so.
  std::string daemon;  // And that of qemu-storage-daemon.
  // Whether the claim's tenure is known to be over.
  std::function<bool(const NbdClaim&)> is_superseded;
};

// A qemu-storage-daemon with the driver, which serves one connection of one guest. It dies with
// the thread that starts it.
class Backend {
 public:
  struct Options {
    // The daemon trusts what its guest tells it. So if this process is root, the daemon runs as the
    // guest's user, with a grant for this one export.
    ucred guest{};
    std::uint64_t tenure = 0;  // Zero for reading only.
    bool resume = false;
  };

  static Result<std::unique_ptr<Backend>> Start(const Export& served, const Options& options);
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() { Stop(); }

  int socket() const { return socket_.get(); }
  // Call it once, when the socket first becomes readable. False if the daemon cannot get the
  // volume.
  bool IsReady() const;
  // Lets it seal the history and give the volume up, if it does so promptly. Says how it ended.
  std::string Stop();

 private:
  pid_t pid_ = 0;
  Fd socket_;
};

}  // namespace ark::vhost
