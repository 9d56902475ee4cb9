#include "chunk-server/engine/recovery.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

namespace ark::engine {
namespace {

constexpr std::uint64_t kReadBlocksMax = 512;
// No device ever writes this many log blocks, and sums of positions below it do not wrap.
constexpr Position kPositionMax = Position{1} << 62;
constexpr std::string_view kAdvice = "; replace the device, or wipe it so that it is filled again";

// Consecutive blocks of one copy of the log. One that cannot be read is empty.
Task<std::vector<Buffer>> ReadBlocks(Disk& disk, std::uint64_t offset, std::size_t count) {
  const Buffer all = Buffer::Allocate(count * kBlockBytes);
  const Status whole = co_await disk.Read(offset, all);
  std::vector<Buffer> blocks(count);
  for (std::size_t i = 0; i < count; ++i) {
    blocks[i] = all.Slice(i * kBlockBytes, kBlockBytes);
    if (whole) continue;
    const Status alone = co_await disk.Read(offset + i * kBlockBytes, blocks[i]);
    if (!alone) blocks[i] = {};
  }
  co_return blocks;
}

class Replay {
 public:
  Replay(Disk& disk, const Geometry& geometry, const Superblock& superblock, ShardIndex& index,
         std::uint64_t memory_max, EngineCounts& counts)
      : disk_(disk),
        geometry_(geometry),
        superblock_(superblock),
        index_(index),
        memory_max_(memory_max),
        counts_(counts),
        proven_end_(superblock.durable_end),
        found_end_(superblock.start),
        kept_end_(superblock.start),
        checkpoint_{.complete_start = superblock.start} {}

  Task<Status> Run() {
    // Far enough beyond a hole to meet the next batch or the mirror, if there is one.
    const std::uint64_t lookahead = 3 * geometry_.batch_log_blocks_max;
    for (Position next = superblock_.start; next < found_end_ + lookahead;) {
      const std::size_t count =
          std::min({kReadBlocksMax, geometry_.ring_blocks / 4, geometry_.BlocksBeforeWrap(next)});
      const auto reading = ReadBlocks(disk_, geometry_.LogOffset(Copy::kFirst, next), count);
      const auto mirror =
          co_await ReadBlocks(disk_, geometry_.LogOffset(Copy::kMirror, next), count);
      const auto first = co_await reading;
      for (std::size_t i = 0; i < count; ++i) Examine(next++, first[i], mirror[i]);
      while (!found_.empty() && kept_end_ < proven_end_) {
        ARK_CO_TRY(KeepOldest());
      }
      ARK_CO_TRY(co_await FinishMending());
    }
    ARK_CO_TRY(JudgeEnd());
    ARK_CO_TRY(co_await KeepWholeTail());
    co_return co_await FinishMending();
  }

  Position end() const { return kept_end_; }
  const CheckpointState& checkpoint() const { return checkpoint_; }

 private:
  struct Found {
    Bytes records() const { return block.bytes().subspan(sizeof(LogHeader), header.record_bytes); }

    Buffer block;
    LogHeader header;
    std::optional<Copy> missing;
  };

  void Examine(Position position, const Buffer& first, const Buffer& mirror) {
    const auto check = [&](const Buffer& block) {
      return block.empty() ? std::nullopt : LogHeader::Check(block.bytes(), superblock_, position);
    };
    const std::optional<LogHeader> in_first = check(first);
    const std::optional<LogHeader> in_mirror = check(mirror);
    if (in_first) proven_end_ = std::max(proven_end_, in_first->batch_start);
    if (in_mirror) proven_end_ = std::max(proven_end_, position + 1);
    if (position != found_end_) {
      if (in_first) ++counts_.torn_log_blocks;
      return;
    }
    if (in_first) {
      Found& found = found_.emplace_back(Found{first, *in_first});
      if (!in_mirror || in_mirror->crc32c != in_first->crc32c) found.missing = Copy::kMirror;
    } else if (in_mirror) {
      ++counts_.mended_log_blocks;
      found_.push_back({mirror, *in_mirror, Copy::kFirst});
    } else {
      end_unreadable_ = first.empty() || mirror.empty();
      return;
    }
    ++found_end_;
  }

  Status JudgeEnd() const {
    if (end_unreadable_) {
      return Error(ErrorCode::kIo, fmt::format("log block {} cannot be read", found_end_));
    }
    if (found_end_ >= proven_end_) return {};
    return Error(ErrorCode::kCorrupt,
                 fmt::format("log block {} was durable, and no copy of it is intact{}", found_end_,
                             kAdvice));
  }

  Error Malformed() const {
    return {ErrorCode::kCorrupt,
            fmt::format("log block {} holds a malformed record{}", kept_end_, kAdvice)};
  }

  Status KeepOldest() {
    const Found& found = found_.front();
    for (Bytes rest = found.records(); !rest.empty();) {
      if (!record_.DecodeFrom(rest)) return Malformed();
      replaced_.clear();
      index_.Apply(record_, replaced_);
    }
    if (index_.memory_bytes() > memory_max_) {
      return Error(ErrorCode::kNoSpace,
                   "its data is intact, but needs more memory than the limit allows; raise the "
                   "limit by 2.75 GiB for each TiB that it holds, or remove the limit");
    }
    if (found.missing) {
      mending_.push_back(
          disk_.Write(geometry_.LogOffset(*found.missing, kept_end_), {&found.block, 1}));
    }
    checkpoint_ = found.header.checkpoint;
    ++counts_.replayed_log_blocks;
    ++kept_end_;
    found_.pop_front();
    return {};
  }

