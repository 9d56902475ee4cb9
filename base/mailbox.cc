#include "base/mailbox.h"

#include <sys/eventfd.h>

namespace ark {

Mailbox::Mailbox(Reactor& reactor)
    : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      // Every write is an edge, so the counter is never read: that would be an edge too.
      watch_(reactor, bell_.get(), [this](std::uint32_t) { Deliver(); }) {}

void Mailbox::Post(std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(action));
  if (posted_.size() == 1) eventfd_write(bell_.get(), 1);
}

void Mailbox::Deliver() {
  std::vector<std::function<void()>> actions;
  {
    const std::lock_guard lock(mutex_);
    actions.swap(posted_);
  }
  for (const auto& action : actions) action();
}

}  // namespace ark
