#pragma once

#include <unistd.h>

#include <utility>

namespace ark {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int raw) : raw_(raw) {}
  Fd(Fd&& other) noexcept : raw_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept {
    const Fd old(std::exchange(raw_, other.Release()));
    return *this;
  }
  ~Fd() {
    if (raw_ >= 0) close(raw_);
  }

  int get() const { return raw_; }
  bool valid() const { return raw_ >= 0; }
  int Release() { return std::exchange(raw_, -1); }

 private:
  int raw_ = -1;
};

}  // namespace ark