  Task<Status> FinishMending() {
    for (const Task<Status>& write : mending_) {
      ARK_CO_TRY(co_await write);
    }
    mending_.clear();
    co_return Status();
  }

  // The last batch shared one sync with its data, so its log blocks prove nothing about that.
  Task<Status> KeepWholeTail() {
    while (!found_.empty()) {
      ARK_CO_ASSIGN(const std::uint64_t crc, co_await ChecksumData(found_.front()));
      if (crc != found_.front().header.data_crc64) break;
      ++counts_.verified_log_blocks;
      ARK_CO_TRY(KeepOldest());
    }
    counts_.torn_log_blocks += found_.size();
    co_return Status();
  }

  Task<Result<std::uint64_t>> ChecksumData(const Found& found) {
    std::vector<Location> locations;
    for (Bytes rest = found.records(); !rest.empty();) {
      if (!record_.DecodeFrom(rest)) co_return Malformed();
      if (record_.header.kind != RecordKind::kWrite) continue;
      for (const PageView& page : record_.pages) {
        for (const Entry& entry : page.entries()) {
          if (entry.location >= geometry_.data_blocks) co_return Malformed();
          locations.push_back(entry.location);
        }
      }
    }
    const Buffer data = Buffer::Allocate(locations.size() * kBlockBytes);
    std::vector<Task<Status>> reads;
    for (std::size_t first = 0, end = 1; first < locations.size(); first = end++) {
      while (end < locations.size() && locations[end] == locations[end - 1] + 1) ++end;
      reads.push_back(disk_.Read(geometry_.DataOffset(locations[first]),
                                 data.Slice(first * kBlockBytes, (end - first) * kBlockBytes)));
    }
    for (const Task<Status>& read : reads) {
      ARK_CO_TRY(co_await read);
    }
    co_return data.empty() ? 0 : DataCrc64(data.bytes(), 0);
  }

  Disk& disk_;
  const Geometry geometry_;
  const Superblock superblock_;
  ShardIndex& index_;
  const std::uint64_t memory_max_;
  EngineCounts& counts_;

  Position proven_end_;
  Position found_end_;  // The first hole.
  bool end_unreadable_ = false;
  Position kept_end_;
  std::deque<Found> found_;  // From kept_end_ to found_end_.
  CheckpointState checkpoint_;
  std::vector<Task<Status>> mending_;
  Record record_;
  Vector<Location> replaced_;
};

Task<Result<Superblock>> ReadCopy(Disk& disk, std::uint64_t offset) {
  const Buffer block = Buffer::Allocate(kBlockBytes);
  ARK_CO_TRY(co_await disk.Read(offset, block));
  co_return Superblock::Decode(block.bytes());
}

}  // namespace

Task<Result<Superblock>> ReadSuperblock(Disk& disk, Geometry geometry) {
  const auto reading = ReadCopy(disk, geometry.SuperblockOffset(Copy::kFirst));
  const auto mirror = co_await ReadCopy(disk, geometry.SuperblockOffset(Copy::kMirror));
  const auto first = co_await reading;
  if (first.Is(ErrorCode::kUnsupported)) co_return first;
  if (mirror.Is(ErrorCode::kUnsupported)) co_return mirror;
  if (mirror && (!first || mirror->serial > first->serial)) co_return mirror;
  if (first || first.Is(ErrorCode::kIo)) co_return first;
  if (mirror.Is(ErrorCode::kIo)) co_return mirror;
  co_return Error(ErrorCode::kCorrupt, fmt::format("neither superblock is intact{}", kAdvice));
}

Task<Status> WriteSuperblock(Disk& disk, Geometry geometry, Superblock superblock) {
  const Buffer block = superblock.Encode();
  for (const Copy copy : std::array{Copy::kFirst, Copy::kMirror}) {
    ARK_CO_TRY(co_await disk.Write(geometry.SuperblockOffset(copy), std::span(&block, 1)));
    ARK_CO_TRY(co_await disk.Sync());
  }
  co_return Status();
}

Task<Result<Recovered>> Recover(Disk& disk, Geometry geometry, ShardIndex& index,
                                std::uint64_t memory_max, EngineCounts& counts) {
  // A process that died may have left writes in the device's cache. What is read must be durable.
  ARK_CO_TRY(co_await disk.Sync());
  ARK_CO_ASSIGN(Superblock superblock, co_await ReadSuperblock(disk, geometry));
  if (superblock.disk_blocks != geometry.disk_blocks) {
    co_return Error(ErrorCode::kCorrupt,
                    fmt::format("it was formatted with {} blocks and now has {}{}",
                                superblock.disk_blocks, geometry.disk_blocks, kAdvice));
  }
  const Error impossible(ErrorCode::kCorrupt,
                         fmt::format("its log starts at an impossible place{}", kAdvice));
  if (superblock.start > kPositionMax) co_return impossible;
  Replay replay(disk, geometry, superblock, index, memory_max, counts);
  ARK_CO_TRY(co_await replay.Run());
  const Position start = replay.checkpoint().complete_start;
  if (start < superblock.start || start > replay.end()) co_return impossible;
  ++superblock.serial;
  ++superblock.generation;
  superblock.start = start;
  superblock.durable_end = replay.end();
  ARK_CO_TRY(co_await WriteSuperblock(disk, geometry, superblock));
  co_return Recovered{superblock, replay.checkpoint()};
}

}  // namespace ark::engine
