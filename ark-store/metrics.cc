#include "ark-store/metrics.h"

#include <algorithm>
#include <limits>

#include "proto/history/messages.h"

namespace ark {
namespace {

// The lanes of one volume that this store has. Times are Unix nanoseconds.
struct Held {
  std::uint64_t bytes = 0;
  std::int64_t newest_point = std::numeric_limits<std::int64_t>::max();
  int gaps = 0;
  std::int64_t last_gap = 0;
};

void ExportSpace(const spb::QueryReply& reply, Scrape& scrape) {
  scrape.Gauge("ark_store_capacity_bytes", "What history may fill.", reply.capacity_bytes());
  scrape.Gauge("ark_store_used_bytes", "What it does.", reply.used_bytes());
  const auto room = static_cast<double>(reply.capacity_bytes() -
                                        std::min(reply.capacity_bytes(), reply.used_bytes()));
  const double growth = reply.growth_bytes_per_second();
  scrape.Gauge("ark_store_full_in_seconds",
               "At the last hour's rate of growth; infinite if there was none.",
               growth > 0 ? room / growth : std::numeric_limits<double>::infinity());
}

void ExportHistories(const spb::QueryReply& reply, Scrape& scrape) {
  const std::int64_t now = SystemClock().WallNow().time_since_epoch().count();
  std::map<std::string, Held> volumes;
  for (const spb::History& history : reply.histories()) {
    // Another volume may have a removed one's name.
    if (history.facts().removed() != 0 || history.facts().staged()) continue;
    Held& held = volumes[history.facts().name()];
    held.bytes += history.stored_bytes();
    held.newest_point = std::min(held.newest_point, history.position().time());
    // One break makes a gap in every lane.
    held.gaps = std::max(held.gaps, history.gaps_size());
    if (history.gaps().empty()) continue;
    held.last_gap =
        std::max(held.last_gap, history.position().in_gap() ? now : history.gaps().rbegin()->to());
  }
  for (const auto& [name, held] : volumes) {
    const MetricLabels labels{{"volume", name}};
    scrape.Gauge("ark_history_bytes", "What the volume's history takes here.", held.bytes, labels);
    scrape.Gauge("ark_history_newest_point_timestamp_seconds", "Its newest point here.",
                 Duration(held.newest_point), labels);
    scrape.Gauge("ark_history_gaps", "Its gaps that have not expired.", held.gaps, labels);
    scrape.Gauge("ark_history_last_gap_timestamp_seconds",
                 "When the newest of them ended: now if it is open, and 0 if there is none.",
                 Duration(held.last_gap), labels);
  }
}

}  // namespace

void CollectStore(Store& store, Scrape& scrape) {
  scrape.Gauge("ark_store_problems", "What 'ark status' lists for this store.",
               store.Health().problems.size());
  const Result<spb::QueryReply> reply = store.Query({});
  if (!reply) return;
  ExportSpace(*reply, scrape);
  ExportHistories(*reply, scrape);
}

}  // namespace ark
