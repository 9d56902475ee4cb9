#pragma once

// librados answers on threads of its own, and some of its calls block. This keeps both away from
// the caller's loop.

#include <functional>
#include <memory>
#include <optional>

#include "base/mailbox.h"
#include "base/result.h"

namespace ark::ceph {

// Runs `work` on a new thread that takes no signals. Unless it is `needed`, it is refused while
// many are running, as they may be when Ceph is away.
bool StartHelper(std::function<void()> work, bool needed = false);
// Waits a little for those that are running, since the library is destroyed as the process exits.
void AwaitHelpers();

class Courier {
 private:
  struct Inbox;

 public:
  // Something that ends on another thread, which shares it and may outlast both waiter and courier.
  class Errand {
   public:
    explicit Errand(Courier& courier) : inbox_(courier.inbox_) {}
    // Once, on any thread. What was written before is visible to the waiter.
    static void Finish(std::shared_ptr<Errand> errand);
    bool done() const { return done_; }

   private:
    friend class Courier;
    std::shared_ptr<Inbox> inbox_;
    WaitQueue* waiter_ = nullptr;
    bool done_ = false;
  };

  explicit Courier(Reactor& reactor);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

  // A `limit` of zero is for ever.
  Task<Status> Await(Errand& errand, Duration limit);

  // `work` returns a Result, and owns all that it uses.
  template <typename Work, typename Outcome = std::invoke_result_t<Work>>
  Task<Outcome> Run(Work work, Duration limit) {
    const auto job = std::make_shared<Job<Outcome>>(*this);
    const bool started = StartHelper([job, work = std::move(work)] {
      job->outcome = work();
      Errand::Finish(job);
    });
    if (!started) co_return Error(ErrorCode::kUnavailable, "too many calls are waiting for Ceph");
    ARK_CO_TRY(co_await Await(*job, limit));
    co_return std::move(*job->outcome);
  }

 private:
  template <typename Outcome>
  struct Job : Errand {
    using Errand::Errand;
    std::optional<Outcome> outcome;
  };

  Loop& loop_;
  Mailbox mailbox_;
  std::shared_ptr<Inbox> inbox_;
};

}  // namespace ark::ceph
