#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/loop.h"
#include "base/mailbox.h"

namespace ark {

// Runs blocking calls for the coroutines of one loop, on threads that are started when needed. Each
// caller waits for its call, so the callers bound the queue.
class Workers {
 public:
  Workers(Loop& loop, Mailbox& mailbox, std::size_t threads_max)
      : loop_(loop), mailbox_(mailbox), threads_max_(threads_max) {}

  // The call may outlive a cancelled task, so it must own what it uses.
  template <typename Call>
  auto Run(Call call) {
    const auto pending = std::make_shared<Pending<decltype(call())>>(loop_);
    Queue([this, pending, call = std::move(call)] {
      pending->result.emplace(call());
      mailbox_.Post([pending] { pending->done.WakeAll(); });
    });
    return Await(pending);
  }

 private:
  template <typename T>
  struct Pending {
    explicit Pending(Loop& loop) : done(loop) {}
    WaitQueue done;
    std::optional<T> result;
  };

  template <typename T>
  static Task<T> Await(std::shared_ptr<Pending<T>> pending) {
    co_await pending->done.Wait();
    co_return std::move(*pending->result);
  }

  void Queue(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    if (idle_ < jobs_.size() && threads_.size() < threads_max_) {
      threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
    }
    queued_.notify_one();
  }

  void Work(const std::stop_token& stop) {
    for (;;) {
      std::unique_lock lock(mutex_);
      ++idle_;
      if (!queued_.wait(lock, stop, [this] { return !jobs_.empty(); })) return;
      --idle_;
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }

  Loop& loop_;
  Mailbox& mailbox_;
  std::size_t threads_max_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::function<void()>> jobs_;
  std::size_t idle_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace ark
