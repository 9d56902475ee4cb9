#pragma once

// TOML files as people save them. toml++'s header is slow to compile: include this from .cc files.

#include <toml++/toml.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"

namespace ark {

// "PATH:LINE: MESSAGE", as kInvalid.
Error ErrorAt(const std::string& path, std::uint32_t line, std::string_view message);

// The bound is for a path that names a device by mistake. `kind` is such as "configuration".
Result<std::string> ReadTextFile(const std::string& path, std::size_t bytes_max,
                                 std::string_view kind);

Result<toml::table> ParseToml(std::string_view text, const std::string& path);

}  // namespace ark
