#pragma once

#include <boost/intrusive/set_hook.hpp>
#include <coroutine>
#include <functional>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "base/list.h"
#include "base/task.h"

namespace ark {

class Loop;

// Calls `action` once the loop has nothing else ready, however often it was scheduled before that.
// This is how many requests come to share one send or one device write.
class Deferred : public Linked {
 public:
  Deferred(Loop& loop, std::function<void()> action) : loop_(loop), action_(std::move(action)) {}
  Deferred(const Deferred&) = delete;
  Deferred& operator=(const Deferred&) = delete;
  ~Deferred() = default;
  void Schedule();

 private:
  friend class Loop;
  Loop& loop_;
  std::function<void()> action_;
};

// Calls `action` once, from the loop, unless stopped or destroyed first.
class Timer : public boost::intrusive::set_base_hook<
                  boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  Timer(Loop& loop, std::function<void()> action) : loop_(loop), action_(std::move(action)) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() = default;
  // Replaces any earlier deadline.
  void Start(Duration delay);
  void Stop() { unlink(); }
  bool running() const { return is_linked(); }
  friend bool operator<(const Timer& a, const Timer& b) { return a.deadline_ < b.deadline_; }

 private:
  friend class Loop;
  Loop& loop_;
  std::function<void()> action_;
  BootTime deadline_;
};

// Where coroutines wait for a condition; they test it again on waking. A woken coroutine resumes
// later, from the loop and in the order of waking, never inside Wake*().
class WaitQueue {
 public:
  class Waiter : public Linked, public std::suspend_always {
   public:
    explicit Waiter(List<Waiter>& queue) : queue_(queue) {}
    void await_suspend(std::coroutine_handle<> handle) {
      handle_ = handle;
      queue_.push_back(*this);
    }

   private:
    friend class Loop;
    List<Waiter>& queue_;
    std::coroutine_handle<> handle_;
  };

  explicit WaitQueue(Loop& loop) : loop_(loop) {}
  Waiter Wait() { return Waiter(waiters_); }
  // Also returns when `limit` has passed.
  Task<> WaitFor(Duration limit);
  void WakeOne();
  void WakeAll();

 private:
  Loop& loop_;
  List<Waiter> waiters_;
};

// The scheduler of one thread: woken coroutines, deferred actions and timers. It makes no system
// calls. A Reactor drives it from the kernel's events, and the simulator from its own.
class Loop {
 public:
  explicit Loop(const Clock& clock);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  virtual ~Loop();

  const Clock& clock() const { return clock_; }
  BootTime Now() const { return clock_.Now(); }
  Task<> Sleep(Duration delay);
  // Lets the coroutines that are already awake run first.
  WaitQueue::Waiter Yield() { return WaitQueue::Waiter(ready_); }

  // Runs woken coroutines and deferred actions until there are none. Not reentrant.
  void RunReady();
  // Fires the timers that are due, then RunReady().
  void RunDue();
  bool HasReady() const { return !ready_.empty() || !deferred_.empty(); }
  std::optional<BootTime> NextDeadline() const;

 private:
  friend class Deferred;
  friend class Timer;
  friend class WaitQueue;
  struct Timers;

  const Clock& clock_;
  List<WaitQueue::Waiter> ready_;
  List<Deferred> deferred_;
  std::unique_ptr<Timers> timers_;
};

}  // namespace ark
