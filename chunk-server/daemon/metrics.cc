#include "chunk-server/daemon/metrics.h"

namespace ark {

void ServerMetrics::Note(const ServerReport& report, const EngineCounts& counts, BootTime now) {
  const std::scoped_lock lock(mutex_);
  figures_ = {.report = {.server = report.server,
                         .capacity_bytes = report.capacity_bytes,
                         .used_bytes = report.used_bytes,
                         .stalled = report.stalled,
                         .mended_blocks = report.mended_blocks,
                         .lost_blocks = report.lost_blocks,
                         .repaired_bytes = report.repaired_bytes},
              .counts = counts,
              .unreachable = report.unreachable.size(),
              .groups = report.groups.size(),
              .failed = !report.failure.empty(),
              .taken = now};
}

void ServerMetrics::Collect(Scrape& scrape) {
  std::unique_lock lock(mutex_);
  const Figures figures = figures_;
  lock.unlock();
  if (figures.taken == BootTime()) return;
  const ServerReport& report = figures.report;
  const MetricLabels labels{{"server", std::to_string(report.server.value)}};
  const auto gauge = [&](const char* name, const char* help, auto value) {
    scrape.Gauge(name, help, value, labels);
  };
  const auto counter = [&](const char* name, const char* help, std::uint64_t value) {
    scrape.Counter(name, help, value, labels);
  };
  gauge("ark_chunk_report_age_seconds", "The age of these figures; it grows if the thread hangs.",
        SystemClock().Now() - figures.taken);
  gauge("ark_chunk_capacity_bytes", "What guests' data may fill.", report.capacity_bytes);
  gauge("ark_chunk_used_bytes", "What it does.", report.used_bytes);
  gauge("ark_chunk_device_failed", "1 if a write or flush has failed.", figures.failed);
  gauge("ark_chunk_device_stalled", "1 if the device has finished nothing for seconds.",
        report.stalled);
  gauge("ark_chunk_primary_groups", "Placement groups that it leads.", figures.groups);
  gauge("ark_chunk_unreachable_peers", "Servers that it cannot reach.", figures.unreachable);
  counter("ark_chunk_mended_blocks_total", "Rotten blocks that were mended from another replica.",
          report.mended_blocks);
  counter("ark_chunk_lost_blocks_total", "Block reads that found no intact copy.",
          report.lost_blocks);
  counter("ark_chunk_repair_bytes_total", "Bytes copied to other servers.", report.repaired_bytes);
  counter("ark_chunk_commits_total", "Batches of changes that were made durable.",
          figures.counts.batches);
  counter("ark_chunk_log_waits_total", "Times that a batch waited for room in the log.",
          figures.counts.log_waits);
  counter("ark_chunk_no_space_total", "Changes that were refused for want of space.",
          figures.counts.refusals);
}

}  // namespace ark
