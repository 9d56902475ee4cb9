#pragma once

#include <cstdint>

namespace ark {

// How often this thread has called operator new or aligned_alloc(), which are all that the engine
// and the recycler use. Linking heap.cc does the counting.
std::uint64_t HeapCalls();

}  // namespace ark
