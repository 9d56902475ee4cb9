#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>

namespace ark {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// A shared view of pooled memory. Copies are cheap and see the same bytes, so a buffer that has
// been handed to a disk or a stream must not be changed. The count is not atomic: all copies stay
// on one thread at a time.
class Buffer {
 public:
  Buffer() = default;
  // Uninitialised. Aligned for O_DIRECT when `size` is a block or more.
  static Buffer Allocate(std::size_t size);
  static Buffer Zeroed(std::size_t size);
  static Buffer CopyOf(Bytes bytes);

  Buffer(const Buffer& other) noexcept
      : owner_(other.owner_), data_(other.data_), size_(other.size_) {
    if (owner_ != nullptr) ++owner_->references;
  }
  Buffer(Buffer&& other) noexcept { Swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    Swap(other);
    return *this;
  }
  ~Buffer() {
    if (owner_ != nullptr && --owner_->references == 0) Release(owner_);
  }

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  MutableBytes bytes() const { return {data_, size_}; }
  Buffer Slice(std::size_t offset, std::size_t length) const;

  // The contents as an array of T. Bytes left over at the end are not part of it.
  template <typename T>
  std::span<T> As() const {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<T*>(data_), size_ / sizeof(T)};
  }

 private:
  struct Owner {
    std::size_t references;
    void* memory;
    std::size_t bytes;
  };
  static void Release(Owner* owner) noexcept;
  void Swap(Buffer& other) noexcept {
    std::swap(owner_, other.owner_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  Owner* owner_ = nullptr;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

template <typename T>
Bytes BytesOf(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would leak");
  return {reinterpret_cast<const std::byte*>(&value), sizeof(T)};
}

// Requires at least sizeof(T) bytes.
template <typename T>
T LoadAs(Bytes bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof(T));
  return value;
}

bool IsAllZero(Bytes bytes);

}  // namespace ark
