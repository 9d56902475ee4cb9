#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>
#include <functional>

#include "base/fd.h"
#include "base/reactor.h"
#include "base/result.h"

namespace ark {

// Lets any thread have a reactor run one fixed action, which sees all that the ringer did before.
// Unlike a Mailbox it takes no lock and no memory, and ringing again before the action has begun
// costs no system call. Created and destroyed on the reactor's thread, or while that is not
// running.
class Bell {
 public:
  static Result<Fd> Open() {
    Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!event.valid()) return Error::FromErrno(errno, "creating an event descriptor");
    return event;
  }

  Bell(Reactor& reactor, Fd event, std::function<void()> action)
      : event_(std::move(event)),
        // Every write is an edge, so the counter is never read.
        watch_(reactor, event_.get(), [this, action = std::move(action)](std::uint32_t) {
          if (rung_.exchange(false, std::memory_order_acq_rel)) action();
        }) {}

  void Ring() {
    if (!rung_.exchange(true, std::memory_order_acq_rel)) eventfd_write(event_.get(), 1);
  }

 private:
  std::atomic<bool> rung_ = false;
  Fd event_;
  Watch watch_;
};

}  // namespace ark
