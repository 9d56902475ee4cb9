#pragma once

#include <cstdint>

#include "base/list.h"
#include "base/loop.h"

namespace ark::engine {

// The reads in flight. A replaced block is not written again while an older read may want it.
class Readers {
 public:
  class Pin : public Linked {
   public:
    explicit Pin(Readers& readers) : readers_(readers), ticket_(readers.next_ticket_++) {
      readers.pins_.push_back(*this);
    }
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin() {
      if (is_linked()) readers_.finished_.WakeAll();
    }

   private:
    friend class Readers;
    Readers& readers_;
    std::uint64_t ticket_;
  };

  explicit Readers(Loop& loop) : finished_(loop) {}

  std::uint64_t next_ticket() const { return next_ticket_; }
  bool AnyBefore(std::uint64_t ticket) const {
    return !pins_.empty() && pins_.front().ticket_ < ticket;
  }
  WaitQueue::Waiter WaitForOne() { return finished_.Wait(); }

 private:
  std::uint64_t next_ticket_ = 0;
  List<Pin> pins_;
  WaitQueue finished_;
};

}  // namespace ark::engine
