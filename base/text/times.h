#pragma once

// Instants as people write them, exact to the nanosecond. Safe on any thread.

#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

// What "5m ago" and "14:03:07" are relative to.
struct TimeContext {
  WallTime now{};
  std::string zone{};  // Such as "Europe/Berlin". Empty for this process's own.

  // The system's clock, in this process's zone.
  static TimeContext Current() { return {.now = SystemClock().WallNow()}; }
};

// Takes Unix seconds, RFC 3339, a local date and time, a time of today, "-90s", "5m ago", "now" and
// the stamps of common logs (docs/commands.md lists them). Every failure is kInvalid, including a
// local time that daylight saving repeats or skips; that message gives both readings.
Result<WallTime> ParseTime(std::string_view text, const TimeContext& context);

// Both parse back to the same instant in any zone.
// RFC 3339, with only the digits needed: "2026-12-25T14:03:07.25+01:00".
std::string FormatTime(WallTime time, const std::string& zone = {});
// "1798192987.25".
std::string FormatUnixSeconds(WallTime time);

}  // namespace ark
