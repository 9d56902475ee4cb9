#include "cli/recovery/dry_run.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "base/units.h"

namespace ark {
namespace {

// A modest disk.
constexpr std::uint64_t kUsualBytesPerSecond = 100 * kMiB;

}  // namespace

void ReportDryRun(const Invocation& call, DryRun run) {
  const std::uint64_t rate =
      run.bytes_per_second != 0 ? run.bytes_per_second : kUsualBytesPerSecond;
  const double seconds = static_cast<double>(run.data_bytes) / static_cast<double>(rate);
  run.json.Set("needed", run.data_bytes);
  run.json.Set("eta_seconds", seconds);
  const auto eta = std::chrono::duration_cast<Duration>(std::min(seconds, 1e9) * 1s);
  call.Report(run.json,
              fmt::format("Would {}: {}, which needs up to {} {}. At {} it would fill in {}.",
                          run.deed, FormatSize(run.size), FormatSize(run.data_bytes), run.place,
                          FormatRate(rate), FormatRoughDuration(eta)));
}

}  // namespace ark
