#include "chunk-server/engine/engine.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/copy.h"
#include "chunk-server/engine/allocator.h"
#include "chunk-server/engine/journal.h"
#include "chunk-server/engine/recovery.h"

namespace ark {
namespace engine {
namespace {

// Beyond the memory limit, for changes that free data but add pages, as in shards above 1 MiB.
constexpr std::uint64_t kFreeingMemoryBytes = kMiB;

// Calls visit(info, location) for each block in order; the location means something for kData only.
template <typename Visit>
void ForEachBlock(const Shard* shard, std::uint32_t first, std::uint32_t count, Visit visit) {
  PageView page;
  const Entry* entry = nullptr;
  for (std::uint32_t block = first; block - first < count; ++block) {
    const Mask bit = Mask{1} << block % kPageBlocks;
    if (shard != nullptr && (block == first || bit == 1)) {
      page = shard->PageAt(block / kPageBlocks);
      entry = page.first_entry + CountOf(page.data & (bit - 1));
    }
    if ((page.data & bit) != 0) {
      visit(BlockInfo{.crc32c = entry->crc32c, .state = BlockState::kData}, entry->location);
      ++entry;
    } else {
      visit(BlockInfo{.state = (page.zero & bit) != 0 ? BlockState::kZero : BlockState::kAbsent},
            Location{0});
    }
  }
}

Status CheckRange(std::uint32_t first_block, std::uint32_t block_count, std::uint32_t count_max) {
  if (block_count <= count_max && first_block <= kShardBlocksMax - block_count) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("{} blocks from block {} do not fit a shard or a call", block_count,
                           first_block));
}

Status CheckMutation(const Mutation& mutation) {
  const Blocks& blocks = mutation.blocks;
  if (blocks.infos.empty()) {
    if (mutation.fill >= BlockState::kData || !blocks.data.empty()) {
      return Error(ErrorCode::kInvalid, "data needs a list of its blocks");
    }
    return CheckRange(mutation.first_block, mutation.block_count, kShardBlocksMax);
  }
  ARK_TRY(Blocks::Parse(blocks.infos, blocks.data, mutation.block_count));
  return CheckRange(mutation.first_block, mutation.block_count, kCallBlocksMax);
}

class LogEngine final : public Engine {
 public:
  LogEngine(Loop& loop, Disk& disk, const Geometry& geometry, std::uint64_t memory_bytes)
      : loop_(loop),
        disk_(disk),
        geometry_(geometry),
        memory_bytes_(memory_bytes),
        allocator_(geometry.data_blocks),
        readers_(loop) {}

  Task<Status> Start();

  Task<Status> Apply(Mutation mutation) override;
  Task<Status> Remove(ShardKey key) override;
  Task<Status> Drain() override { return committer_->WaitUntilDurable(); }
  Task<Status> Quiesce() override { return committer_->WaitUntilAnchored(); }
  Task<Status> RewriteMetadata() override;
  Task<Result<Blocks>> Read(ShardKey key, std::uint32_t first_block,
                            std::uint32_t block_count) override;
  Buffer Describe(ShardKey key, std::uint32_t first_block,
                  std::uint32_t block_count) const override;

  std::optional<ShardInfo> Find(ShardKey key) const override {
    const Shard* shard = index_.Find(key);
    return shard != nullptr ? std::optional(shard->info) : std::nullopt;
  }
  std::vector<ShardInfo> ListByKey(ShardKey first, std::size_t limit) const override {
    return index_.ListByKey(first, limit);
  }
  std::vector<ShardInfo> ListByHash(PoolId pool, HashRange hashes, std::optional<ShardKey> after,
                                    std::size_t limit) const override {
    return index_.ListByHash(pool, hashes, after, limit);
  }
  std::uint64_t capacity_bytes() const override {
    return std::min(geometry_.capacity_bytes, memory_bytes_ / ShardIndex::kMemoryPerMiB * kMiB);
  }
  std::uint64_t used_bytes() const override;
  const EngineCounts& counts() const override { return counts_; }

