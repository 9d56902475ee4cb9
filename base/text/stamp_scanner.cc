#include "base/text/stamp_scanner.h"

#include <array>
#include <span>

#include "base/text/ascii.h"

namespace ark {
namespace {

constexpr std::array<std::string_view, 12> kMonths{"january",   "february", "march",    "april",
                                                   "may",       "june",     "july",     "august",
                                                   "september", "october",  "november", "december"};
constexpr std::array<std::string_view, 7> kWeekdays{"monday", "tuesday",  "wednesday", "thursday",
                                                    "friday", "saturday", "sunday"};

std::optional<int> FindByPrefix(std::span<const std::string_view> names, std::string_view word) {
  if (word.size() < 3) return std::nullopt;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i].starts_with(word)) return static_cast<int>(i);
  }
  return std::nullopt;
}

// Requires at most nine digits.
int Number(std::string_view digits) {
  int value = 0;
  for (const char c : digits) value = value * 10 + (c - '0');
  return value;
}

// A field that is given twice makes the stamp unreadable.
bool SetOnce(std::optional<int>& field, std::optional<int> value) {
  if (field || !value) return false;
  field = value;
  return true;
}

// Logs order the parts of a stamp in many ways, but each part has a shape of its own. So this takes
// whichever part comes next, rather than trying a list of formats.
class Scanner {
 public:
  explicit Scanner(std::string_view lowercase) : rest_(lowercase) {}

  std::optional<StampFields> Scan() {
    const auto is_filler = [](char c) {
      return IsSpace(c) || std::string_view(",_[]()\"").find(c) != std::string_view::npos;
    };
    for (TakeWhile(rest_, is_filler); !rest_.empty(); TakeWhile(rest_, is_filler)) {
      if (!Part()) return std::nullopt;
    }
    const bool dated = fields_.month.has_value();
    if (dated != fields_.day.has_value()) return std::nullopt;
    if (dated ? fields_.days_ago.has_value() : (fields_.year || fields_.weekday)) {
      return std::nullopt;
    }
    if (!fields_.hour && !fields_.year) return std::nullopt;
    return fields_;
  }

 private:
  bool Part() {
    if (IsLetter(rest_[0])) return Word(TakeWhile(rest_, IsLetter));
    if (IsDigit(rest_[0])) return Numeric(TakeWhile(rest_, IsDigit));
    if (TakePrefix(rest_, "+")) return Offset(1);
    return TakePrefix(rest_, "-") && Offset(-1);
  }

  bool Word(std::string_view word) {
    if (const auto month = FindByPrefix(kMonths, word)) return SetOnce(fields_.month, *month + 1);
    if (const auto day = FindByPrefix(kWeekdays, word)) return SetOnce(fields_.weekday, day);
    if (word == "today") return SetOnce(fields_.days_ago, 0);
    if (word == "yesterday") return SetOnce(fields_.days_ago, 1);
    if (word == "t" || word == "at") return !fields_.hour && !rest_.empty();
    if (word == "am" || word == "pm") {
      if (half_day_seen_ || !fields_.hour || *fields_.hour < 1 || *fields_.hour > 12) return false;
      half_day_seen_ = true;
      fields_.hour = *fields_.hour % 12 + (word == "pm" ? 12 : 0);
      return true;
    }
    constexpr std::size_t kZoneLettersMax = 5;
    if (!fields_.hour || !fields_.zone_word.empty() || word.size() > kZoneLettersMax) return false;
    fields_.zone_word = word;
    return true;
  }

