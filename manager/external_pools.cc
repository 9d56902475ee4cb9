#include "manager/external_pools.h"

namespace ark {

ExternalFacts SurveyExternal(const Leader& leader, PoolId pool) {
  ExternalFacts facts;
  for (const auto& [name, agent] : leader.agents()) {
    if (!agent.up || !agent.heartbeat) continue;
    for (const v1::ExternalPoolReport& report : agent.heartbeat->pools()) {
      if (report.pool() != pool.value) continue;
      if (report.failure().empty()) {
        if (++facts.reaching == 1 || report.degraded()) facts.report = report;
      } else {
        facts.cut_off.push_back(name);
        facts.failure = report.failure();
      }
      break;
    }
  }
  for (const auto& [id, volume] : leader.records().volumes) {
    if (PoolOf(VolumeId(id)) == pool && volume.removed_ns() != 0 && !volume.freed()) {
      ++facts.unfreed;
    }
  }
  return facts;
}

}  // namespace ark
