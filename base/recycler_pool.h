#pragma once

#include <memory>

namespace ark {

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
