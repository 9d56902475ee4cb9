#pragma once

#include <memory>

#include "base/loop.h"
#include "base/network.h"
#include "chunk-server/daemon/tuning.h"

namespace ark {

// Keeps the requests of all of one thread's connections inside their allowances, by wrapping the
// accepted streams. A request is passed on only when there is room for it and its reply, and keeps
// that room until the reply has left. The rest wait in the kernel, and connections take turns.
//
// A caller that stops half way through a request or a reply while others wait is disconnected, so
// that a frozen guest stalls nobody. It sends its requests again when it wakes.
class Admission {
 public:
  Admission(Loop& loop, const Allowances& allowances);
  // After the streams.
  ~Admission();

  // Null if there are too many connections, and this one was closed.
  std::unique_ptr<Stream> Wrap(std::unique_ptr<Stream> accepted);

 private:
  class Gate;
  struct Shared;
  std::unique_ptr<Shared> shared_;
};

}  // namespace ark
