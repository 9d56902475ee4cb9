#pragma once

namespace ark {

// Call after each ISA-L routine. They return with the upper halves of the vector registers in use,
// and on Intel cores the next SSE instruction then costs more than the checksum of a block.
inline void ClearVectorState() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx")) {
    asm volatile("vzeroupper");  // NOLINT(hicpp-no-assembler): the intrinsic needs -mavx.
  }
#endif
}

}  // namespace ark
