#pragma once

// The ids of removed snapshots and holds, as stores tell them. An id counts only within its volume,
// since whoever makes a snapshot chooses the id, and may have read it off another volume's.

#include <cstdint>
#include <map>
#include <set>

#include "proto/history/messages.h"

namespace ark {

// Set in the ids of holds and of restores' pins, and clear in those of snapshots. So removing a
// snapshot never takes one of the others.
inline constexpr std::uint64_t kGuardedIdBit = std::uint64_t{1} << 63;

template <typename Ids>
void TellRemovals(const HistoryKey& key, const Ids& ids, spb::QueryReply& reply) {
  if (ids.empty()) return;
  reply.add_removed(key.cluster.value);
  reply.add_removed(key.volume.value);
  reply.add_removed(static_cast<std::uint64_t>(ids.size()));
  reply.mutable_removed()->Add(ids.begin(), ids.end());
}

class Removals {
 public:
  void Add(const spb::QueryReply& reply) {
    const auto& words = reply.removed();
    for (int at = 0; words.size() - at >= 3;) {
      std::set<std::uint64_t>& ids = ids_[{ClusterId(words[at]), VolumeId(words[at + 1])}];
      std::uint64_t count = words[at + 2];
      for (at += 3; count > 0 && at < words.size(); --count) ids.insert(words[at++]);
    }
  }
  // From all lanes of the volume.
  const std::set<std::uint64_t>& Of(const HistoryKey& key) {
    return ids_[{key.cluster, key.volume}];
  }

 private:
  std::map<HistoryKey, std::set<std::uint64_t>> ids_;
};

}  // namespace ark
