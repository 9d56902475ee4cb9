#include "base/text/times.h"

#include <cctz/civil_time.h>
#include <cctz/time_zone.h>
#include <fmt/core.h>

#include <charconv>
#include <cstdlib>
#include <vector>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "base/text/stamp_scanner.h"

namespace ark {
namespace {

using Second = cctz::time_point<cctz::seconds>;

// The years that a WallTime can hold after 1970.
constexpr int kYearMin = 1970;
constexpr int kYearMax = 2261;

Error Because(std::string reason) { return {ErrorCode::kInvalid, std::move(reason)}; }

Error OutOfRange() {
  return Because(fmt::format("give a time between the years {} and {}", kYearMin, kYearMax));
}

Result<cctz::time_zone> LoadZone(const std::string& name) {
  cctz::time_zone zone;
  if (!name.empty()) {
    if (cctz::load_time_zone(name, &zone)) return zone;
    return Because(fmt::format("the time zone {} is unknown", Quote(name)));
  }
  // cctz reads only zone files, and would take a rule such as TZ=JST-9 for UTC.
  const char* variable = secure_getenv("TZ");
  if (variable != nullptr && !cctz::load_time_zone(variable, &zone) &&
      cctz::load_time_zone("libc:localtime", &zone)) {
    return zone;
  }
  return cctz::local_time_zone();
}

std::string Format(WallTime time, const cctz::time_zone& zone) {
  // RFC 3339 cannot write the offsets of seconds that some zones once had.
  const int offset = zone.lookup(time).offset;
  if (offset == 0 || offset % 60 != 0) {
    return cctz::format("%Y-%m-%dT%H:%M:%E*SZ", time, cctz::utc_time_zone());
  }
  return cctz::format("%Y-%m-%dT%H:%M:%E*S%Ez", time, zone);
}

// Seconds; or milli-, micro- or nanoseconds, which have too many digits to be seconds.
std::optional<Result<WallTime>> ReadUnixTime(std::string_view text) {
  TakePrefix(text, "@");
  const std::string_view whole = TakeWhile(text, IsDigit);
  std::string fraction(TakePrefix(text, ".") ? TakeWhile(text, IsDigit) : "");
  // Fourteen digits are a date and a time.
  if (whole.empty() || !text.empty() || whole.size() == 14) return std::nullopt;

  constexpr std::size_t kSecondsDigits = 10;
  constexpr std::int64_t kSecondsMax = Duration::max() / 1s - 1;
  if (whole.size() > kSecondsDigits) {
    if (whole.size() != 13 && whole.size() != 16 && whole.size() != 19) return OutOfRange();
    fraction.insert(0, whole.substr(kSecondsDigits));
  }
  const std::string_view digits = whole.substr(0, kSecondsDigits);
  std::int64_t seconds = 0;
  std::from_chars(digits.begin(), digits.end(), seconds);
  if (seconds > kSecondsMax) return OutOfRange();
  return WallTime(std::chrono::seconds(seconds) + FractionOfSecond(fraction));
}

std::optional<Result<WallTime>> ReadRelativeTime(std::string_view text, WallTime now) {
  if (text == "now") return now;
  if (text.ends_with("ago")) {
    text.remove_suffix(3);
  } else if (!TakePrefix(text, "-") && !TakePrefix(text, "now-")) {
    return std::nullopt;
  }
  const auto age = ParseDuration(text);
  if (!age) return std::nullopt;
  if (*age > now.time_since_epoch()) return OutOfRange();
  return now - *age;
}

Result<cctz::civil_day> ResolveDay(const StampFields& fields, cctz::civil_day today) {
  if (!fields.month || !fields.day) return today - fields.days_ago.value_or(0);
  // A stamp without a year, as syslog writes it, is from the twelve months that end tomorrow.
  cctz::year_t year = fields.year ? *fields.year : today.year();
  if (!fields.year && cctz::civil_day(year, *fields.month, *fields.day) > today + 1) --year;
  const cctz::civil_day day(year, *fields.month, *fields.day);
  if (day.month() != *fields.month || day.day() != *fields.day) {
    return Because("the calendar has no such day");
  }
  if (fields.weekday && *fields.weekday != static_cast<int>(cctz::get_weekday(day))) {
    return Because("the weekday does not match the date");
  }
  return day;
}

// `fields.zone_word` may tell the two passes through a repeated hour apart.
Result<WallTime> ResolveLocal(cctz::civil_second civil, const StampFields& fields,
                              const cctz::time_zone& zone) {
  const cctz::time_zone::civil_lookup found = zone.lookup(civil);
  std::vector<Second> readings{found.pre};
  if (found.post != found.pre) readings.push_back(found.post);
  // For a zone given by a rule, cctz offers a summer and a winter reading of every time.
  const auto unreal = [&](Second reading) { return zone.lookup(reading).cs != civil; };
  const bool skipped = std::ranges::all_of(readings, unreal);
  if (!skipped) std::erase_if(readings, unreal);
  if (!fields.zone_word.empty() && !skipped) {
    std::erase_if(readings, [&](Second reading) {
      return Lowercase(zone.lookup(reading).abbr) != fields.zone_word;
    });
  }
  if (readings.empty()) {
    return Because(
        fmt::format("{} is not this machine's time zone on that day; give the offset, like +01:00",
                    Quote(fields.zone_word)));
  }
  if (readings.size() == 1) return readings[0] + fields.fraction;
  std::ranges::sort(readings);
  return Because(fmt::format(
      "{}; say {} or {}",
      skipped ? "daylight saving skipped that local time, so it is ambiguous"
              : "daylight saving made that local time occur twice, so it is ambiguous",
      Format(readings[0] + fields.fraction, zone), Format(readings[1] + fields.fraction, zone)));
}

Result<WallTime> ResolveStamp(StampFields fields, const TimeContext& context) {
  ARK_ASSIGN(cctz::time_zone zone, LoadZone(context.zone));
  const std::string& word = fields.zone_word;
  if (fields.offset_seconds || word == "z" || word == "utc" || word == "gmt" || word == "ut") {
    zone = cctz::fixed_time_zone(cctz::seconds(fields.offset_seconds.value_or(0)));
    fields.zone_word.clear();
  }
  const int hour = fields.hour.value_or(0);
  if (hour > 23 || fields.minute > 59 || fields.second > 59) {
    return Because("a day has no such time");
  }
  ARK_ASSIGN(const cctz::civil_day day,
             ResolveDay(fields, cctz::civil_day(cctz::convert(context.now, zone))));
  if (day.year() < kYearMin || day.year() > kYearMax) return OutOfRange();
  const cctz::civil_second civil(day.year(), day.month(), day.day(), hour, fields.minute,
                                 fields.second);
  ARK_ASSIGN(const WallTime time, ResolveLocal(civil, fields, zone));
  if (time < WallTime{}) return OutOfRange();
  return time;
}

Result<WallTime> Resolve(std::string_view text, const TimeContext& context) {
  if (auto time = ReadUnixTime(text)) return *time;
  if (auto time = ReadRelativeTime(text, context.now)) return *time;
  if (auto fields = ScanStamp(text)) return ResolveStamp(std::move(*fields), context);
  return Because(
      "write it like '2026-12-25 14:03:07', 14:03:07, 2026-12-25T14:03:07Z, -90s, '5m ago' or "
      "Unix seconds");
}

}  // namespace

Result<WallTime> ParseTime(std::string_view text, const TimeContext& context) {
  auto time = Resolve(Lowercase(Trim(text)), context);
  if (!time) return time.error().While("invalid time " + Quote(text));
  return time;
}

std::string FormatTime(WallTime time, const std::string& zone) {
  return Format(time, LoadZone(zone).value_or(cctz::utc_time_zone()));
}

std::string FormatUnixSeconds(WallTime time) {
  const Duration since = time.time_since_epoch();
  std::string text = fmt::format("{}{}.{:09}", since < Duration{} ? "-" : "", std::abs(since / 1s),
                                 std::abs((since % 1s).count()));
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

}  // namespace ark
