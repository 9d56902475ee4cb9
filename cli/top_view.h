#pragma once

// What `ark top` makes of two readings of the agents' counters.

#include <optional>
#include <string>
#include <vector>

#include "base/text/json.h"
#include "proto/agent/history_control.h"
#include "proto/agent/meter.h"

namespace ark {

// One kind of request during one interval.
struct IoRates {
  double iops = 0;
  double bytes_per_second = 0;
  std::uint64_t errors = 0;
  // Nothing without requests. The quantiles are interpolated in their bucket, as Prometheus does.
  std::optional<Duration> mean{};
  std::optional<Duration> p50{};
  std::optional<Duration> p99{};
};

// A counter that has fallen belongs to a restarted agent, and is taken from zero.
IoRates RatesBetween(const IoCounts<std::uint64_t>& before, const IoCounts<std::uint64_t>& after,
                     Duration interval);

struct TopVolume {
  std::string name{};
  std::string agent{};
  bool attached = false;
  std::array<IoRates, kIoKinds> io{};
  std::uint64_t pending = 0;
  Duration longest_wait{};
  Protection protection = Protection::kOff;
  std::optional<Duration> point_age{};
};

// `key` is "iops", "bandwidth", "latency", "age" or "name". The busiest or worst come first.
void SortVolumes(std::vector<TopVolume>& volumes, std::string_view key);
Json VolumesAsJson(const std::vector<TopVolume>& volumes);
// At most `rows` of them, and then a line that counts the rest.
std::string VolumesAsText(const std::vector<TopVolume>& volumes, std::size_t rows);

}  // namespace ark
