#pragma once

// Who is at the other end of a unix socket.

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "base/fd.h"

namespace ark {

// Whether the process that connected is known to have ended, so that its pid may be another's by
// now. Ask after looking the pid up. Kernels before 6.5 cannot tell.
inline bool PeerHasEnded(int socket) {
  constexpr int kPeerPidfd = 77;  // SO_PEERPIDFD, which Debian 12's headers lack.
  int raw = -1;
  socklen_t length = sizeof raw;
  if (getsockopt(socket, SOL_SOCKET, kPeerPidfd, &raw, &length) != 0) {
    return errno == ESRCH || errno == EINVAL;
  }
  const Fd process(raw);
  pollfd ended{process.get(), POLLIN};
  return poll(&ended, 1, 0) > 0;
}

}  // namespace ark
