#include "agent/external_pools.h"

#include <fmt/core.h>

#include "base/log.h"
#include "client/backends/backends.h"

namespace ark {
namespace {

constexpr Duration kInspectInterval = 5s;
constexpr Duration kRetryDelay = 1s;
constexpr Duration kRequestLimit = 10s;
constexpr std::size_t kTextBytesMax = 1000;

}  // namespace

void ExternalPools::Follow(const v1::Catalog& catalog) {
  const ClusterMap& map = host_.cluster->map();
  std::erase_if(pools_, [&](const auto& entry) { return map.FindPool(entry.first) == nullptr; });
  for (const Pool& pool : map.pools) {
    if (pool.external.empty()) continue;
    const auto [entry, added] = pools_.try_emplace(pool.id, host_.reactor);
    Watched& watched = entry->second;
    watched.removed.clear();
    if (!added) continue;
    watched.watching = Watch(pool.id, watched);
    watched.freeing = FreeAll(watched);
  }
  const auto& agents = catalog.live_agents();
  if (pools_.empty() || agents.empty()) return;
  for (const v1::VolumeRecord& volume : catalog.volumes()) {
    const auto pool = pools_.find(PoolOf(VolumeId(volume.id())));
    if (pool == pools_.end() || volume.removed_ns() == 0 || volume.freed() ||
        agents[static_cast<int>(volume.id() % agents.size())] != host_.name) {
      continue;
    }
    pool->second.removed.emplace(volume.id());
    pool->second.more.WakeAll();
  }
}

void ExternalPools::Report(v1::AgentHeartbeat& heartbeat) const {
  for (const auto& [id, watched] : pools_) {
    if (!watched.report) continue;
    v1::ExternalPoolReport& report = *heartbeat.add_pools() = *watched.report;
    if (watched.freeing_failure.empty() || watched.removed.empty()) continue;
    report.set_trouble(watched.freeing_failure.substr(0, kTextBytesMax));
    report.set_degraded(true);
  }
}

Task<> ExternalPools::Watch(PoolId pool, Watched& watched) {
  co_await host_.reactor.Yield();
  for (;;) {
    const std::unique_ptr<Backend> backend = BackendOf(host_.reactor, *host_.cluster, pool);
    const Result<PoolReport> found = co_await backend->Inspect(kRequestLimit);
    v1::ExternalPoolReport report;
    report.set_pool(pool.value);
    if (found) {
      report.set_trouble(found->trouble);
      report.set_degraded(found->degraded);
      report.set_stored_bytes(found->stored_bytes);
      report.set_available_bytes(found->available_bytes);
    } else {
      report.set_failure(found.error().message().substr(0, kTextBytesMax));
    }
    const bool news = !watched.report || watched.report->failure() != report.failure();
    if (news && !found) Log(LogLevel::kWarning, "pool {}: {}", pool.value, report.failure());
    watched.report = report;
    if (news) on_news_();
    co_await host_.reactor.Sleep(found ? kInspectInterval : kRetryDelay);
  }
}

Task<> ExternalPools::FreeAll(Watched& watched) {
  // In rotation, so that one that fails holds up no other.
  for (VolumeId volume;;) {
    while (watched.removed.empty()) co_await watched.more.Wait();
    const auto next = watched.removed.upper_bound(volume);
    volume = next != watched.removed.end() ? *next : *watched.removed.begin();
    const Status freed = co_await Free(volume);
    if (freed) {
      watched.removed.erase(volume);
      watched.freeing_failure.clear();
      continue;
    }
    const std::string failure =
        fmt::format("freeing volume {:016x}: {}", volume.value, freed.error().message());
    if (failure != watched.freeing_failure) Log(LogLevel::kWarning, "{}", failure);
    watched.freeing_failure = failure;
    co_await host_.reactor.Sleep(kRetryDelay);
  }
}

Task<Status> ExternalPools::Free(VolumeId volume) {
  const std::unique_ptr<Backend> backend = BackendOf(host_.reactor, *host_.cluster, PoolOf(volume));
  ARK_CO_TRY(co_await backend->Free(volume, kRequestLimit));
  v1::UpdateVolumesRequest request;
  v1::VolumeChange& change = *request.add_changes();
  change.set_id(volume.value);
  change.set_freed(true);
  ARK_CO_TRY(co_await host_.Call(manager_rpc::kUpdateVolumes, request));
  co_return Status();
}

}  // namespace ark
