#pragma once

#include <cstddef>
#include <deque>

#include "base/result.h"
#include "base/task.h"

namespace ark {

// Runs tasks a bounded number at a time, and keeps the first error:
//
//   for (...) { if (!co_await window.Room()) break; window.Add(Work()); }
//   co_return co_await window.Finish();
//
// It waits for the rest after an error, since cancelling a write would not take it back.
class TaskWindow {
 public:
  explicit TaskWindow(std::size_t width) : width_(width) {}

  // False once a task has failed.
  Task<bool> Room() {
    while (tasks_.size() >= width_) co_await Retire();
    co_return outcome_.has_value();
  }
  void Add(Task<Status> task) { tasks_.push_back(std::move(task)); }
  Task<Status> Finish() {
    while (!tasks_.empty()) co_await Retire();
    co_return outcome_;
  }

 private:
  Task<> Retire() {
    const Task<Status> oldest = std::move(tasks_.front());
    tasks_.pop_front();
    Status status = co_await oldest;
    if (outcome_) outcome_ = std::move(status);
  }

  std::size_t width_;
  std::deque<Task<Status>> tasks_;
  Status outcome_;
};

}  // namespace ark
