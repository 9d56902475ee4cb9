#pragma once

#include <cstdint>

#include "base/loop.h"
#include "base/units.h"

namespace ark {

// Orders work on overlapping byte ranges, first come first served, on one thread. The cost is
// linear in the number of holders, which a queue depth bounds.
class RangeLock {
 public:
  enum class Mode : std::uint8_t { kShared, kExclusive };

  // Takes its place in line when constructed, and gives it up when destroyed.
  class Hold : public Linked {
   public:
    // Ranges in different `space`s never overlap.
    Hold(RangeLock& lock, std::uint64_t space, ByteRange range, Mode mode)
        : lock_(lock), space_(space), range_(range), mode_(mode), granted_(lock.loop_) {
      for (const Hold& earlier : lock.holds_) ahead_ += Conflicts(earlier) ? 1 : 0;
      lock.holds_.push_back(*this);
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() {
      for (auto later = ++lock_.holds_.iterator_to(*this); later != lock_.holds_.end(); ++later) {
        if (Conflicts(*later) && --later->ahead_ == 0) later->granted_.WakeAll();
      }
    }

    Task<> Acquire() {
      if (ahead_ > 0) co_await granted_.Wait();
    }

   private:
    bool Conflicts(const Hold& other) const {
      return space_ == other.space_ && range_.Overlaps(other.range_) &&
             (mode_ == Mode::kExclusive || other.mode_ == Mode::kExclusive);
    }

    RangeLock& lock_;
    std::uint64_t space_;
    ByteRange range_;
    Mode mode_;
    int ahead_ = 0;
    WaitQueue granted_;
  };

  explicit RangeLock(Loop& loop) : loop_(loop) {}

 private:
  Loop& loop_;
  List<Hold> holds_;
};

}  // namespace ark
