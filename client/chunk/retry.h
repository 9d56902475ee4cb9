#pragma once

#include "client/chunk/cluster_client.h"

namespace ark {

// Decides whether a request that failed is sent again, and paces the attempts.
class Retry {
 public:
  // A `limit` of zero is for ever.
  Retry(ClusterClient& client, Duration limit)
      : client_(client),
        limit_(limit),
        started_(client.loop().Now()),
        map_version_(client.map().version) {}

  // Succeeds when it is time for the next attempt, or gives the error to end with.
  Task<Status> After(Error failure);
  Duration elapsed() const { return client_.loop().Now() - started_; }

 private:
  ClusterClient& client_;
  Duration limit_;
  BootTime started_;
  std::uint64_t map_version_;  // The one that routed the last attempt.
  int attempts_ = 0;
  int corruptions_ = 0;
};

}  // namespace ark
