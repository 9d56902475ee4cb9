#pragma once

#include <fmt/core.h>

#include <string>

#include "base/buffer.h"

namespace ark {

inline std::string Hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", static_cast<int>(byte));
  return text;
}

}  // namespace ark
