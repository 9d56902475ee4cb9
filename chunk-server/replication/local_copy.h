#pragma once

#include <functional>
#include <optional>
#include <string>

#include "chunk-server/engine/engine.h"

namespace ark {

// The engine as replication sees it: watched for failure and for hanging, and with a reserve of
// space held back from guests.
class LocalCopy {
 public:
  // `on_trouble` is called from the loop when the device fails, and starts or stops hanging.
  LocalCopy(Loop& loop, Engine& engine, std::function<void()> on_trouble);

  const Engine& index() const { return engine_; }
  // A shard that does not exist is at the zero version.
  ShardInfo Find(ShardKey key) const { return engine_.Find(key).value_or(ShardInfo{.key = key}); }

  Task<Status> Apply(Mutation mutation) { return Watched(engine_.Apply(std::move(mutation))); }
  Task<Status> Remove(ShardKey key) { return Watched(engine_.Remove(key)); }
  Task<Status> Drain() { return Watched(engine_.Drain()); }
  Task<Status> RewriteMetadata();
  // Blocks that cannot be read come back failing their checksums, to be mended like rot.
  Task<Blocks> Read(ShardKey key, std::uint32_t first_block, std::uint32_t block_count);

  // What guests may fill. Overwrites, writes already in flight and repair use the reserve beyond.
  std::uint64_t capacity_bytes() const { return engine_.capacity_bytes() - reserve_bytes_; }
  std::uint64_t free_bytes() const;
  bool HasRoomForRepair() const;

  const std::optional<std::string>& failure() const { return failure_; }
  bool stalled() const { return stalled_; }

 private:
  class Busy;

  Task<Status> Watched(Task<Status> change);
  Task<Blocks> Salvage(ShardKey key, std::uint32_t first_block, Buffer infos);
  void Fail(const Error& why);
  void CheckProgress();

  Engine& engine_;
  Deferred on_trouble_;
  std::uint64_t reserve_bytes_;
  std::optional<std::string> failure_;
  int read_errors_in_a_row_ = 0;

  // Reads and changes are watched apart: a device may hang on either alone.
  struct Traffic {
    std::size_t in_flight = 0;
    int checks_without_progress = 0;
  };
  Traffic reads_;
  Traffic changes_;
  bool stalled_ = false;
  Timer watchdog_;
};

}  // namespace ark
