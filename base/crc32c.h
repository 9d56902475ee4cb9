#pragma once

#include <cstdint>

#include "base/buffer.h"

namespace ark {

// The standard CRC32C ("123456789" gives 0xe3069283). Pass an earlier result to continue it.
std::uint32_t Crc32c(Bytes bytes, std::uint32_t so_far = 0);

}  // namespace ark
