#pragma once

#include "chunk-server/engine/committer.h"
#include "chunk-server/engine/record.h"
#include "chunk-server/engine/shard_index.h"

namespace ark::engine {

// Packs records into log blocks and batches, in the order in which the index took them, and weaves
// checkpoints between them. A checkpoint mostly rides in space that would otherwise be padding.
//
// Invariant: a whole checkpoint fits between the end of the log and the start of the last complete
// one, so the log can always move on.
class Journal {
 public:
  Journal(const Geometry& geometry, const Superblock& superblock, const CheckpointState& checkpoint,
          const ShardIndex& index, Committer& committer, EngineCounts& counts);

  // Logs a record that the index has just taken, with the contents of its entries. Returns the
  // position that holds it.
  Position Append(const Record& record, const Buffer& data);
  // Only between changes, when the index holds exactly what has been appended.
  void CloseBatch();
  // Restores the invariant, which a crash in the middle of a forced checkpoint suspends.
  void KeepRoom();
  // Logs a few blocks of a checkpoint, which it begins if none is under way.
  void AdvanceCheckpoint();
  bool HasCheckpointSince(Position since) const {
    return header_.checkpoint.complete_start >= since;
  }
  // Of the open block, or else of the next one.
  Position position() const { return header_.position; }

 private:
  std::size_t room() const { return kLogRecordBytesMax - header_.record_bytes; }
  bool checkpointing() const { return header_.checkpoint.pass_start != 0; }

  void OpenBlock();
  void Put(const Record& record);
  void PutData(const Record& record, const Buffer& data);
  void CloseBlock();

  void BeginCheckpoint();
  void FillWithImage();
  bool PutImageOf(const Shard& shard);

  const Geometry geometry_;
  const ShardIndex& index_;
  Committer& committer_;
  EngineCounts& counts_;

  Buffer block_;  // Empty unless one is open, and then the committer's newest batch is, too.
  LogHeader header_;
  bool checkpoint_ends_here_ = false;
  std::int64_t image_bytes_owed_ = 0;
  Record image_;
};

}  // namespace ark::engine
