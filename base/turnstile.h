#pragma once

#include "base/list.h"
#include "base/loop.h"

namespace ark {

// Lets the coroutines of one loop through one at a time, in the order in which they came.
class Turnstile {
 public:
  // A place in the line, given up when destroyed.
  class Turn : public Linked {
   public:
    explicit Turn(Turnstile& turnstile) : line_(turnstile.line_), first_(turnstile.loop_) {
      line_.push_back(*this);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      unlink();
      if (!line_.empty()) line_.front().first_.WakeAll();
    }
    Task<> Wait() {
      while (&line_.front() != this) co_await first_.Wait();
    }

   private:
    List<Turn>& line_;
    WaitQueue first_;
  };

  explicit Turnstile(Loop& loop) : loop_(loop) {}
  bool idle() const { return line_.empty(); }

 private:
  Loop& loop_;
  List<Turn> line_;
};

}  // namespace ark
