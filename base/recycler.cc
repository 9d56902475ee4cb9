#include "base/recycler.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "base/result.h"
#include "base/units.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace ark {
namespace {

constexpr std::size_t kSmallestBytes = 64;
constexpr std::size_t kClasses = 64;
#ifdef __SANITIZE_ADDRESS__
// Recycling would hide a use after free.
constexpr std::size_t kIdleBytesMax = 0;
constexpr std::size_t kHugeBytesMin = SIZE_MAX;
#else
// Enough for a deep queue of large requests, and all that an idle thread keeps.
constexpr std::size_t kIdleBytesMax = 32 * kMiB;
// Pieces this large are cut from huge pages: a device takes one as a single segment, and the kernel
// pins and copies it with few page-table walks.
constexpr std::size_t kHugeBytesMin = 256 * kKiB;
#endif

constexpr std::size_t kHugePageBytes = 2 * kMiB;

struct Idle {
  Idle* next;
};

}  // namespace

// Trivially destructible, so that memory can still be returned while the thread is exiting.
struct RecyclerPool::Lists {
  std::array<Idle*, kClasses> heads;
  std::size_t idle_bytes;
  std::size_t idle_bytes_max = kIdleBytesMax;
  bool closed;
};

namespace {

using Lists = RecyclerPool::Lists;

struct ThreadState {
  Lists& lists() { return pool != nullptr ? *pool : own; }

  Lists* pool;
  Lists own;
};
constinit thread_local ThreadState state{};

void Release(void* memory, std::size_t rounded) {
  if (rounded >= kHugeBytesMin) {
    munmap(memory, rounded);
  } else {
    std::free(memory);
  }
}

void Close(Lists& lists) {
  lists.closed = true;
  for (std::size_t size_class = 0; size_class < kClasses; ++size_class) {
    Idle*& head = lists.heads[size_class];
    while (head != nullptr) Release(std::exchange(head, head->next), std::size_t{1} << size_class);
  }
}

struct Sweeper {
  Sweeper() = default;
  Sweeper(const Sweeper&) = delete;
  Sweeper& operator=(const Sweeper&) = delete;
  ~Sweeper() { Close(state.own); }
};

std::size_t ClassOf(std::size_t bytes) {
  return static_cast<std::size_t>(std::bit_width(std::max(bytes, kSmallestBytes) - 1));
}

void* TakeHuge(std::size_t rounded) {
  const std::size_t bytes = std::max(rounded, kHugePageBytes);
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ARK_CHECK(mapped != MAP_FAILED);
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t lead = RoundUp(address, kHugePageBytes) - address;
  std::byte* memory = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(memory + bytes, kHugePageBytes - lead);
  madvise(memory, bytes, MADV_HUGEPAGE);
  for (std::size_t at = rounded; at < bytes; at += rounded) ReturnMemory(memory + at, rounded);
  return memory;
}

}  // namespace

void LimitIdleMemory(std::size_t bytes) {
  if (kIdleBytesMax > 0) state.own.idle_bytes_max = bytes;
}

RecyclerPool::RecyclerPool() : lists_(std::make_unique<Lists>()) {}
RecyclerPool::~RecyclerPool() { Close(*lists_); }
RecyclerPool::Use::Use(RecyclerPool& pool) : outer_(std::exchange(state.pool, pool.lists_.get())) {}
RecyclerPool::Use::~Use() { state.pool = outer_; }

void* TakeMemory(std::size_t bytes) {
  Lists& lists = state.lists();
  const std::size_t size_class = ClassOf(bytes);
  const std::size_t rounded = std::size_t{1} << size_class;
  if (Idle*& head = lists.heads[size_class]; head != nullptr) {
    lists.idle_bytes -= rounded;
    return std::exchange(head, head->next);
  }
  if (rounded >= kHugeBytesMin) return TakeHuge(rounded);
  void* memory = std::aligned_alloc(rounded >= kBlockBytes ? kBlockBytes : kSmallestBytes, rounded);
  ARK_CHECK(memory != nullptr);
#ifdef __SANITIZE_ADDRESS__
  // Rounding would hide an overrun.
  ASAN_POISON_MEMORY_REGION(static_cast<std::byte*>(memory) + bytes, rounded - bytes);
#endif
  return memory;
}

void ReturnMemory(void* memory, std::size_t bytes) noexcept {
  Lists& lists = state.lists();
  const std::size_t size_class = ClassOf(bytes);
  const std::size_t rounded = std::size_t{1} << size_class;
  if (lists.closed || lists.idle_bytes + rounded > lists.idle_bytes_max) {
    Release(memory, rounded);
    return;
  }
  static thread_local const Sweeper sweeper;
  lists.idle_bytes += rounded;
  lists.heads[size_class] = new (memory) Idle{lists.heads[size_class]};
}

}  // namespace ark
