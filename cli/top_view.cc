#include "cli/top_view.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "base/text/quantities.h"
#include "cli/terminal.h"

namespace ark {
namespace {

using Seconds = std::chrono::duration<double>;
using Buckets = std::array<std::uint64_t, kLatencyBuckets>;

// A writer may report any sum at all.
constexpr double kMeanMicrosecondsMax = 1e15;

Duration Quantile(const Buckets& buckets, double rank) {
  Duration lower{};
  for (std::size_t i = 0; i < kLatencyBounds.size(); ++i) {
    const auto count = static_cast<double>(buckets[i]);
    if (count > 0 && rank <= count) {
      return lower + std::chrono::round<Duration>((kLatencyBounds[i] - lower) * (rank / count));
    }
    rank -= count;
    lower = kLatencyBounds[i];
  }
  return lower;
}

double Weight(const TopVolume& volume, std::string_view key) {
  if (key == "age") {
    if (volume.protection == Protection::kOff) return -1;
    return Seconds(volume.point_age.value_or(Duration::max())).count();
  }
  double weight = key == "latency" ? Seconds(volume.longest_wait).count() : 0;
  for (const IoRates& rates : volume.io) {
    if (key == "iops") weight += rates.iops;
    if (key == "bandwidth") weight += rates.bytes_per_second;
    if (key == "latency") {
      weight = std::max(weight, Seconds(rates.p99.value_or(Duration())).count());
    }
  }
  return weight;
}

std::string Brief(std::optional<Duration> duration) {
  return duration ? FormatRoughDuration(*duration) : "-";
}

}  // namespace

IoRates RatesBetween(const IoCounts<std::uint64_t>& before, const IoCounts<std::uint64_t>& after,
                     Duration interval) {
  if (!std::ranges::equal(before.requests, after.requests, std::less_equal()) ||
      after.microseconds < before.microseconds || after.bytes < before.bytes ||
      after.failures < before.failures) {
    return RatesBetween({}, after, interval);
  }
  Buckets buckets{};
  std::ranges::transform(after.requests, before.requests, buckets.begin(), std::minus());
  const double requests = std::accumulate(buckets.begin(), buckets.end(), 0.0);
  const double seconds = Seconds(std::max<Duration>(interval, 1ms)).count();
  IoRates rates{.iops = requests / seconds,
                .bytes_per_second = static_cast<double>(after.bytes - before.bytes) / seconds,
                .errors = after.failures - before.failures};
  if (requests == 0) return rates;
  const double mean = static_cast<double>(after.microseconds - before.microseconds) / requests;
  rates.mean = std::chrono::round<Duration>(1us * std::min(mean, kMeanMicrosecondsMax));
  rates.p50 = Quantile(buckets, 0.5 * requests);
  rates.p99 = Quantile(buckets, 0.99 * requests);
  return rates;
}

void SortVolumes(std::vector<TopVolume>& volumes, std::string_view key) {
  std::ranges::sort(volumes, {}, [key](const TopVolume& volume) {
    return std::pair(-Weight(volume, key), std::string_view(volume.name));
  });
}

Json VolumesAsJson(const std::vector<TopVolume>& volumes) {
  Json list = Json::Array();
  for (const TopVolume& volume : volumes) {
    Json entry = Json::Object({{"name", volume.name},
                               {"agent", volume.agent},
                               {"attached", volume.attached},
                               {"pending", volume.pending},
                               {"longest_wait_seconds", volume.longest_wait},
                               {"protection", NameOf(volume.protection)},
                               {"point_age_seconds", volume.point_age}});
    for (std::size_t kind = 0; kind < kIoKinds; ++kind) {
      const IoRates& rates = volume.io[kind];
      entry.Set(kIoKindNames[kind], Json::Object({{"iops", rates.iops},
                                                  {"bytes_per_second", rates.bytes_per_second},
                                                  {"errors", rates.errors},
                                                  {"mean_seconds", rates.mean},
                                                  {"p50_seconds", rates.p50},
                                                  {"p99_seconds", rates.p99}}));
    }
    list.Push(entry);
  }
  return list;
}

std::string VolumesAsText(const std::vector<TopVolume>& volumes, std::size_t rows) {
  Table table{{"VOLUME", "HOST", "READS/S", "READ", "P99", "WRITES/S", "WRITTEN", "P99", "ERRORS",
               "WAITING", "HISTORY", "AGE"}};
  const std::size_t shown = std::min(rows, volumes.size());
  for (const TopVolume& volume : std::span(volumes).first(shown)) {
    auto& row = table.emplace_back();
    row = {volume.name, volume.attached ? volume.agent : "-"};
    for (const IoKind kind : {IoKind::kRead, IoKind::kWrite}) {
      const IoRates& rates = volume.io[static_cast<std::size_t>(kind)];
      row.push_back(fmt::format("{:.0f}", rates.iops));
      row.push_back(FormatRate(static_cast<std::uint64_t>(std::min(rates.bytes_per_second, 1e18))));
      row.push_back(Brief(rates.p99));
    }
    std::uint64_t errors = 0;
    for (const IoRates& rates : volume.io) errors += rates.errors;
    row.push_back(std::to_string(errors));
    row.push_back(volume.pending == 0 ? "-" : Brief(volume.longest_wait));
    row.emplace_back(NameOf(volume.protection));
    row.push_back(Brief(volume.point_age));
  }
  std::string text = FormatTable(table);
  if (shown < volumes.size()) text += fmt::format("and {} more\n", volumes.size() - shown);
  return text;
}

}  // namespace ark
