#pragma once

// The figures of ark-switch; see docs/monitoring.md. Safe on any thread.

#include <memory>
#include <mutex>

#include "base/metrics/metrics.h"
#include "switch-ctl/daemon/situation.h"
#include "switch-ctl/xds/server.h"

namespace ark::gray {

class SidecarMetrics {
 public:
  explicit SidecarMetrics(const XdsServer& xds) : xds_(xds) {}

  void Take(std::shared_ptr<const Situation> situation);
  void Take(const SwitchState& state);

 private:
  void Collect(Scrape& scrape) const;

  const XdsServer& xds_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Situation> situation_;
  std::shared_ptr<const SwitchState> state_;
  MetricsSource source_{[this](Scrape& scrape) { Collect(scrape); }};
};

}  // namespace ark::gray
