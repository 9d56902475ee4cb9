// What people type: points, times, sizes, durations, policies and lists of CPUs. Also the point
// descriptor. Whatever is accepted prints as something that reads back the same.

#include "base/cpus.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "proto/history/point.h"
#include "proto/history/policy.h"
#include "tests/fuzz/fuzzer.h"

namespace ark::fuzz {
namespace {

std::vector<Seed> Each(std::initializer_list<const char*> texts) {
  std::vector<Seed> seeds;
  for (const char* text : texts) seeds.push_back({text});
  return seeds;
}

void Points(Parts parts) {
  const WallTime now(1'798'000'000s);
  for (const char* zone : {"Europe/Berlin", "Australia/Lord_Howe"}) {
    const Result<PointName> point = ParsePoint(AsText(parts[0].bytes()), {now, zone});
    if (!point) continue;
    const TimeContext elsewhere{now + 3600s, "UTC"};
    ARK_CHECK(ParsePoint(FormatPoint(*point), elsewhere).value() == *point);
    if (point->kind != PointName::Kind::kTime) continue;
    ARK_CHECK(ParseTime(FormatTime(point->time, zone), elsewhere).value() == point->time);
  }
}

std::vector<Seed> PointSeeds() {
  return Each({"db", "db@latest", "db@before-upgrade", "db@-90s", "db@5m ago", "db@now",
               "db@14:03:07", "db@1798192987.25", "db@2026-12-25T14:03:07.25+01:00",
               "db@2026-10-25 02:30", "db@2026-03-29 02:30:00", "db@Dec 20 14:03:07",
               "db@[20/Dec/2026:14:03:07 +0000]", "db@Sun 2026-12-20 14:03:07 CET",
               "db@Sun, 20 Dec 2026 2:03:07 PM GMT", "db@yesterday 14:03"});
}

void Quantities(Parts parts) {
  const std::string_view text = AsText(parts[0].bytes());
  if (const auto size = ParseSize(text)) {
    ARK_CHECK(ParseSize(std::to_string(*size)).value() == *size && !FormatSize(*size).empty());
  }
  if (const auto size = ParseVolumeSize(text)) ARK_CHECK(CheckVolumeSize(*size).has_value());
  if (const auto rate = ParseRate(text)) ARK_CHECK(!FormatRate(*rate).empty());
  if (const auto duration = ParseDuration(text)) {
    ARK_CHECK(ParseDuration(FormatDuration(*duration)).value() == *duration);
    ARK_CHECK(!FormatRoughDuration(*duration).empty());
  }
  if (const auto cpus = ParseCpus(text)) ARK_CHECK(ParseCpus(FormatCpus(*cpus)).value() == *cpus);
  ARK_CHECK(Quote(text).find_first_of("\n\x1b") == std::string::npos);
}

std::vector<Seed> QuantitySeeds() {
  return Each({"10G", "1.5 TiB", "18446744073709551615", "100M/s", "1h30m", "5 minutes", "0.25s",
               "106751d23h47m16s", "2,4-7"});
}

void Policies(Parts parts) {
  const Result<RetentionPolicy> policy = ParsePolicy(AsText(parts[0].bytes()));
  if (!policy) return;
  const std::string text = FormatPolicy(*policy);
  ARK_CHECK(FormatPolicy(ParsePolicy(text).value()) == text);
}

std::vector<Seed> PolicySeeds() { return Each({"continuous=12h,hourly=24,10s=6,lock=7d"}); }

void Descriptors(Parts parts) {
  const Result<PointDescriptor> point = DecodePoint(parts[0].bytes());
  if (point) ARK_CHECK(DecodePoint(AsBytes(EncodePoint(*point))).value() == *point);
}

std::vector<Seed> DescriptorSeeds() {
  return {{EncodePoint({.name = "db", .size = kGiB, .lanes = {{{}, {"a:1", "b:2"}}}})}};
}

}  // namespace

std::vector<Target> Targets() {
  return {{Points, PointSeeds},
          {Quantities, QuantitySeeds},
          {Policies, PolicySeeds},
          {Descriptors, DescriptorSeeds}};
}

}  // namespace ark::fuzz
