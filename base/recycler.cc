#include "base/recycler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "base/recycler_limit.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr std::size_t kSmallestBytes = 64;
constexpr std::size_t kClasses = 64;
#ifdef __SANITIZE_ADDRESS__
// Recycling would hide a use after free.
constexpr std::size_t kIdleBytesMax = 0;
#else
// Enough for a deep queue of large requests, and all that an idle thread keeps.
constexpr std::size_t kIdleBytesMax = 32 * kMiB;
#endif

struct Idle {
  Idle* next;
};

// Trivially destructible, so that memory can still be returned while the thread is exiting.
struct Lists {
  std::array<Idle*, kClasses> heads;
  std::size_t idle_bytes;
  std::size_t idle_bytes_max = kIdleBytesMax;
  bool closed;
};
constinit thread_local Lists lists{};

struct Sweeper {
  Sweeper() = default;
  Sweeper(const Sweeper&) = delete;
  Sweeper& operator=(const Sweeper&) = delete;
  ~Sweeper() {
    lists.closed = true;
    for (Idle*& head : lists.heads) {
      while (head != nullptr) std::free(std::exchange(head, head->next));
    }
  }
};

std::size_t ClassOf(std::size_t bytes) {
  return static_cast<std::size_t>(std::bit_width(std::max(bytes, kSmallestBytes) - 1));
}

}  // namespace

void LimitIdleMemory(std::size_t bytes) {
  if (kIdleBytesMax > 0) lists.idle_bytes_max = bytes;
}

void* TakeMemory(std::size_t bytes) {
  const std::size_t size_class = ClassOf(bytes);
  const std::size_t rounded = std::size_t{1} << size_class;
  if (Idle*& head = lists.heads[size_class]; head != nullptr) {
    lists.idle_bytes -= rounded;
    return std::exchange(head, head->next);
  }
  void* memory = std::aligned_alloc(rounded >= kBlockBytes ? kBlockBytes : kSmallestBytes, rounded);
  ARK_CHECK(memory != nullptr);
  return memory;
}

void ReturnMemory(void* memory, std::size_t bytes) noexcept {
  const std::size_t size_class = ClassOf(bytes);
  const std::size_t rounded = std::size_t{1} << size_class;
  if (lists.closed || lists.idle_bytes + rounded > lists.idle_bytes_max) {
    std::free(memory);
    return;
  }
  static thread_local const Sweeper sweeper;
  lists.idle_bytes += rounded;
  lists.heads[size_class] = new (memory) Idle{lists.heads[size_class]};
}

}  // namespace ark
