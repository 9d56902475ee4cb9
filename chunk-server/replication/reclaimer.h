#pragma once

#include "chunk-server/replication/context.h"

namespace ark {

// Frees the shards of deleted volumes, and of groups that are whole without this server. On a full
// device it also frees those of groups that merely serve without it.
class Reclaimer {
 public:
  explicit Reclaimer(Context& context) : context_(context) {}

  // After any change of the cluster's state, and when repair finds the device full.
  void Reconsider();
  bool busy() const { return work_.running(); }

 private:
  Task<> Run();
  std::vector<ShardInfo> NextBatch();

  Context& context_;
  std::uint64_t map_without_strays_ = 0;  // The version of the last map that left none.
  Task<> work_;
};

}  // namespace ark
