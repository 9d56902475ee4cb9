#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

namespace ark {

// A bounded queue from one thread to one other, without locks. Each side owns the items of the span
// that it was given until it passes them on. Neither side is ever woken by the ring itself.
template <typename T, std::size_t kCapacity>
class SpscRing {
 public:
  // For the producer: contiguous room. If there is none, a later Consume() returns true.
  std::span<T> Room() {
    const std::uint64_t head = head_.load(std::memory_order_relaxed);
    if (head - consumed() == kCapacity) {
      // Whichever exchange comes second sees what the other side did before its own.
      producer_waits_.exchange(true, std::memory_order_acq_rel);
    }
    return SpanAt(head, kCapacity - (head - consumed()));
  }
  void Produce(std::size_t count) { head_.fetch_add(count, std::memory_order_release); }
  std::uint64_t consumed() const { return tail_.load(std::memory_order_acquire); }

  // For the consumer: the oldest items, as far as they are contiguous.
  std::span<T> Filled() {
    const std::uint64_t tail = tail_.load(std::memory_order_relaxed);
    return SpanAt(tail, head_.load(std::memory_order_acquire) - tail);
  }
  // Returns whether the producer must be woken.
  [[nodiscard]] bool Consume(std::size_t count) {
    tail_.fetch_add(count, std::memory_order_release);
    return producer_waits_.exchange(false, std::memory_order_acq_rel);
  }

 private:
  std::span<T> SpanAt(std::uint64_t position, std::uint64_t count) const {
    const std::size_t first = position % kCapacity;
    return {items_.get() + first, std::min<std::size_t>(count, kCapacity - first)};
  }

  // Not cleared, so that a connection that is hardly used costs few pages.
  const std::unique_ptr<T[]> items_ = std::make_unique_for_overwrite<T[]>(kCapacity);
  alignas(64) std::atomic<std::uint64_t> head_ = 0;
  alignas(64) std::atomic<std::uint64_t> tail_ = 0;
  std::atomic<bool> producer_waits_ = false;
};

}  // namespace ark
