#pragma once

#include <memory>

#include "base/fd.h"
#include "base/reactor.h"
#include "base/result.h"

namespace ark {

// The reactor for code without a device, libark above all: it nests in another program's event
// loop, and moves between threads, neither of which an io_uring does well.
class EpollReactor final : public Reactor {
 public:
  static Result<std::unique_ptr<EpollReactor>> Create(const Clock& clock = SystemClock());

  // Readable whenever Poll() has something to do, provided that Kick() followed any call made into
  // the loop's objects from outside it.
  int fd() const { return epoll_.get(); }
  // Runs what such calls made ready, and arms the timers that they started.
  void Kick();
  void Poll(bool wait) override;

 private:
  EpollReactor(const Clock& clock, Fd epoll, Fd timer);
  void Arm(int fd, std::uint64_t token) override;
  void Disarm(int fd, std::uint64_t token) override;

  Fd epoll_;
  Fd timer_;
  std::optional<BootTime> armed_;
  Watch timer_watch_;
};

}  // namespace ark
