#include "client/rados/shard_editor.h"

#include <algorithm>

#include "base/codec.h"
#include "client/rados/objects.h"

namespace ark::ceph {
namespace {

// The records of this much of a volume are remembered: 26 MiB of them with shards of 4 MiB.
constexpr std::uint64_t kRememberedBytes = 256 * kGiB;
constexpr std::uint64_t kRememberedShardsMax = 64 * kKiB;
constexpr std::size_t kBatchChangesMax = 64;
// Each conflict is somebody else's progress in the shard, so this many mean that something is
// amiss.
constexpr int kAttemptsMax = 10000;

// Writes each run of data that is absent. `offset` is within the shard.
bool AddAbsent(std::uint64_t offset, const Blocks& blocks, Presence& presence,
               Transaction& transaction) {
  bool added = false;
  std::uint64_t run_offset = 0;
  Bytes run;
  blocks.ForEach([&](std::size_t index, const BlockInfo& info, Bytes bytes) {
    const std::uint64_t at = offset + index * kBlockBytes;
    if (info.state == BlockState::kAbsent ||
        presence.Get(at / kBlockBytes) != BlockState::kAbsent) {
      return;
    }
    added = true;
    presence.Set(at / kBlockBytes, info.state);
    if (bytes.empty()) return;
    if (!run.empty() && run_offset + run.size() == at) {
      run = {run.data(), run.size() + kBlockBytes};
      return;
    }
    if (!run.empty()) transaction.Write(run_offset, run);
    run_offset = at;
    run = bytes;
  });
  if (!run.empty()) transaction.Write(run_offset, run);
  return added;
}

}  // namespace

ShardEditor::ShardEditor(Space& space, std::uint64_t shard_bytes, const BackendOptions& options)
    : space_(space),
      shard_bytes_(shard_bytes),
      writer_(options.writer),
      has_parent_(options.has_parent) {}

Task<Status> ShardEditor::Write(std::uint64_t offset, Buffer data, Stamp stamp) {
  const ByteRange range{offset, data.size()};
  return Submit(Kind::kWrite, range, {.data = std::move(data)}, stamp);
}

Task<Status> ShardEditor::Zero(ByteRange range, Stamp stamp) {
  return Submit(Kind::kZero, range, {}, stamp);
}

Task<Status> ShardEditor::WriteIfAbsent(std::uint64_t offset, Blocks blocks) {
  const ByteRange range{offset, blocks.info().size() * kBlockBytes};
  return Submit(Kind::kWriteIfAbsent, range, std::move(blocks), {});
}

Task<Status> ShardEditor::Submit(Kind kind, ByteRange range, Blocks blocks, Stamp stamp) {
  if (kind != Kind::kWriteIfAbsent && writer_ == WriterEpoch()) {
    co_return Error(ErrorCode::kReadOnly, "the volume is not open for writing");
  }
  const std::uint64_t entries_max = std::min(kRememberedBytes / shard_bytes_, kRememberedShardsMax);
  while (entries_.size() > entries_max && !idle_.empty()) {
    const std::uint64_t oldest = idle_.front().shard;
    entries_.erase(oldest);
  }
  Change change(space_.loop(), kind);
  change.range = {range.offset % shard_bytes_, range.length};
  change.blocks = std::move(blocks);
  change.stamp = stamp;
  Entry& entry = entries_[range.offset / shard_bytes_];
  entry.shard = range.offset / shard_bytes_;
  entry.waiting.push_back(change);
  if (!entry.busy) tasks_.Spawn(Serve(entry));
  if (change.is_linked()) co_await change.finished.Wait();
  co_return std::move(change.outcome);
}

Task<> ShardEditor::Serve(Entry& entry) {
  entry.busy = true;
  entry.unlink();
  while (!entry.waiting.empty()) {
    List<Change> batch;
    bool stamped = false;
    for (std::size_t i = 0; i < kBatchChangesMax && !entry.waiting.empty(); ++i) {
      stamped = stamped || entry.waiting.front().kind != Kind::kWriteIfAbsent;
      batch.splice(batch.end(), entry.waiting, entry.waiting.begin());
    }
    stamped_in_flight_ += stamped ? 1 : 0;
    const Status outcome = co_await Commit(entry, batch);
    stamped_in_flight_ -= stamped ? 1 : 0;
    if (outcome.Is(ErrorCode::kFenced) || (stamped && outcome.Is(ErrorCode::kTimedOut))) {
      abandoned_ = outcome.error();
    }
    if (!outcome) entry.record.reset();
    for (; !batch.empty(); batch.pop_front()) {
      Change& change = batch.front();
      change.outcome = outcome;
      if (outcome && change.refused) {
        change.outcome = Error(ErrorCode::kOutOfRange, "part of an absent block cannot be changed");
      }
      change.finished.WakeAll();
    }
  }
  entry.busy = false;
  idle_.push_back(entry);
}

Task<Status> ShardEditor::Commit(Entry& entry, List<Change>& batch) {
  for (int attempt = 0; attempt < kAttemptsMax; ++attempt) {
    if (abandoned_) co_return *abandoned_;
    const bool fresh = !entry.record;
    if (fresh) ARK_CO_TRY(co_await Load(entry));
    ARK_CO_ASSIGN(const bool done, co_await Attempt(entry, batch, fresh));
    if (done) co_return Status();
    entry.record.reset();
  }
  co_return Error(ErrorCode::kBusy, "something else keeps changing an object of the volume");
}

Task<Status> ShardEditor::Load(Entry& entry) {
  ARK_CO_ASSIGN(std::optional<Shard> found, co_await ReadShard(space_, entry.shard, shard_bytes_));
  if (!found && writer_ == WriterEpoch()) co_return co_await CheckNotRemoved(space_);
  if (!found) co_return Status();
  // Only once the blocklist has forgotten this writer can it get as far as this.
  if (writer_ != WriterEpoch() && found->record.stamp.epoch > writer_) {
    co_return Error(ErrorCode::kFenced, "the volume has been taken over by another writer");
  }
  entry.record = std::move(found->record);
  co_return Status();
}

Task<Result<bool>> ShardEditor::Attempt(Entry& entry, List<Change>& batch, bool fresh) {
  const bool exists = entry.record.has_value();
  ShardRecord before = exists ? std::move(*entry.record) : ShardRecord{Presence(shard_bytes_)};
  entry.record.reset();
  ShardRecord after = before;
  Transaction transaction;
  if (!exists) transaction.RequireNew();
  if (exists) transaction.Require(kStateAttribute, before.presence.bytes());
  // A fill leaves the stamp alone, so a guest that keeps rewriting the shard does not starve it.
  if (exists && writer_ != WriterEpoch()) {
    transaction.Require(kStampAttribute, AsText(BytesOf(before.stamp)));
  }
  bool added = false;
  for (Change& change : batch) {
    added = Add(change, exists, after, transaction) || added;
    if (change.refused && !fresh) co_return false;
  }
  if (!added) {
    if (exists) entry.record = std::move(before);
    co_return true;
  }
  if (!exists || after.presence.bytes() != before.presence.bytes()) {
    transaction.Set(kStateAttribute, after.presence.bytes());
  }
  if (!exists || after.stamp != before.stamp) {
    transaction.Set(kStampAttribute, AsText(BytesOf(after.stamp)));
  }

  if (!exists) ARK_CO_TRY(co_await AddToIndex(space_, entry.shard));
  ARK_CO_ASSIGN(const bool applied, co_await space_.Apply(ShardObject(entry.shard), transaction));
  if (!applied) co_return false;
  if (!exists && writer_ == WriterEpoch()) {
    // No fence stops a fill, so it takes back what it has made behind the back of a removal.
    const Status alive = co_await CheckNotRemoved(space_);
    if (alive.Is(ErrorCode::kNotFound)) {
      ARK_CO_TRY(co_await RemoveObject(space_, ShardObject(entry.shard)));
    }
    ARK_CO_TRY(alive);
  }
  entry.record = std::move(after);
  co_return true;
}

// A block that is not kData is zeros in the object, so changing part of one needs no padding.
bool ShardEditor::Add(Change& change, bool exists, ShardRecord& record,
                      Transaction& transaction) const {
  const ByteRange range = change.range;
  Presence& presence = record.presence;
  if (change.kind == Kind::kWriteIfAbsent) {
    return AddAbsent(range.offset, change.blocks, presence, transaction);
  }
  const auto splits_absent = [&](std::uint64_t edge) {
    return edge % kBlockBytes != 0 && presence.Get(edge / kBlockBytes) == BlockState::kAbsent;
  };
  change.refused = has_parent_ && (splits_absent(range.offset) || splits_absent(range.end()));
  if (change.refused) return false;

  if (change.kind == Kind::kWrite) {
    transaction.Write(range.offset, change.blocks.data.bytes());
  } else if (exists || presence.bytes() != Presence(shard_bytes_).bytes()) {
    transaction.Zero(range);
  } else if (!has_parent_) {
    return false;
  }
  for (std::uint64_t at = RoundDown(range.offset, kBlockBytes); at < range.end();
       at += kBlockBytes) {
    const bool whole = at >= range.offset && at + kBlockBytes <= range.end();
    if (change.kind == Kind::kWrite) {
      presence.Set(at / kBlockBytes, BlockState::kData);
    } else if (whole || presence.Get(at / kBlockBytes) == BlockState::kAbsent) {
      presence.Set(at / kBlockBytes, BlockState::kZero);
    }
  }
  record.stamp = std::max(record.stamp, change.stamp);
  return true;
}

}  // namespace ark::ceph
