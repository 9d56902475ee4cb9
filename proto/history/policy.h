#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

inline constexpr std::string_view kDefaultPolicy = "continuous=12h,hourly=24,daily=3";
inline constexpr std::string_view kNoPolicy = "none";

// Keeps the last `count` multiples of `interval` that have left the continuous range.
struct RetentionTier {
  std::string name;
  Duration interval{};
  std::uint32_t count = 0;
};

struct RetentionPolicy {
  Duration continuous{};
  std::vector<RetentionTier> tiers{};  // By ascending interval.
  // Every point stays for at least this long. A store keeps the longest lock that it ever saw.
  Duration lock{};
};

// "continuous=12h,hourly=24,daily=3,10s=6,lock=7d", in any order. Empty text is the default.
Result<RetentionPolicy> ParsePolicy(std::string_view text);
std::string FormatPolicy(const RetentionPolicy& policy);

}  // namespace ark
