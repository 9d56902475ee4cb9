#pragma once

#include <ark/ark.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/epoll_reactor.h"
#include "base/spinner.h"

namespace ark {

// Turns tasks into the requests of ark.h.
//
// Invariant: callbacks run only in Poll(), and with the reactor off the stack, so they may block,
// poll or close volumes. After Submit(), the descriptor is readable while a callback is owed.
class Dispatcher {
 public:
  explicit Dispatcher(EpollReactor& reactor) : reactor_(reactor), alarm_(reactor, [] {}) {}

  // Returns what a function of ark.h returns.
  int Start(Task<Status> work, ark_callback* done, void* context);
  void Submit();
  int Poll(Duration limit);
  bool ExpectsReply() const { return lone_ && spinner_.ShouldSpin(reactor_.Now()); }
  const std::string& last_error() const { return last_error_; }

 private:
  struct Completion {
    ark_callback* done;
    void* context;
    Status status;
  };

  Task<> Track(Task<Status> work, ark_callback* done, void* context);
  bool OwesCallbacks() const { return delivered_ < finished_.size(); }
  void Wait(Duration limit);
  int Deliver();

  EpollReactor& reactor_;
  Timer alarm_;
  std::string last_error_;
  std::vector<Completion> finished_;  // Bounded by the caller's queue depth.
  std::size_t delivered_ = 0;
  std::size_t running_count_ = 0;
  bool lone_ = false;  // One request is running, and has had no company.
  Spinner spinner_{600us};
  TaskScope running_;
};

}  // namespace ark
