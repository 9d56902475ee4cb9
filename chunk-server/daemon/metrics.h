#pragma once

#include <mutex>

#include "base/metrics/metrics.h"
#include "chunk-server/engine/engine.h"
#include "proto/cluster_state.h"

namespace ark {

// One server's metrics, as of its last heartbeat: a scrape never disturbs the serving thread, and
// still answers when that is stuck.
class ServerMetrics {
 public:
  ServerMetrics() : source_([this](Scrape& scrape) { Collect(scrape); }) {}

  // On the serving thread.
  void Note(const ServerReport& report, const EngineCounts& counts, BootTime now);

 private:
  struct Figures {
    ServerReport report{};  // Without its lists.
    EngineCounts counts{};
    std::size_t unreachable = 0;
    std::size_t groups = 0;
    bool failed = false;
    BootTime taken{};
  };

  void Collect(Scrape& scrape);

  std::mutex mutex_;
  Figures figures_;
  MetricsSource source_;
};

}  // namespace ark
