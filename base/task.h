#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

#include "base/list.h"
#include "base/recycler.h"

namespace ark {
namespace task_internal {

struct Frame {
  // NOLINTNEXTLINE(misc-new-delete-overloads): frames are freed by the sized form.
  static void* operator new(std::size_t bytes) { return TakeMemory(bytes); }
  static void operator delete(void* frame, std::size_t bytes) { ReturnMemory(frame, bytes); }
  std::suspend_never initial_suspend() noexcept { return {}; }
  void unhandled_exception() noexcept { std::terminate(); }
};

template <typename T>
struct Outcome {
  void return_value(T result) { value.emplace(std::move(result)); }
  T Take() { return std::move(*value); }
  std::optional<T> value;
};

template <>
struct Outcome<void> {
  void return_void() {}
  void Take() {}
};

}  // namespace task_internal

// A coroutine on one thread's Loop.
//
// It starts when called and runs to its first wait, so calls take effect in the order they are
// made, and two tasks overlap if both are called before either is awaited. Destroying an unfinished
// task cancels it where it waits. Reference parameters must outlive it.
//
// gcc 12 miscompiles temporaries with destructors that are brace-initialised inside a co_await
// expression, and co_await inside ?: or &&. Give such values a name first.
template <typename T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : task_internal::Frame, task_internal::Outcome<T> {
    struct Finish : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().waiter;
      }
    };
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    Finish final_suspend() noexcept { return {}; }
    std::coroutine_handle<> waiter = std::noop_coroutine();
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    Task old(std::exchange(handle_, std::exchange(other.handle_, {})));
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool empty() const { return !handle_; }
  // False for an empty task, too.
  bool running() const { return handle_ && !handle_.done(); }
  // Requires a finished task. Call once.
  T Take() { return handle_.promise().Take(); }

  auto operator co_await() const noexcept { return Awaiter{handle_}; }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  struct Awaiter {
    bool await_ready() const noexcept { return handle.done(); }
    void await_suspend(std::coroutine_handle<> waiter) noexcept {
      handle.promise().waiter = waiter;
    }
    T await_resume() { return handle.promise().Take(); }
    Handle handle;
  };
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Owns tasks that nobody awaits, and cancels the unfinished ones when destroyed. Declare it after
// everything that they use. A task must not destroy its own scope.
class TaskScope {
 public:
  TaskScope() = default;
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;
  ~TaskScope() { CancelAll(); }

  void Spawn(Task<> task) {
    if (task.running()) Keep(*this, std::move(task));
  }
  void CancelAll() {
    while (!kept_.empty()) {
      std::coroutine_handle<Keeper::promise_type>::from_promise(kept_.back()).destroy();
    }
  }
  bool empty() const { return kept_.empty(); }

 private:
  struct Keeper {
    struct promise_type : task_internal::Frame, Linked {
      promise_type(TaskScope& scope, Task<>& /*task*/) { scope.kept_.push_back(*this); }
      Keeper get_return_object() { return {}; }
      std::suspend_never final_suspend() noexcept { return {}; }
      void return_void() {}
    };
  };
  static Keeper Keep(TaskScope& /*scope*/, Task<> task) { co_await task; }

  List<Keeper::promise_type> kept_;
};

}  // namespace ark
