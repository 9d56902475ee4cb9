#pragma once

#include <future>
#include <memory>

#include "base/mailbox.h"
#include "base/task.h"

namespace ark {

template <typename T>
Task<> Fulfil(Task<T> task, std::shared_ptr<std::promise<T>> promise) {
  promise->set_value(co_await task);
}

// Blocks until the loop has run `action`, which returns a T or a Task<T>.
template <typename T, typename Action>
T OnLoop(Mailbox& mailbox, TaskScope& tasks, Action action) {
  const auto promise = std::make_shared<std::promise<T>>();
  std::future<T> future = promise->get_future();
  mailbox.Post([&tasks, action, promise] {
    if constexpr (std::is_same_v<decltype(action()), Task<T>>) {
      tasks.Spawn(Fulfil(action(), promise));
    } else {
      promise->set_value(action());
    }
  });
  return future.get();
}

}  // namespace ark