  bool Numeric(std::string_view digits) {
    const char next = Peek(0);
    const bool separator = next == '-' || next == '/' || next == '.';
    if (digits.size() == 14) return CompactDate(digits) && CompactClock(digits.substr(8));
    if (digits.size() == 8 &&
        (TakePrefix(rest_, "t") || TakePrefix(rest_, "-") || TakePrefix(rest_, "_"))) {
      return CompactDate(digits) && CompactClock(TakeWhile(rest_, IsDigit));
    }
    if (digits.size() == 4) {
      return SetOnce(fields_.year, Number(digits)) && (!separator || MonthAndDay(next));
    }
    if (digits.size() > 2) return false;
    if (TakePrefix(rest_, ":")) return Clock(Number(digits));
    return SetOnce(fields_.day, Number(digits)) && (!separator || NamedMonthAndYear(next));
  }

  // "-12-25", after a year.
  bool MonthAndDay(char separator) {
    return Take(separator) && SetOnce(fields_.month, TakeNumber(1, 2)) && Take(separator) &&
           SetOnce(fields_.day, TakeNumber(1, 2));
  }

  // "/dec/2026:", after a day.
  bool NamedMonthAndYear(char separator) {
    Take(separator);
    const auto month = FindByPrefix(kMonths, TakeWhile(rest_, IsLetter));
    if (!month || !SetOnce(fields_.month, *month + 1) || !Take(separator)) return false;
    const bool has_year = SetOnce(fields_.year, TakeNumber(4, 4));
    Take(':');
    return has_year;
  }

  bool CompactDate(std::string_view digits) {
    return SetOnce(fields_.year, Number(digits.substr(0, 4))) &&
           SetOnce(fields_.month, Number(digits.substr(4, 2))) &&
           SetOnce(fields_.day, Number(digits.substr(6, 2)));
  }

  bool CompactClock(std::string_view digits) {
    if (digits.size() != 6) return false;
    fields_.minute = Number(digits.substr(2, 2));
    fields_.second = Number(digits.substr(4, 2));
    Fraction();
    return SetOnce(fields_.hour, Number(digits.substr(0, 2)));
  }

  // "03:07.25", after the hour and its colon.
  bool Clock(int hour) {
    const auto minute = TakeNumber(2, 2);
    if (!minute) return false;
    fields_.minute = *minute;
    if (Take(':')) {
      const auto second = TakeNumber(2, 2);
      if (!second) return false;
      fields_.second = *second;
      Fraction();
    }
    return SetOnce(fields_.hour, hour);
  }

  void Fraction() {
    if (IsDigit(Peek(1)) && (Take('.') || Take(','))) {
      fields_.fraction = FractionOfSecond(TakeWhile(rest_, IsDigit));
    }
  }

  // "01:00", "0100" or "01", after the sign.
  bool Offset(int sign) {
    const std::string_view digits = TakeWhile(rest_, IsDigit);
    if (!fields_.hour || digits.empty() || digits.size() == 3 || digits.size() > 4) return false;
    const int hours = Number(digits.substr(0, 2));
    std::optional<int> minutes = digits.size() == 4 ? Number(digits.substr(2)) : 0;
    if (digits.size() <= 2 && Take(':')) minutes = TakeNumber(2, 2);
    if (!minutes || hours > 23 || *minutes > 59) return false;
    return SetOnce(fields_.offset_seconds, sign * (hours * 60 + *minutes) * 60);
  }

  char Peek(std::size_t ahead) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  bool Take(char c) { return TakePrefix(rest_, std::string_view(&c, 1)); }
  std::optional<int> TakeNumber(std::size_t digits_min, std::size_t digits_max) {
    const std::string_view digits = TakeWhile(rest_, IsDigit);
    if (digits.size() < digits_min || digits.size() > digits_max) return std::nullopt;
    return Number(digits);
  }

  std::string_view rest_;
  StampFields fields_;
  bool half_day_seen_ = false;
};

}  // namespace

std::optional<StampFields> ScanStamp(std::string_view text) {
  const std::string lower = Lowercase(text);
  return Scanner(lower).Scan();
}

Duration FractionOfSecond(std::string_view digits) {
  std::string nine(digits);
  nine.resize(9, '0');
  return Duration(Number(nine));
}

}  // namespace ark