 private:
  // The blocks that one record replaced. They stay as they are until it is proven durable, because
  // recovery may want them, and until the reads that began before it have finished.
  struct Retired {
    Position position;
    std::uint64_t read_ticket;
    Vector<Location> locations;
  };
  static Task<Status> Finished(Status status) { co_return status; }

  std::span<Entry> Draft(const Mutation& mutation);
  Status CheckSpace() const;
  void Reclaim();
  void Allocate(std::span<Entry> entries);
  void FreeOldestRetired();
  Task<Status> Commit(const Buffer& data);

  Loop& loop_;
  Disk& disk_;
  const Geometry geometry_;
  const std::uint64_t memory_bytes_;
  EngineCounts counts_;
  ShardIndex index_;
  Allocator allocator_;
  Deque<Retired> retired_;
  Readers readers_;
  std::unique_ptr<Committer> committer_;
  std::unique_ptr<Journal> journal_;

  // The change being made.
  Record record_;
  std::array<Entry, kCallBlocksMax> entries_{};
};

Task<Status> LogEngine::Start() {
  const std::uint64_t memory_max = memory_bytes_ + kFreeingMemoryBytes;
  ARK_CO_ASSIGN(const Recovered recovered,
                co_await Recover(disk_, geometry_, index_, memory_max, counts_));
  bool consistent = true;
  index_.ForEach([&](const Shard& shard) {
    for (const Page& page : shard.pages) {
      for (const Entry& entry : page.view().entries()) {
        consistent = consistent && allocator_.Mark(entry.location);
      }
    }
  });
  if (!consistent || index_.data_blocks() * kBlockBytes > geometry_.capacity_bytes ||
      index_.image_bytes() > geometry_.image_bytes_max) {
    co_return Error(ErrorCode::kCorrupt,
                    "the log contradicts itself, as if the device had lost writes that it "
                    "confirmed; replace the device");
  }
  committer_ = std::make_unique<Committer>(loop_, disk_, geometry_, recovered.superblock, readers_,
                                           counts_, [this] { journal_->CloseBatch(); });
  journal_ = std::make_unique<Journal>(geometry_, recovered.superblock, recovered.checkpoint,
                                       index_, *committer_, counts_);
  journal_->KeepRoom();
  co_return co_await Drain();
}

Task<Status> LogEngine::Apply(Mutation mutation) {
  if (!committer_->health()) return Finished(committer_->health());
  if (Status valid = CheckMutation(mutation); !valid) return Finished(std::move(valid));
  const std::span<Entry> entries = Draft(mutation);
  if (Status fits = CheckSpace(); !fits) {
    ++counts_.refusals;
    return Finished(std::move(fits));
  }
  Allocate(entries);
  const Buffer& data = mutation.blocks.data;
  const bool aligned = reinterpret_cast<std::uintptr_t>(data.data()) % kBlockBytes == 0;
  return Commit(aligned ? data : Buffer::CopyOf(data.bytes()));
}

Task<Status> LogEngine::Remove(ShardKey key) {
  // The removal of a shard that is missing may itself not be durable yet.
  if (!committer_->health() || index_.Find(key) == nullptr) return Drain();
  Reclaim();
  record_.header = {.key = key, .kind = RecordKind::kRemove};
  record_.pages.clear();
  return Commit({});
}

Task<Status> LogEngine::RewriteMetadata() {
  const Position since = journal_->position();
  while (committer_->health() && !journal_->HasCheckpointSince(since)) {
    journal_->AdvanceCheckpoint();
    ARK_CO_TRY(co_await Drain());
  }
  co_return co_await Quiesce();
}

// Makes record_ describe the mutation, and returns its entries, which lack their locations.
std::span<Entry> LogEngine::Draft(const Mutation& mutation) {
  const bool zero = mutation.fill == BlockState::kZero;
  const RecordKind fill = zero ? RecordKind::kFillZero : RecordKind::kFillAbsent;
  record_.header = {.key = mutation.key,
                    .version = mutation.version,
                    .stamp = mutation.stamp,
                    .first_block = static_cast<std::uint16_t>(mutation.first_block),
                    .block_count = static_cast<std::uint16_t>(mutation.block_count),
                    .kind = mutation.blocks.infos.empty() ? fill : RecordKind::kWrite};
  record_.pages.clear();
  std::size_t count = 0;
  std::uint32_t block = mutation.first_block;
  for (const BlockInfo& info : mutation.blocks.info()) {
    const Mask bit = Mask{1} << block % kPageBlocks;
    if (record_.pages.empty() || bit == 1) {
      record_.pages.push_back(
          {.number = block / kPageBlocks, .first_entry = entries_.data() + count});
    }
    if (info.state == BlockState::kZero) record_.pages.back().zero |= bit;
    if (info.state == BlockState::kData) {
      record_.pages.back().data |= bit;
      entries_[count++].crc32c = info.crc32c;
    }
    ++block;
  }
  return {entries_.data(), count};
}

Status LogEngine::CheckSpace() const {
  const ShardIndex::Growth growth = index_.GrowthOf(record_);
  const std::uint64_t data = index_.data_blocks() + static_cast<std::uint64_t>(growth.data_blocks);
  const std::uint64_t image = index_.image_bytes() + static_cast<std::uint64_t>(growth.image_bytes);
  if (growth.data_blocks > 0 && data * kBlockBytes + image > geometry_.capacity_bytes) {
    return Error(ErrorCode::kNoSpace, "the device is full; delete volumes or add a device");
  }
  const bool frees = growth.data_blocks < 0;
  if (growth.image_bytes > 0 &&
      image > (frees ? geometry_.image_bytes_max : geometry_.image_bytes_limit)) {
    return Error(ErrorCode::kNoSpace,
                 "the device can track no more shards; delete volumes or add a device");
  }
  if (growth.memory_bytes > 0 &&
      index_.memory_bytes() + static_cast<std::uint64_t>(growth.memory_bytes) >
          memory_bytes_ + (frees ? kFreeingMemoryBytes : 0)) {
    return Error(ErrorCode::kNoSpace,
                 "the server is at its memory limit; raise it, delete volumes or add a device");
  }
  return {};
}

std::uint64_t LogEngine::used_bytes() const {
  // Shards that are nearly empty can fill the log's budget first. That shows from half way.
  const double image_share =
      static_cast<double>(index_.image_bytes()) / static_cast<double>(geometry_.image_bytes_limit);
  const auto crowded = static_cast<std::uint64_t>(std::max(0.0, 2 * image_share - 1) *
                                                  static_cast<double>(geometry_.capacity_bytes));
  const std::uint64_t stored = index_.data_blocks() * kBlockBytes + index_.image_bytes();
  // Likewise the memory limit.
  const auto remembered = static_cast<std::uint64_t>(static_cast<double>(index_.memory_bytes()) /
                                                     static_cast<double>(memory_bytes_) *
                                                     static_cast<double>(capacity_bytes()));
  return std::min(std::max({stored, crowded, remembered}), capacity_bytes());
}

void LogEngine::Reclaim() {
  while (!retired_.empty() && retired_.front().position < committer_->proven_end() &&
         !readers_.AnyBefore(retired_.front().read_ticket)) {
    FreeOldestRetired();
  }
}

void LogEngine::Allocate(std::span<Entry> entries) {
  Reclaim();
  if (allocator_.free_blocks() < entries.size()) {
    // Rather than refuse, take blocks that are not free yet, and write them only once they are.
    ++counts_.barriers;
    journal_->CloseBatch();
    committer_->OpenBatch().barrier = readers_.next_ticket();
    while (!retired_.empty()) FreeOldestRetired();
  }
  allocator_.Take(entries);
}

void LogEngine::FreeOldestRetired() {
  for (const Location location : retired_.front().locations) allocator_.Free(location);
  retired_.pop_front();
}

Task<Status> LogEngine::Commit(const Buffer& data) {
  Vector<Location> replaced;
  index_.Apply(record_, replaced);
  const Position position = journal_->Append(record_, data);
  if (!replaced.empty()) {
    retired_.push_back({position, readers_.next_ticket(), std::move(replaced)});
  }
  return Drain();
}

Task<Result<Blocks>> LogEngine::Read(ShardKey key, std::uint32_t first_block,
                                     std::uint32_t block_count) {
  ARK_CO_TRY(CheckRange(first_block, block_count, kCallBlocksMax));
  Blocks blocks{.infos = Buffer::Allocate(block_count * sizeof(BlockInfo))};
  BlockInfo* next = blocks.info().data();
  Vector<Location> locations;
  locations.reserve(block_count);
  ForEachBlock(index_.Find(key), first_block, block_count, [&](BlockInfo info, Location location) {
    *next++ = info;
    if (info.state == BlockState::kData) locations.push_back(location);
  });
  blocks.data = Buffer::Allocate(locations.size() * kBlockBytes);

  const Readers::Pin pin(readers_);
  Vector<Task<Status>> reads;
  for (std::size_t first = 0, end = 1; first < locations.size(); first = end++) {
    if (const Bytes buffered = committer_->Buffered(locations[first]); !buffered.empty()) {
      ++counts_.buffered_reads;
      CopyBytes(buffered, blocks.data.data() + first * kBlockBytes);
      continue;
    }
    while (end < locations.size() && locations[end] == locations[end - 1] + 1 &&
           committer_->Buffered(locations[end]).empty()) {
      ++end;
    }
    reads.push_back(
        disk_.Read(geometry_.DataOffset(locations[first]),
                   blocks.data.Slice(first * kBlockBytes, (end - first) * kBlockBytes)));
  }
  for (const Task<Status>& read : reads) {
    ARK_CO_TRY(co_await read);
  }
  co_return blocks;
}

Buffer LogEngine::Describe(ShardKey key, std::uint32_t first_block,
                           std::uint32_t block_count) const {
  Buffer infos = Buffer::Allocate(block_count * sizeof(BlockInfo));
  BlockInfo* next = infos.As<BlockInfo>().data();
  ForEachBlock(index_.Find(key), first_block, block_count,
               [&next](BlockInfo info, Location) { *next++ = info; });
  return infos;
}

}  // namespace
}  // namespace engine

