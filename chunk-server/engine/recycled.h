#pragma once

#include <deque>
#include <vector>

#include "base/recycler.h"

namespace ark::engine {

// For containers on the IO path, which must not reach the heap in steady state.
template <typename T>
struct Recycled {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  Recycled() = default;
  template <typename U>
  explicit Recycled(const Recycled<U>& /*other*/) {}

  // NOLINTBEGIN(readability-identifier-naming,bugprone-sizeof-expression)
  T* allocate(std::size_t count) { return static_cast<T*>(TakeMemory(count * sizeof(T))); }
  void deallocate(T* items, std::size_t count) {
    ReturnMemory(static_cast<void*>(items), count * sizeof(T));
  }
  // NOLINTEND(readability-identifier-naming,bugprone-sizeof-expression)
  friend bool operator==(Recycled, Recycled) = default;
};

template <typename T>
using Vector = std::vector<T, Recycled<T>>;
template <typename T>
using Deque = std::deque<T, Recycled<T>>;

}  // namespace ark::engine
