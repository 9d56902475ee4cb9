#include "base/text/quantities.h"

#include <fmt/core.h>

#include <array>
#include <limits>
#include <optional>

#include "base/text/ascii.h"
#include "base/units.h"

namespace ark {
namespace {

using Wide = __uint128_t;
constexpr Wide kLargest = std::numeric_limits<std::int64_t>::max();

// digits / scale.
struct Decimal {
  Wide digits = 0;
  Wide scale = 1;
};

// Values too large for any use saturate, so that they are refused as such.
std::optional<Decimal> TakeDecimal(std::string_view& text) {
  constexpr std::size_t kFractionDigitsMax = 18;
  const std::string_view whole = TakeWhile(text, IsDigit);
  std::string_view fraction;
  if (TakePrefix(text, ".")) fraction = TakeWhile(text, IsDigit);
  if (whole.empty() && fraction.empty()) return std::nullopt;
  while (fraction.ends_with('0')) fraction.remove_suffix(1);
  if (fraction.size() > kFractionDigitsMax) return std::nullopt;

  Decimal number;
  for (const char c : whole) number.digits = std::min(number.digits * 10 + (c - '0'), kLargest + 1);
  for (const char c : fraction) {
    number.digits = number.digits * 10 + (c - '0');
    number.scale *= 10;
  }
  return number;
}

struct Product {
  Wide whole;
  bool exact;
};

Product Multiply(const Decimal& number, std::uint64_t unit) {
  const Wide part = number.digits % number.scale * unit;
  return {number.digits / number.scale * unit + part / number.scale, part % number.scale == 0};
}

std::optional<std::uint64_t> SizeUnit(std::string_view word) {
  if (word.empty() || word == "b" || word == "byte" || word == "bytes") return 1;
  const std::size_t power = std::string_view("kmgtpe").find(word[0]);
  const std::string_view rest = word.substr(1);
  if (power == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
    return std::nullopt;
  }
  return std::uint64_t{1} << (10 * (power + 1));
}

Error Invalid(std::string_view kind, std::string_view text, std::string_view reason) {
  return {ErrorCode::kInvalid, fmt::format("invalid {} {}: {}", kind, Quote(text), reason)};
}

std::optional<Product> ReadBytes(std::string_view text) {
  const auto number = TakeDecimal(text);
  const auto unit = SizeUnit(Lowercase(Trim(text)));
  if (!number || !unit) return std::nullopt;
  return Multiply(*number, *unit);
}

struct TimeUnit {
  std::string_view symbol;
  std::string_view abbreviation;
  std::string_view word;
  Duration length;
};

constexpr std::array<TimeUnit, 8> kTimeUnits{{
    {"w", "wk", "week", std::chrono::weeks(1)},
    {"d", "day", "day", std::chrono::days(1)},
    {"h", "hr", "hour", std::chrono::hours(1)},
    {"m", "min", "minute", std::chrono::minutes(1)},
    {"s", "sec", "second", 1s},
    {"ms", "msec", "millisecond", 1ms},
    {"us", "usec", "microsecond", 1us},
    {"ns", "nsec", "nanosecond", Duration(1)},
}};

std::optional<Duration> FindTimeUnit(std::string_view word) {
  const std::string_view singular = word.substr(0, word.size() - (word.ends_with('s') ? 1 : 0));
  for (const TimeUnit& unit : kTimeUnits) {
    if (word == unit.symbol || singular == unit.abbreviation || singular == unit.word) {
      return unit.length;
    }
  }
  return std::nullopt;
}

Duration RoundTo(Duration duration, Duration unit) {
  const Duration rest = duration % unit;
  const bool up = rest >= unit / 2 && duration < Duration::max() - unit;
  return duration - rest + (up ? unit : Duration{});
}

}  // namespace

Result<std::uint64_t> ParseSize(std::string_view text) {
  const auto bytes = ReadBytes(Trim(text));
  if (!bytes) return Invalid("size", text, "write it like 10G, 1.5T, 512MiB or a number of bytes");
  if (bytes->whole > kLargest) return Invalid("size", text, "it is too large");
  if (!bytes->exact) return Invalid("size", text, "it is not a whole number of bytes");
  return static_cast<std::uint64_t>(bytes->whole);
}

Status CheckVolumeSize(std::uint64_t bytes) {
  const auto refuse = [bytes](std::string_view reason) {
    return Error(ErrorCode::kInvalid, fmt::format("invalid size of {} bytes: {}", bytes, reason));
  };
  if (bytes == 0) return refuse("a volume holds at least 512 bytes");
  if (bytes > kVolumeBytesMax) return refuse("a volume holds at most 64 TiB");
  if (bytes % kSectorBytes != 0) {
    return refuse(fmt::format("use a multiple of 512, such as {}", RoundUp(bytes, kSectorBytes)));
  }
  return {};
}

Result<std::uint64_t> ParseVolumeSize(std::string_view text) {
  const auto bytes = ReadBytes(Trim(text));
  if (!bytes) return ParseSize(text);
  if (bytes->whole > kVolumeBytesMax) return Invalid("size", text, "a volume holds at most 64 TiB");
  const auto size = static_cast<std::uint64_t>(bytes->whole);
  if (!bytes->exact || size % kSectorBytes != 0) {
    return Invalid(
        "size", text,
        fmt::format("use a multiple of 512 bytes, such as {}", RoundUp(size + 1, kSectorBytes)));
  }
  if (size == 0) return Invalid("size", text, "a volume holds at least 512 bytes");
  return size;
}

Result<std::uint64_t> ParseRate(std::string_view text) {
  std::string_view size = Trim(text);
  if (size.ends_with("/s")) size.remove_suffix(2);
  const auto bytes = ReadBytes(size);
  if (!bytes || bytes->whole > kLargest) {
    return Invalid("rate", text, "write bytes per second, like 50M or 50MiB/s");
  }
  return static_cast<std::uint64_t>(bytes->whole);
}

Result<Duration> ParseDuration(std::string_view text) {
  const std::string lower = Lowercase(Trim(text));
  std::string_view rest = lower;
  Wide total = 0;
  bool first = true;
  while (first || !rest.empty()) {
    const auto number = TakeDecimal(rest);
    TakeWhile(rest, IsSpace);
    const std::string_view word = TakeWhile(rest, IsLetter);
    TakeWhile(rest, IsSpace);
    const auto unit = FindTimeUnit(first && word.empty() && rest.empty() ? "s" : word);
    if (!number || !unit) {
      return Invalid("duration", text, "write it like 90s, 5m, 1h30m, 3d or a number of seconds");
    }
    total += Multiply(*number, unit->count()).whole;
    if (total > kLargest) return Invalid("duration", text, "it is too long");
    first = false;
  }
  return Duration(static_cast<std::int64_t>(total));
}

std::string FormatSize(std::uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::string_view kPrefixes = "KMGTPE";
  double value = static_cast<double>(bytes) / kKiB;
  std::size_t power = 0;
  for (; value >= 1023.95; ++power) value /= kKiB;
  std::string digits = fmt::format("{:.1f}", value);
  if (digits.ends_with(".0")) digits.resize(digits.size() - 2);
  return fmt::format("{} {}iB", digits, kPrefixes[power]);
}

std::string FormatRate(std::uint64_t bytes_per_second) {
  return FormatSize(bytes_per_second) + "/s";
}

std::string FormatDuration(Duration duration) {
  if (duration == Duration{}) return "0s";
  std::string text = duration < Duration{} ? "-" : "";
  for (const TimeUnit& unit : kTimeUnits) {
    const std::int64_t count = duration / unit.length;
    if (count == 0 || unit.symbol == "w") continue;
    text += fmt::format("{}{}", std::abs(count), unit.symbol);
    duration %= unit.length;
  }
  return text;
}

std::string FormatRoughDuration(Duration duration) {
  using std::chrono::days, std::chrono::hours, std::chrono::minutes;
  if (duration < 1ms) return FormatDuration(RoundTo(duration, 1us));
  if (duration < 1s) return FormatDuration(RoundTo(duration, 1ms));
  if (duration < 10s)
    return fmt::format("{:.1f}s", std::chrono::duration<double>(duration).count());
  if (duration < hours(1)) return FormatDuration(RoundTo(duration, 1s));
  if (duration < days(1)) return FormatDuration(RoundTo(duration, minutes(1)));
  return FormatDuration(RoundTo(duration, hours(1)));
}

std::string Quote(std::string_view text) {
  constexpr std::size_t kShownBytesMax = 300;
  std::string quoted = "'";
  for (const char c : text.substr(0, kShownBytesMax)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || byte == 0x7f) {
      quoted += fmt::format("\\x{:02x}", byte);
    } else {
      quoted += c;
    }
  }
  return quoted + (text.size() > kShownBytesMax ? "...'" : "'");
}

}  // namespace ark
