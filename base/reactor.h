#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/loop.h"

namespace ark {

class Reactor;

// Calls `on_events` with POLLIN, POLLOUT, POLLRDHUP, POLLHUP and POLLERR bits when a descriptor
// *becomes* ready (edge-triggered), so its owner reads or writes until the kernel has no more.
// Destroy it before closing the descriptor; `on_events` may do that as its last act.
class Watch {
 public:
  Watch(Reactor& reactor, int fd, std::function<void(std::uint32_t)> on_events);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

 private:
  friend class Reactor;
  Reactor& reactor_;
  int fd_;
  std::function<void(std::uint32_t)> on_events_;
  std::uint64_t token_;
};

// A Loop driven by the kernel. Used by one thread at a time; others reach it through a Mailbox.
class Reactor : public Loop {
 public:
  using Loop::Loop;

  // Handles whatever is ready. With `wait`, first sleeps until there is an event or a timer is due.
  virtual void Poll(bool wait) = 0;

  template <typename Predicate>
  void RunUntil(Predicate done) {
    RunReady();
    while (!done()) Poll(true);
  }
  // Runs the loop until `task` has finished. Not from inside the loop.
  template <typename T>
  T BlockOn(Task<T> task) {
    RunUntil([&task] { return !task.running(); });
    return task.Take();
  }

 protected:
  // Tokens have their lowest bit set, and are never reused: a late event finds no watch.
  virtual void Arm(int fd, std::uint64_t token) = 0;
  virtual void Disarm(int fd, std::uint64_t token) = 0;
  void Dispatch(std::uint64_t token, std::uint32_t events);
  // The watched descriptor, or -1 if the watch is gone.
  int FdOf(std::uint64_t token) const;

 private:
  friend class Watch;
  Watch* Find(std::uint64_t token) const;

  std::vector<Watch*> watches_;  // By descriptor.
  std::uint32_t serial_ = 0;
};

}  // namespace ark
