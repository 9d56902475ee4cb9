#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "client/backend.h"
#include "client/rados/space.h"

namespace ark::ceph {

// Changes a volume's shards. Data, presence and stamp go in one transaction, on the condition that
// the shard's record is the one that they were worked out from. So what is remembered of a record
// only saves a read: a fill on another host, or a newer writer, is always noticed.
//
// Ceph runs such transactions on one object one at a time. Hence each shard has one in flight, and
// the changes that come meanwhile share the next, in their order.
class ShardEditor {
 public:
  ShardEditor(Space& space, std::uint64_t shard_bytes, const BackendOptions& options);

  // Each lies within one shard. As on the chunk servers, a change to part of an absent block is
  // kOutOfRange if the volume has a parent.
  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp);
  Task<Status> Zero(ByteRange range, Stamp stamp);
  Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks);

  // None of the writer's changes can still arrive.
  bool settled() const { return stamped_in_flight_ == 0 && !abandoned_; }
  // Refuses every change from now on.
  void Close() {
    abandoned_ = Error(ErrorCode::kReadOnly, "the volume is no longer open for writing");
  }

 private:
  enum class Kind : std::uint8_t { kWrite, kZero, kWriteIfAbsent };
  struct Change : Linked {
    Change(Loop& loop, Kind of_kind) : kind(of_kind), finished(loop) {}

    Kind kind;
    ByteRange range;  // Within the shard.
    Blocks blocks;    // A write has only the data.
    Stamp stamp;
    bool refused = false;
    Status outcome;
    WaitQueue finished;
  };
  // Linked while it is idle.
  struct Entry : Linked {
    std::uint64_t shard = 0;
    std::optional<ShardRecord> record;
    List<Change> waiting;
    bool busy = false;
  };

  Task<Status> Submit(Kind kind, ByteRange range, Blocks blocks, Stamp stamp);
  Task<> Serve(Entry& entry);
  Task<Status> Commit(Entry& entry, List<Change>& batch);
  Task<Status> Load(Entry& entry);
  // False if the record was not as remembered.
  Task<Result<bool>> Attempt(Entry& entry, List<Change>& batch, bool fresh);
  // Whether it has added anything.
  bool Add(Change& change, bool exists, ShardRecord& record, Transaction& transaction) const;

  Space& space_;
  const std::uint64_t shard_bytes_;
  const WriterEpoch writer_;
  const bool has_parent_;
  std::unordered_map<std::uint64_t, Entry> entries_;
  List<Entry> idle_;  // The longest unused first.
  std::size_t stamped_in_flight_ = 0;
  std::optional<Error> abandoned_;
  TaskScope tasks_;
};

}  // namespace ark::ceph