Task<Status> Engine::Format(Loop& loop, Disk& disk, std::uint64_t entropy) {
  ARK_CO_ASSIGN(const auto geometry, engine::Geometry::For(disk.size()));
  const Result<engine::Superblock> found = co_await engine::ReadSuperblock(disk, geometry);
  const engine::Superblock old = found.value_or(engine::Superblock{});
  const auto now = static_cast<std::uint64_t>(loop.clock().WallNow().time_since_epoch().count());
  // The new salt disowns the old log, so nothing else needs erasing.
  const engine::Superblock fresh{.salt = old.salt + now + entropy,
                                 .serial = old.serial + 1,
                                 .disk_blocks = geometry.disk_blocks};
  co_return co_await engine::WriteSuperblock(disk, geometry, fresh);
}

Task<Result<std::unique_ptr<Engine>>> Engine::Open(Loop& loop, Disk& disk,
                                                   std::uint64_t memory_bytes) {
  ARK_CO_ASSIGN(const auto geometry, engine::Geometry::For(disk.size()));
  auto opened = std::make_unique<engine::LogEngine>(loop, disk, geometry, memory_bytes);
  ARK_CO_TRY(co_await opened->Start());
  co_return std::unique_ptr<Engine>(std::move(opened));
}

}  // namespace ark
