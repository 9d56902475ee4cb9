#include "agent/activity.h"

#include <limits>

namespace ark {
namespace {

using Seconds = std::chrono::duration<double>;

void ExportIo(const v1::agent::IoActivity& io, const MetricLabels& labels, Scrape& scrape) {
  std::array<Scrape::Bucket, kLatencyBuckets> buckets;
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    buckets[i] = {i < kLatencyBounds.size() ? Seconds(kLatencyBounds[i]).count()
                                            : std::numeric_limits<double>::infinity(),
                  io.requests(static_cast<int>(i))};
  }
  scrape.Histogram("ark_volume_latency_seconds", "How long requests took, measured in the client.",
                   buckets, static_cast<double>(io.microseconds()) / 1e6, labels);
  scrape.Counter("ark_volume_bytes_total", "Bytes of the requests that succeeded.", io.bytes(),
                 labels);
  scrape.Counter("ark_volume_errors_total", "Requests that failed.", io.failures(), labels);
}

void ExportHistory(const v1::agent::VolumeActivity& volume, Scrape& scrape) {
  const auto current = static_cast<Protection>(volume.protection());
  using enum Protection;
  for (const Protection state : {kCurrent, kCatchingUp, kStalled, kOff}) {
    scrape.Gauge("ark_volume_protection", "1 for the state that the volume's history is in.",
                 state == current,
                 {{"volume", volume.name()}, {"state", std::string(NameOf(state))}});
  }
  if (current == kOff) return;
  const MetricLabels labels{{"volume", volume.name()}};
  if (volume.has_point_age_ns()) {
    scrape.Gauge("ark_volume_newest_point_age_seconds",
                 "The age of the newest restorable point; 0 if a store has every change.",
                 Duration(volume.point_age_ns()), labels);
  }
  scrape.Gauge("ark_volume_history_copies", "Stores that are recording the volume without a gap.",
               volume.history_copies(), labels);
  scrape.Gauge("ark_volume_history_homes", "Stores that should be.", volume.history_homes(),
               labels);
}

}  // namespace

v1::agent::VolumeActivity ActivityOf(LocalVolume& volume, BootTime now) {
  const v1::VolumeRecord& record = volume.record();
  v1::agent::VolumeActivity activity;
  activity.set_id(record.id());
  activity.set_name(record.name());
  activity.set_attached(volume.connected());
  activity.set_limited(record.iops_limit() != 0 || record.bytes_per_second_limit() != 0);
  if (volume.meter().ever_followed()) {
    const MeterReader::Reading reading = volume.meter().Read(now);
    for (const auto& counts : reading.totals) {
      v1::agent::IoActivity& io = *activity.add_io();
      io.mutable_requests()->Add(counts.requests.begin(), counts.requests.end());
      io.set_microseconds(counts.microseconds);
      io.set_bytes(counts.bytes);
      io.set_failures(counts.failures);
    }
    activity.set_pending(reading.pending);
    activity.set_longest_wait_ns(reading.longest_wait.count());
  }
  const std::shared_ptr<Protector>& protector = volume.protector();
  activity.set_protection(
      static_cast<std::uint32_t>(protector ? protector->Report().state : Protection::kOff));
  if (!protector) return activity;
  const Protector::Coverage coverage = protector->Cover();
  if (coverage.point_age) activity.set_point_age_ns(coverage.point_age->count());
  activity.set_history_copies(coverage.copies);
  activity.set_history_homes(coverage.homes);
  return activity;
}

void ExportActivity(const v1::agent::Activity& activity, Scrape& scrape) {
  for (const auto& [place, bytes] : {std::pair("memory", activity.unsent_memory_bytes()),
                                     std::pair("spool", activity.unsent_spool_bytes())}) {
    scrape.Gauge("ark_agent_unsent_bytes", "History that some store has yet to take.", bytes,
                 {{"place", place}});
  }
  for (const v1::agent::VolumeActivity& volume : activity.volumes()) {
    const MetricLabels labels{{"volume", volume.name()}};
    scrape.Gauge("ark_volume_attached", "1 if its writer is connected to this agent.",
                 volume.attached(), labels);
    scrape.Gauge("ark_volume_limited", "1 if 'ark limit' holds it back.", volume.limited(), labels);
    ExportHistory(volume, scrape);
    if (volume.io().empty()) continue;
    scrape.Gauge("ark_volume_pending_requests", "Requests that have not finished.",
                 volume.pending(), labels);
    scrape.Gauge("ark_volume_longest_wait_seconds", "How long the oldest of them has waited.",
                 Duration(volume.longest_wait_ns()), labels);
    for (std::size_t kind = 0; kind < kIoKinds; ++kind) {
      ExportIo(volume.io(static_cast<int>(kind)),
               {{"volume", volume.name()}, {"op", kIoKindNames[kind]}}, scrape);
    }
  }
}

}  // namespace ark
