#include "base/crc32c.h"

#include <isa-l/crc.h>

#include <algorithm>

#include "base/units.h"
#include "base/vector_state.h"

namespace ark {

std::uint32_t Crc32c(Bytes bytes, std::uint32_t so_far) {
  std::uint32_t state = ~so_far;
  while (!bytes.empty()) {
    // ISA-L takes an int length, and a pointer that it does not write through.
    const std::size_t step = std::min<std::size_t>(bytes.size(), kGiB);
    auto* data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
    state = crc32_iscsi(data, static_cast<int>(step), state);
    ClearVectorState();
    bytes = bytes.subspan(step);
  }
  return ~state;
}

}  // namespace ark
