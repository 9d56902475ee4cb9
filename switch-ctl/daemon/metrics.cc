#include "switch-ctl/daemon/metrics.h"

#include <algorithm>

#include "switch-ctl/rules/check.h"

namespace ark::gray {
namespace {

void ExportSwitch(const SwitchState& state, Scrape& scrape) {
  scrape.Gauge("ark_switch_primary", "1 if this sidecar is the one that programs its switch.",
               state.report.primary());
  scrape.Gauge("ark_switch_ready", "1 if it is the primary, and the switch holds the rules.",
               state.report.ready());
  scrape.Counter("ark_switch_updates_total", "Entries inserted, modified or deleted.",
                 state.totals.updates());
  scrape.Counter("ark_switch_writes_total", "Calls that carried those.", state.totals.writes);
  scrape.Counter("ark_switch_drifted_total", "Entries that were found changed, and mended.",
                 state.totals.drifted);
  for (const TableUse& table : state.report.tables()) {
    const MetricLabels labels{{"table", table.name()}};
    scrape.Gauge("ark_switch_table_entries", "What the rules need now.", table.used(), labels);
    scrape.Gauge("ark_switch_table_capacity", "What the table holds.", table.size(), labels);
  }
}

void ExportBackend(const Service& service, const Backend& backend, const char* version,
                   const ServiceReport& report, const SwitchState* state, Scrape& scrape) {
  const MetricLabels labels{
      {"service", service.name()}, {"backend", backend.name()}, {"version", version}};
  const bool up = std::ranges::count(report.up(), backend.name()) > 0;
  if (up || std::ranges::count(report.down(), backend.name()) > 0) {
    scrape.Gauge("ark_gray_backend_up", "1 if it passes this sidecar's health check.", up, labels);
  }
  const auto& hops = service.rollout.hops();
  const auto hop = std::ranges::find(hops, backend.name(), &Rollout::Hop::backend);
  if (state == nullptr || !state->report.primary() || hop == hops.end()) return;
  const auto count = state->counters.next_hops.find(static_cast<NextHopId>(hop->id()));
  if (count == state->counters.next_hops.end()) return;
  scrape.Counter("ark_gray_backend_packets_total", "What the switch has sent it.",
                 count->second.packets, labels);
  scrape.Counter("ark_gray_backend_bytes_total", "The same, in bytes.", count->second.bytes,
                 labels);
}

void ExportService(const Service& service, const ServiceReport& report, const SwitchState* state,
                   Scrape& scrape) {
  const MetricLabels labels{{"service", service.name()}};
  scrape.Gauge("ark_gray_stage", "How many of the rollout's stages are in force.",
               service.stages_in_force(), labels);
  scrape.Gauge("ark_gray_rolled_back", "1 if the last rollout was rolled back.",
               service.rollout.phase() == Rollout::ROLLED_BACK, labels);
  if (ServesPackets(*service.rules) && report.generation() != 0) {
    scrape.Gauge("ark_gray_announced", "1 if this sidecar's bird announces the VIPs to a peer.",
                 report.announced(), labels);
  }
  for (const Backend& backend : service.rules->stable()) {
    ExportBackend(service, backend, "stable", report, state, scrape);
  }
  for (const Backend& backend : service.rules->gray()) {
    ExportBackend(service, backend, "gray", report, state, scrape);
  }
}

}  // namespace

void SidecarMetrics::Take(std::shared_ptr<const Situation> situation) {
  const std::lock_guard lock(mutex_);
  situation_ = std::move(situation);
}

void SidecarMetrics::Take(const SwitchState& state) {
  const std::lock_guard lock(mutex_);
  state_ = std::make_shared<const SwitchState>(state);
}

void SidecarMetrics::Collect(Scrape& scrape) const {
  std::unique_lock lock(mutex_);
  const auto situation = situation_;
  const auto state = state_;
  lock.unlock();
  const XdsServer::Counts xds = xds_.counts();
  scrape.Gauge("ark_xds_clients", "Streams that are open.", xds.clients);
  scrape.Counter("ark_xds_rejections_total", "Answers that a client refused.", xds.rejections);
  scrape.Gauge("ark_gray_following", "1 if the last attempt to read the rules in etcd succeeded.",
               situation != nullptr && situation->fresh);
  if (state != nullptr) ExportSwitch(*state, scrape);
  if (situation == nullptr) return;
  for (const auto& [name, service] : situation->view->services) {
    ExportService(service, ReportOn(&situation->own, name), state.get(), scrape);
  }
}

}  // namespace ark::gray
