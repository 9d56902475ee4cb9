#pragma once

// Sizes, rates and durations as people write them. Parsing is exact: nothing passes through
// floating point. Every failure is kInvalid, and quotes the text.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

// "10G", "10GiB", "10 gib", "1.5T" or bytes. Units are binary. It must come to whole bytes.
Result<std::uint64_t> ParseSize(std::string_view text);
// A positive multiple of 512, up to 64 TiB.
Status CheckVolumeSize(std::uint64_t bytes);
Result<std::uint64_t> ParseVolumeSize(std::string_view text);
// Bytes per second: a size, with or without "/s".
Result<std::uint64_t> ParseRate(std::string_view text);
// "90s", "1.5h", "1h30m", "5 minutes", "250ms", "3d", or a bare number of seconds.
Result<Duration> ParseDuration(std::string_view text);

// Rounded for people: "512 B", "1.5 GiB".
std::string FormatSize(std::uint64_t bytes);
std::string FormatRate(std::uint64_t bytes_per_second);
// Exact, so it parses back: "12h", "1m30s", "250ms".
std::string FormatDuration(Duration duration);
// Rounded for people, to at most two units: "350ms", "4.2s", "3h12m".
std::string FormatRoughDuration(Duration duration);

// Untrusted text for a message: in single quotes, control characters escaped, and cut if long.
std::string Quote(std::string_view text);

}  // namespace ark
