#include "chunk-server/replication/reclaimer.h"

#include <algorithm>

#include "base/task_window.h"

namespace ark {
namespace {
constexpr std::size_t kBatchShards = 256;
}  // namespace

void Reclaimer::Reconsider() {
  if (!busy()) work_ = Run();
}

Task<> Reclaimer::Run() {
  // Each batch is chosen and removed under one state, so a group that comes back loses no more.
  for (auto batch = NextBatch(); !batch.empty(); batch = NextBatch()) {
    TaskWindow window(kBatchShards);
    for (const ShardInfo& shard : batch) window.Add(context_.local.Remove(shard.key));
    if (const Status removed = co_await window.Finish(); !removed) co_return;
    context_.on_news();
  }
}

std::vector<ShardInfo> Reclaimer::NextBatch() {
  const Engine& index = context_.local.index();
  const ClusterState& state = *context_.state;
  for (auto first = index.ListByKey({}, 1); !first.empty();
       first = index.ListByKey({first[0].key.volume.Next()}, 1)) {
    const VolumeId volume = first[0].key.volume;
    if (!state.IsDeleted(volume)) continue;
    std::vector<ShardInfo> batch = index.ListByKey({volume}, kBatchShards);
    std::erase_if(batch, [&](const ShardInfo& shard) { return shard.key.volume != volume; });
    return batch;
  }

  const bool full = context_.local.free_bytes() == 0;
  if (map_without_strays_ == state.map->version && !full) return {};
  for (const Pool& pool : state.map->pools) {
    for (std::uint32_t number = 0; number < pool.groups.size(); ++number) {
      const Group& group = pool.groups[number];
      const ServerId self = context_.self.server;
      if (group.HasMember(self) || group.in_sync.size() < pool.write_quorum()) continue;
      // A stale copy saves copying later, but not at the price of the room to rejoin at all.
      const bool useful =
          group.in_sync.size() < pool.replicas || std::ranges::count(group.target, self) > 0;
      if (useful && !full) continue;
      auto batch = index.ListByHash(pool.id, pool.HashesOf(number), {}, kBatchShards);
      if (!batch.empty()) return batch;
    }
  }
  map_without_strays_ = state.map->version;
  return {};
}

}  // namespace ark
