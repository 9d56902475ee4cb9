#include "chunk-server/engine/committer.h"

#include <algorithm>

namespace ark::engine {
namespace {

// For this long after its acknowledgement, rot in the last batch could pass for a torn write.
constexpr Duration kMirrorDelay = 50ms;
// The superblock notes how far the log reaches, so that losing a long stretch of both copies cannot
// pass for its end.
constexpr Duration kAnchorDelay = 1s;
// Well inside IOV_MAX.
constexpr std::size_t kWritePartsMax = 256;

}  // namespace

Committer::Committer(Loop& loop, Disk& disk, const Geometry& geometry, const Superblock& superblock,
                     Readers& readers, EngineCounts& counts, std::function<void()> close_newest)
    : loop_(loop),
      disk_(disk),
      geometry_(geometry),
      readers_(readers),
      counts_(counts),
      close_newest_(std::move(close_newest)),
      durable_end_(superblock.durable_end),
      proven_end_(superblock.durable_end),
      superblock_(superblock),
      checkpoint_start_(superblock.start),
      log_start_(superblock.start),
      anchored_end_(superblock.durable_end),
      work_(loop),
      round_done_(loop),
      wake_(loop, [this] { work_.WakeAll(); }),
      mirror_timer_(loop,
                    [this] {
                      mirror_due_ = true;
                      wake_.Schedule();
                    }),
      anchor_timer_(loop,
                    [this] {
                      anchor_due_ = true;
                      wake_.Schedule();
                    }),
      runner_(Run()) {}

Batch& Committer::OpenBatch() {
  if (!has_open_batch()) {
    batches_.emplace_back(loop_, batches_.empty() ? durable_end_ : batches_.back().end());
    wake_.Schedule();
  }
  return batches_.back();
}

void Committer::AddData(Location location, Buffer data) {
  Batch& batch = OpenBatch();
  const auto last = static_cast<Location>(location + data.size() / kBlockBytes - 1);
  batch.lowest = std::min(batch.lowest, location);
  batch.highest = std::max(batch.highest, last);
  batch.data_bytes += data.size();
  batch.runs.push_back({location, std::move(data)});
}

Bytes Committer::Buffered(Location location) const {
  // Beyond a barrier a location may be buffered twice.
  for (auto batch = batches_.rbegin(); batch != batches_.rend(); ++batch) {
    if (location < batch->lowest || location > batch->highest) continue;
    for (const Batch::Run& run : batch->runs) {
      if (location < run.location) continue;
      const std::uint64_t at = (location - run.location) * kBlockBytes;
      if (at < run.data.size()) return run.data.bytes().subspan(at, kBlockBytes);
    }
  }
  return {};
}

Task<Status> Committer::WaitUntilDurable() {
  if (!health_ || batches_.empty()) co_return health_;
  const Position start = batches_.back().start;
  co_await batches_.back().durable.Wait();
  co_return durable_end_ > start ? Status() : health_;
}

Task<Status> Committer::WaitUntilAnchored() {
  ARK_CO_TRY(co_await WaitUntilDurable());
  const Position end = durable_end_;
  while (health_ && (mirrored_end() < end || anchored_end_ < end)) {
    mirror_due_ = mirrored_end() < end;
    anchor_due_ = superblock_.durable_end < end;
    wake_.Schedule();
    co_await round_done_.Wait();
  }
  co_return health_;
}

Task<> Committer::Run() {
  while (health_) {
    // Woken only when the loop has nothing else to do, so that a batch holds all that it can.
    co_await work_.Wait();
    while (!batches_.empty() && readers_.AnyBefore(batches_.front().barrier.value_or(0))) {
      co_await readers_.WaitForOne();
    }
    const Round round = Plan();
    if (round.batch == nullptr && !round.mirror && !round.superblock) continue;
    if (const Status status = co_await Perform(round); !status) {
      Fail(status.error());
    } else {
      Finish(round);
      wake_.Schedule();
    }
  }
}

Committer::Round Committer::Plan() {
  if (!superblock_due_ && (anchor_due_ || checkpoint_start_ > log_start_)) {
    anchor_due_ = false;
    anchor_timer_.Stop();
    ++superblock_.serial;
    superblock_.start = checkpoint_start_;
    superblock_.durable_end = durable_end_;
    superblock_due_ = Copy::kFirst;
  }
  Round round{.superblock = superblock_due_};
  round.mirror = mirror_due_ || unmirrored_.size() >= geometry_.batch_log_blocks_max / 2;
  if (!batches_.empty()) {
    Batch& batch = batches_.front();
    if (!batch.closed) close_newest_();
    if (batch.barrier && proven_end_ < batch.start) {
      round.mirror = true;
    } else if (batch.end() > log_start_ + geometry_.ring_blocks) {
      // The journal ends each checkpoint before the log meets the start of the one before.
      ARK_CHECK(round.superblock.has_value());
      ++counts_.log_waits;
    } else {
      round.batch = &batch;
    }
  }
  round.mirror = round.mirror && !unmirrored_.empty();
  return round;
}

Task<Status> Committer::Perform(const Round& round) {
  Writes writes;
  if (round.batch != nullptr) {
    WriteData(*round.batch, writes);
    WriteLog(Copy::kFirst, round.batch->start, round.batch->log, writes);
  }
  if (round.mirror) WriteLog(Copy::kMirror, mirrored_end(), unmirrored_, writes);
  const Buffer superblock = round.superblock ? superblock_.Encode() : Buffer();
  if (round.superblock) {
    writes.push_back(disk_.Write(geometry_.SuperblockOffset(*round.superblock), {&superblock, 1}));
  }
  for (const Task<Status>& write : writes) {
    ARK_CO_TRY(co_await write);
  }
  co_return co_await disk_.Sync();
}

void Committer::WriteLog(Copy copy, Position position, std::span<const Buffer> blocks,
                         Writes& writes) {
  while (!blocks.empty()) {
    const std::size_t count = std::min(blocks.size(), geometry_.BlocksBeforeWrap(position));
    writes.push_back(disk_.Write(geometry_.LogOffset(copy, position), blocks.first(count)));
    position += count;
    blocks = blocks.subspan(count);
  }
}

void Committer::WriteData(const Batch& batch, Writes& writes) {
  Vector<Buffer> parts;
  for (auto run = batch.runs.begin(); run != batch.runs.end();) {
    const std::uint64_t offset = geometry_.DataOffset(run->location);
    std::uint64_t end = offset;
    parts.clear();
    for (; run != batch.runs.end() && geometry_.DataOffset(run->location) == end &&
           parts.size() < kWritePartsMax;
         ++run) {
      parts.push_back(run->data);
      end += run->data.size();
    }
    writes.push_back(disk_.Write(offset, parts));
  }
}

void Committer::Finish(const Round& round) {
  if (round.mirror) {
    proven_end_ = durable_end_;
    unmirrored_.clear();
    mirror_due_ = false;
    mirror_timer_.Stop();
  }
  if (round.superblock == Copy::kFirst) {
    superblock_due_ = Copy::kMirror;
  } else if (round.superblock == Copy::kMirror) {
    superblock_due_.reset();
    log_start_ = superblock_.start;
    anchored_end_ = superblock_.durable_end;
  }
  round_done_.WakeAll();
  if (round.batch != nullptr) Retire(*round.batch);
}

void Committer::Retire(Batch& batch) {
  ++counts_.batches;
  counts_.log_blocks += batch.log.size();
  proven_end_ = batch.start;
  durable_end_ = batch.end();
  checkpoint_start_ = batch.checkpoint_start;
  if (!anchor_timer_.running()) anchor_timer_.Start(kAnchorDelay);
  if (unmirrored_.empty()) mirror_timer_.Start(kMirrorDelay);
  for (Buffer& block : batch.log) unmirrored_.push_back(std::move(block));
  batch.durable.WakeAll();
  batches_.pop_front();
}

void Committer::Fail(const Error& error) {
  // Nothing is retried: after a failed sync nobody knows what the disk holds.
  health_ = Error(ErrorCode::kIo, "the device failed: " + error.message());
  for (Batch& batch : batches_) batch.durable.WakeAll();
  round_done_.WakeAll();
}

}  // namespace ark::engine
