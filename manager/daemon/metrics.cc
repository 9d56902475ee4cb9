#include "manager/daemon/metrics.h"

#include <algorithm>
#include <map>

#include "proto/cluster_map.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

// All four calls fit Prometheus's default scrape_timeout of 10 s.
constexpr Duration kCallLimit = 2s;

template <typename Request, typename Response>
Result<Response> Ask(RpcChannel& channel, Method<Request, Response> method) {
  Response response;
  ARK_TRY(channel.Call(method.path, Request(), response, kCallLimit));
  return response;
}

void ExportStatus(const v1::ClusterStatus& status, Scrape& scrape) {
  scrape.Gauge("ark_cluster_health", "0 for ok, 1 for degraded, 2 for unavailable.",
               static_cast<int>(status.health()));
  scrape.Gauge("ark_cluster_volumes", "Volumes that exist.", status.volumes());
  std::map<std::string, int> problems;
  for (const v1::ClusterProblem& problem : status.problems()) ++problems[problem.kind()];
  for (const auto& [kind, count] : problems) {
    scrape.Gauge("ark_cluster_problems", "What 'ark status' lists, by kind.", count,
                 {{"kind", kind}});
  }
  for (const v1::MemberStatus& member : status.members()) {
    const std::string& state = member.state();
    scrape.Gauge("ark_member_up", "1 if the manager can use this device, store or agent.",
                 state != "down" && state != "failed" && state != "out",
                 {{"role", member.role()}, {"member", member.name()}, {"host", member.host()}});
  }
  scrape.Gauge("ark_restores_stalled", "Restored volumes whose last attempt at filling failed.",
               std::ranges::count_if(status.restores(), [](const v1::RestoreReport& report) {
                 return !report.failure().empty();
               }));
}

void ExportRedundancy(const ClusterMap& map, const Pool& pool, const std::string& name,
                      Scrape& scrape) {
  std::vector<std::size_t> groups(pool.replicas + 1U);
  std::size_t least = pool.replicas;
  for (const Group& group : pool.groups) {
    const auto up = static_cast<std::size_t>(std::ranges::count_if(
        group.in_sync, [&map](ServerId server) { return map.FindServer(server)->up; }));
    // A group that is moving has more than it needs.
    ++groups[std::min<std::size_t>(up, pool.replicas)];
    least = std::min(least, up);
  }
  for (std::size_t copies = 0; copies < groups.size(); ++copies) {
    scrape.Gauge("ark_pool_groups", "Placement groups, by their current copies that are up.",
                 groups[copies], {{"pool", name}, {"copies", std::to_string(copies)}});
  }
  const MetricLabels labels{{"pool", name}};
  scrape.Gauge("ark_pool_copies", "The working copies of the group that has fewest.", least,
               labels);
  scrape.Gauge("ark_pool_replicas", "The copies that each group should have.", pool.replicas,
               labels);
  scrape.Gauge("ark_pool_write_quorum", "The copies that a group needs to serve guests.",
               pool.write_quorum(), labels);
}

void ExportTopology(const v1::Topology& topology, const ClusterMap& map, Scrape& scrape) {
  for (const v1::PoolInfo& info : topology.pools()) {
    const MetricLabels labels{{"pool", info.record().name()}};
    scrape.Gauge("ark_pool_stored_bytes", "Of one copy.", info.stored_bytes(), labels);
    scrape.Gauge("ark_pool_available_bytes",
                 "What guests can add before the fullest device is full.", info.available_bytes(),
                 labels);
    for (const Pool& pool : map.pools) {
      if (pool.id.value != info.record().id() || !pool.external.empty()) continue;
      ExportRedundancy(map, pool, info.record().name(), scrape);
    }
  }
  const v1::ScrubRecord& scrub = topology.scrub();
  scrape.Gauge("ark_scrub_lost_blocks", "Blocks of which the last scrub found no intact copy.",
               scrub.lost_blocks());
  scrape.Gauge("ark_scrub_finished_timestamp_seconds", "When the last scrub ended.",
               Duration(scrub.finished_ns()));
}

Status ExportCluster(RpcChannel& channel, Scrape& scrape) {
  ARK_ASSIGN(const v1::ClusterStatus status, Ask(channel, manager_rpc::kGetStatus));
  ARK_ASSIGN(const v1::Topology topology, Ask(channel, manager_rpc::kGetTopology));
  ARK_ASSIGN(const v1::Rebalance rebalance, Ask(channel, manager_rpc::kGetRebalance));
  ARK_ASSIGN(const v1::Catalog catalog, Ask(channel, manager_rpc::kGetCatalog));
  ARK_ASSIGN(const ClusterMap map, DecodeMap(catalog.map()));
  ExportStatus(status, scrape);
  ExportTopology(topology, map, scrape);
  scrape.Gauge("ark_repair_remaining_bytes", "Still to be copied by repair and rebalancing.",
               rebalance.bytes_left());
  return {};
}

}  // namespace

void CollectManager(const std::string& address, Scrape& scrape) {
  const bool leading = ExportCluster(*RpcChannel::To(address, Role::kManager), scrape).has_value();
  scrape.Gauge("ark_manager_leader", "1 if this manager leads, and answers.", leading);
}

}  // namespace ark
