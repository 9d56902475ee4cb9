#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "agent/host.h"

namespace ark {

// Does for the pools outside Ark what chunk servers do for theirs: reports how they are, and frees
// the space of removed volumes. Every agent watches each pool, and frees its share of the volumes.
class ExternalPools {
 public:
  ExternalPools(Host& host, std::function<void()> on_news)
      : host_(host), on_news_(std::move(on_news)) {}

  // The host has learnt the catalog's map.
  void Follow(const v1::Catalog& catalog);
  void Report(v1::AgentHeartbeat& heartbeat) const;

 private:
  struct Watched {
    explicit Watched(Loop& loop) : more(loop) {}
    std::optional<v1::ExternalPoolReport> report;
    std::set<VolumeId> removed;  // Those that this agent is to free.
    std::string freeing_failure;
    WaitQueue more;
    Task<> watching;
    Task<> freeing;
  };

  Task<> Watch(PoolId pool, Watched& watched);
  Task<> FreeAll(Watched& watched);
  Task<Status> Free(VolumeId volume);

  Host& host_;
  std::function<void()> on_news_;
  std::map<PoolId, Watched> pools_;
};

}  // namespace ark
