#include "base/epoll_reactor.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace ark {

Result<std::unique_ptr<EpollReactor>> EpollReactor::Create(const Clock& clock) {
  Fd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll.valid()) return Error::FromErrno(errno, "creating an epoll descriptor");
  Fd timer(timerfd_create(CLOCK_BOOTTIME, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer.valid()) return Error::FromErrno(errno, "creating a timer descriptor");
  return std::unique_ptr<EpollReactor>(new EpollReactor(clock, std::move(epoll), std::move(timer)));
}

EpollReactor::EpollReactor(const Clock& clock, Fd epoll, Fd timer)
    : Reactor(clock),
      epoll_(std::move(epoll)),
      timer_(std::move(timer)),
      // Arming again resets the descriptor, so it is never read.
      timer_watch_(*this, timer_.get(), [this](std::uint32_t) { armed_.reset(); }) {}

void EpollReactor::Kick() {
  RunReady();
  // A timer that fires early is harmless, and saves a system call whenever a deadline moves later.
  const std::optional<BootTime> deadline = NextDeadline();
  if (!deadline || (armed_ && *armed_ <= *deadline)) return;
  armed_ = deadline;
  const Duration delay = std::max(*deadline - Now(), Duration(1));
  itimerspec spec{};
  spec.it_value = {.tv_sec = delay / 1s, .tv_nsec = (delay % 1s).count()};
  ARK_CHECK(timerfd_settime(timer_.get(), 0, &spec, nullptr) == 0);
}

void EpollReactor::Poll(bool wait) {
  // What is ready now may be all that the caller is waiting for.
  wait = wait && !HasReady();
  Kick();
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), wait ? -1 : 0);
  for (int i = 0; i < count; ++i) {
    const epoll_event& event = events[static_cast<std::size_t>(i)];
    Dispatch(event.data.u64, event.events);
  }
  RunDue();
  Kick();
}

void EpollReactor::Arm(int fd, std::uint64_t token) {
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, .data = {.u64 = token}};
  ARK_CHECK(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0);
}

void EpollReactor::Disarm(int fd, std::uint64_t /*token*/) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

}  // namespace ark
