#include "base/loop.h"

#include <boost/intrusive/set.hpp>

namespace ark {

struct Loop::Timers
    : boost::intrusive::multiset<Timer, boost::intrusive::constant_time_size<false>> {};

void Deferred::Schedule() {
  if (!is_linked()) loop_.deferred_.push_back(*this);
}

void Timer::Start(Duration delay) {
  unlink();
  deadline_ = loop_.Now() + delay;
  loop_.timers_->insert(*this);
}

Task<> WaitQueue::WaitFor(Duration limit) {
  Waiter waiter(waiters_);
  Timer timer(loop_, [&waiter, &loop = loop_] {
    waiter.unlink();
    loop.ready_.push_back(waiter);
  });
  timer.Start(limit);
  // A plain `co_await waiter` would make gcc 12 wait on a copy.
  struct InPlace : std::suspend_always {
    void await_suspend(std::coroutine_handle<> handle) const { target->await_suspend(handle); }
    Waiter* target;
  };
  const InPlace in_place{{}, &waiter};
  co_await in_place;
}

void WaitQueue::WakeOne() {
  if (!waiters_.empty()) loop_.ready_.splice(loop_.ready_.end(), waiters_, waiters_.begin());
}

void WaitQueue::WakeAll() { loop_.ready_.splice(loop_.ready_.end(), waiters_); }

Loop::Loop(const Clock& clock) : clock_(clock), timers_(std::make_unique<Timers>()) {}
Loop::~Loop() = default;

Task<> Loop::Sleep(Duration delay) {
  WaitQueue never(*this);
  co_await never.WaitFor(delay);
}

void Loop::RunReady() {
  while (HasReady()) {
    if (!ready_.empty()) {
      const std::coroutine_handle<> handle = ready_.front().handle_;
      ready_.pop_front();
      handle.resume();
    } else {
      const Deferred& next = deferred_.front();
      deferred_.pop_front();
      next.action_();
    }
  }
}

void Loop::RunDue() {
  if (!timers_->empty()) {
    const BootTime now = Now();
    while (!timers_->empty() && timers_->begin()->deadline_ <= now) {
      Timer& timer = *timers_->begin();
      timer.Stop();
      timer.action_();
    }
  }
  RunReady();
}

std::optional<BootTime> Loop::NextDeadline() const {
  if (timers_->empty()) return std::nullopt;
  return timers_->begin()->deadline_;
}

}  // namespace ark
