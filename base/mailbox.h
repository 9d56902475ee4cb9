#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "base/fd.h"
#include "base/reactor.h"

namespace ark {

// Lets any thread run an action on a reactor's thread, in the order of posting. Created and
// destroyed on that thread, or while it is not running.
class Mailbox {
 public:
  explicit Mailbox(Reactor& reactor);
  void Post(std::function<void()> action);

 private:
  void Deliver();

  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  Fd bell_;
  Watch watch_;
};

}  // namespace ark
