#include "tests/unit/engine/heap.h"

#include <cstddef>

namespace {
thread_local std::uint64_t calls = 0;
}  // namespace

std::uint64_t ark::HeapCalls() { return calls; }

// The linker's --wrap sends calls here, and leaves a sanitizer's own allocator in place.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)
extern "C" {
void* __real__Znwm(std::size_t bytes);
void* __real__Znam(std::size_t bytes);
void* __real_aligned_alloc(std::size_t alignment, std::size_t bytes);

void* __wrap__Znwm(std::size_t bytes) {
  ++calls;
  return __real__Znwm(bytes);
}
void* __wrap__Znam(std::size_t bytes) {
  ++calls;
  return __real__Znam(bytes);
}
void* __wrap_aligned_alloc(std::size_t alignment, std::size_t bytes) {
  ++calls;
  return __real_aligned_alloc(alignment, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)
