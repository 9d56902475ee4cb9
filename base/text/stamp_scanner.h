#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace ark {

// What a calendar stamp says, before any zone or "today" is applied. Ranges are not checked.
struct StampFields {
  std::optional<int> year{}, month{}, day{};
  std::optional<int> weekday{};   // Monday is 0.
  std::optional<int> days_ago{};  // From "today" or "yesterday".
  std::optional<int> hour{};      // Of 24.
  int minute = 0;
  int second = 0;
  Duration fraction{};
  std::optional<int> offset_seconds{};
  std::string zone_word{};  // In lower case: "utc", "cest".
};

// Nothing if the text is no such stamp, or could be read in two ways, like 03/04/2026.
std::optional<StampFields> ScanStamp(std::string_view text);

// The digits after a decimal point, as part of a second. Those past the ninth are dropped.
Duration FractionOfSecond(std::string_view digits);

}  // namespace ark
