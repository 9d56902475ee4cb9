#pragma once

#include <cstddef>
#include <memory>

namespace ark {

// Per-thread free lists that keep the allocator off the IO path. Memory of a block or more is
// aligned for O_DIRECT. It may be returned on any thread, with the size that it was taken with.
void* TakeMemory(std::size_t bytes);
void ReturnMemory(void* memory, std::size_t bytes) noexcept;
// Sets how much returned memory the calling thread keeps for TakeMemory() from now on.
void LimitIdleMemory(std::size_t bytes);

// Free lists for an object that moves between threads. With the threads' own, one that only takes
// would allocate every time, and one that only returns would free.
class RecyclerPool {
 public:
  struct Lists;

  // While it exists, its thread's TakeMemory() and ReturnMemory() use the pool, and no other's may.
  class Use {
   public:
    explicit Use(RecyclerPool& pool);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    Lists* outer_;
  };

  RecyclerPool();
  ~RecyclerPool();

 private:
  std::unique_ptr<Lists> lists_;
};

}  // namespace ark
