#pragma once

#include <cstddef>

namespace ark {

// Per-thread free lists that keep the allocator off the IO path. Memory of a block or more is
// aligned for O_DIRECT. It may be returned on any thread, with the size that it was taken with.
void* TakeMemory(std::size_t bytes);
void ReturnMemory(void* memory, std::size_t bytes) noexcept;

}  // namespace ark
