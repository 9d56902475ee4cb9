#include "chunk-server/replication/promises.h"

#include <algorithm>

#include "proto/read_lease.h"

namespace ark {
namespace {

Task<> SleepUntil(Loop& loop, BootTime end) {
  if (end > loop.Now()) co_await loop.Sleep(end - loop.Now());
}

}  // namespace

Promises::Promises(Loop& loop) : loop_(loop), forgotten_until_(loop.Now() + kReadLeasePromise) {}

void Promises::Grant(const ClusterMap& map, GroupKey group) {
  const BootTime now = loop_.Now();
  std::erase_if(until_, [now](const auto& promise) { return promise.second <= now; });
  const HashRange hashes = map.FindPool(group.pool)->HashesOf(group.index);
  until_[{group.pool, map.FindGroup(group)->in_sync.front(), hashes.first, hashes.last}] =
      now + kReadLeasePromise;
}

Task<> Promises::OutlastForgotten() const { return SleepUntil(loop_, forgotten_until_); }

Task<> Promises::Outlast(const ClusterMap& map, GroupKey group) const {
  const HashRange hashes = map.FindPool(group.pool)->HashesOf(group.index);
  const ServerId primary = map.FindGroup(group)->in_sync.front();
  BootTime end = forgotten_until_;
  for (const auto& [lease, until] : until_) {
    const auto& [pool, holder, first, last] = lease;
    if (pool == group.pool && holder != primary && first <= hashes.last && hashes.first <= last) {
      end = std::max(end, until);
    }
  }
  return SleepUntil(loop_, end);
}

}  // namespace ark
