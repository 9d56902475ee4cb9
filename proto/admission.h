#pragma once

#include <cstdint>
#include <memory>

#include "base/loop.h"
#include "base/network.h"

namespace ark {

// What requests may hold of one thread's memory. The kinds have a share each, because a guest's
// write waits for peers' requests on other servers, and a fill for as long as repair is paused.
struct Allowances {
  std::uint64_t guest_bytes = 0;
  std::uint64_t peer_bytes = 0;
  std::uint64_t fill_bytes = 0;
  std::size_t connections = 0;
};

// Keeps the requests of all of one thread's connections inside their allowances, by wrapping the
// accepted streams. A request is passed on only when there is room for it and its reply, and keeps
// that room until the reply has left. The rest wait in the kernel, and connections take turns.
//
// A caller that stops or dawdles half way through a request or a reply while others wait is
// disconnected, so that a frozen guest stalls nobody. It sends its requests again when it wakes.
class Admission {
 public:
  Admission(Loop& loop, const Allowances& allowances);
  // After the streams.
  ~Admission();

  // With too many connections, the one that has been silent longest makes way. Null if none is
  // silent, and this one was closed.
  std::unique_ptr<Stream> Wrap(std::unique_ptr<Stream> accepted);

 private:
  class Gate;
  struct Shared;
  std::unique_ptr<Shared> shared_;
};

}  // namespace ark
