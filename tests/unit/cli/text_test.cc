#include <fmt/core.h>
#include <gtest/gtest.h>

#include <random>

#include "base/text/json.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "tests/support/results.h"

namespace ark {
namespace {

using std::chrono::hours;
using std::chrono::minutes;

// Friday 2026-12-25 14:03:07 in Berlin.
constexpr WallTime kInstant(1798203787s);

TimeContext Berlin() { return {.now = kInstant + hours(2), .zone = "Europe/Berlin"}; }

TEST(Sizes, AreBinaryAndExact) {
  const std::vector<std::pair<std::string, std::uint64_t>> cases{
      {"10G", 10 * kGiB},
      {"10GiB", 10 * kGiB},
      {"10 gib", 10 * kGiB},
      {"1.5T", 1536 * kGiB},
      {"512", 512},
      {"0.5k", 512},
      {"64T", 64 * kTiB},
      {"70368744177152", 64 * kTiB - 512},
      {"1.00048828125M", kMiB + 512}};
  for (const auto& [text, bytes] : cases)
    EXPECT_EQ(ParseVolumeSize(text).value_or(0), bytes) << text;
}

TEST(Sizes, ThatAVolumeCannotHaveAreRefusedAndNeverRounded) {
  for (const char* text :
       {"", "0", "-1G", "513", "0.1G", "1.0000001K", "65T", "70368744178176", "1X", "G", "1e3",
        "0x200", "1 G B", "18446744073709552128", "16384P", "nan"}) {
    EXPECT_TRUE(FailsWith(ParseVolumeSize(text), ErrorCode::kInvalid, Quote(text))) << text;
  }
}

TEST(Sizes, ArePrintedInTheLargestUnit) {
  EXPECT_EQ(FormatSize(512), "512 B");
  EXPECT_EQ(FormatSize(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(FormatSize(kGiB - 1), "1 GiB");
  EXPECT_EQ(ParseRate(FormatRate(50 * kMiB)).value_or(0), 50 * kMiB);
}

TEST(Durations, TakeUnitsWordsAndBareSeconds) {
  const std::vector<std::pair<std::string, Duration>> cases{{"90", 90s},
                                                            {"0.25", 250ms},
                                                            {"1h30m", minutes(90)},
                                                            {"1.5 hours", minutes(90)},
                                                            {"5 min", minutes(5)},
                                                            {"250ms", 250ms},
                                                            {"2d 1ns", hours(48) + Duration(1)}};
  for (const auto& [text, duration] : cases) {
    EXPECT_EQ(ParseDuration(text).value_or(0s), duration) << text;
    EXPECT_EQ(ParseDuration(FormatDuration(duration)).value_or(0s), duration) << text;
  }
  for (const char* text : {"", "-1", "1h30", "m", "5 months", "999999999999d"}) {
    EXPECT_TRUE(FailsWith(ParseDuration(text), ErrorCode::kInvalid)) << text;
  }
}

TEST(Times, AreReadAsLogsWriteThem) {
  for (const char* text : {"1798203787",
                           "@1798203787",
                           "1798203787000",
                           "1798203787000000000",
                           "2026-12-25T13:03:07Z",
                           "2026-12-25t14:03:07+01:00",
                           "2026-12-25T08:03:07-0500",
                           "2026-12-25 14:03:07",
                           "2026-12-25 13:03:07+00",
                           "2026/12/25 14:03:07",
                           "2026-12-25_14:03:07",
                           "14:03:07",
                           "13:03:07Z",
                           "2:03:07 pm",
                           "today 14:03:07",
                           "20261225T130307Z",
                           "20261225140307",
                           "Dec 25 14:03:07",
                           "Fri Dec 25 14:03:07 CET 2026",
                           "Fri Dec 25 01:03:07 PM UTC 2026",
                           "Fri, 25 Dec 2026 13:03:07 GMT",
                           "Fri 2026-12-25 14:03:07 CET",
                           "[25/Dec/2026:14:03:07 +0100]",
                           "2026-12-25 13:03:07 +0000 UTC",
                           "-2h",
                           "-7200s",
                           "2h ago",
                           "120 minutes ago",
                           "now-2h"}) {
    const Result<WallTime> time = ParseTime(text, Berlin());
    ASSERT_OK(time);
    EXPECT_EQ(*time, kInstant) << text;
  }
  EXPECT_EQ(*ParseTime("yesterday 14:03:07", Berlin()), kInstant - hours(24));
  EXPECT_EQ(*ParseTime("Dec 31 14:03:07", Berlin()), kInstant - hours(24 * 359));
}

TEST(Times, KeepEveryNanosecond) {
  for (const char* text :
       {"1798203787.123456789", "14:03:07.123456789", "2026-12-25 14:03:07,123456789",
        "2026-12-25T13:03:07.1234567891Z", "-7199.876543211s"}) {
    EXPECT_EQ(ParseTime(text, Berlin()).value_or(WallTime()), kInstant + Duration(123456789))
        << text;
  }
}

TEST(Times, ThatAreImpossibleOrAmbiguousAreRefused) {
  for (const char* text : {"",
                           "25:00:00",
                           "14:60",
                           "14:03:61",
                           "2026-02-30 01:00:00",
                           "2026-13-01",
                           "03/04/2026 14:03",
                           "Mon Dec 25 14:03:07 2026",
                           "14:03:07 EST",
                           "13:00 pm",
                           "5m",
                           "+5m",
                           "-",
                           "ago",
                           "14:03:07 14:03:08",
                           "99999999999",
                           "9999999999",
                           "3000-01-01",
                           "1969-01-01",
                           "-100000d",
                           "2026-12-25T",
                           "14:03:07+25:00"}) {
    EXPECT_TRUE(FailsWith(ParseTime(text, Berlin()), ErrorCode::kInvalid, Quote(text))) << text;
  }
}

TEST(Times, ThatDaylightSavingRepeatsOrSkipsAreRefusedWithBothReadings) {
  EXPECT_TRUE(FailsWith(ParseTime("2026-10-25 02:30:00", Berlin()), ErrorCode::kInvalid,
                        "2026-10-25T02:30:00+02:00 or 2026-10-25T02:30:00+01:00"));
  EXPECT_TRUE(FailsWith(ParseTime("2026-03-29 02:30:00", Berlin()), ErrorCode::kInvalid,
                        "2026-03-29T01:30:00+01:00 or 2026-03-29T03:30:00+02:00"));
  EXPECT_EQ(*ParseTime("2026-10-25 02:30:00 CET", Berlin()) -
                *ParseTime("2026-10-25 02:30:00 CEST", Berlin()),
            hours(1));
}

TEST(Times, ParseBackFromHowTheyArePrinted) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 2000; ++i) {
    const WallTime time(Duration(random() % 4'000'000'000'000'000'000));
    for (const char* zone : {"UTC", "America/St_Johns", "Africa/Monrovia"}) {
      ASSERT_EQ(ParseTime(FormatTime(time, zone), Berlin()).value_or(WallTime()), time);
    }
    ASSERT_EQ(ParseTime(FormatUnixSeconds(time), Berlin()).value_or(WallTime()), time);
    // As a script does that reads JSON and passes the number on.
    const WallTime coarse = std::chrono::floor<std::chrono::microseconds>(time);
    const std::string passed_on = fmt::format("{}", std::stod(Json(coarse).Dump()));
    ASSERT_EQ(ParseTime(passed_on, Berlin()).value_or(WallTime()), coarse);
  }
}

TEST(Names, FollowTheOneRule) {
  for (const std::string& name :
       {std::string("a"), std::string("0.A_b-c"), std::string(128, 'x')}) {
    EXPECT_OK(CheckName(name));
  }
  for (const char* name : {"", ".a", "-a", "_a", "a b", "a/b", "a@b", "é", "a\n"}) {
    EXPECT_TRUE(FailsWith(CheckName(name), ErrorCode::kInvalid)) << name;
  }
  EXPECT_TRUE(FailsWith(CheckName(std::string(129, 'x')), ErrorCode::kInvalid, "128"));
  EXPECT_TRUE(FailsWith(CheckSnapshotName("1a"), ErrorCode::kInvalid, "letter"));
  EXPECT_TRUE(FailsWith(CheckSnapshotName("latest"), ErrorCode::kInvalid, "newest"));
}

TEST(Points, TellSnapshotsFromTimes) {
  using enum PointName::Kind;
  const std::vector<std::pair<std::string, PointName>> cases{
      {"db", {"db", kLive}},
      {"db@latest", {"db", kLatest}},
      {"db@dec25", {"db", kSnapshot, "dec25"}},
      {"db@Dec 25 14:03:07", {"db", kTime, "", kInstant}},
      {"db@-2h", {"db", kTime, "", kInstant}}};
  for (const auto& [text, point] : cases) {
    EXPECT_EQ(ParsePoint(text, Berlin()).value_or(PointName()), point) << text;
    EXPECT_EQ(ParsePoint(FormatPoint(point), {}).value_or(PointName()), point) << text;
  }
  for (const char* text : {"db@", "@latest", "db@a@b", "db@1a"}) {
    EXPECT_TRUE(FailsWith(ParsePoint(text, Berlin()), ErrorCode::kInvalid)) << text;
  }
}

}  // namespace
}  // namespace ark
