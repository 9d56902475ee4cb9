#include "client/chunk/chunk_backend.h"

#include <algorithm>

#include "base/range_lock.h"
#include "base/task_window.h"
#include "client/chunk/retry.h"
#include "client/chunk/volume_survey.h"
#include "client/pieces.h"
#include "proto/read_lease.h"

namespace ark {
namespace {

// Zeroing more shards than this first asks which exist: a discard of 64 TiB is mostly holes.
constexpr std::uint64_t kBlindZeroShardsMax = 32;
// A block status is asked for again and again, so each looks only a little way ahead.
constexpr std::uint32_t kStatusScanShards = 64;

class ChunkVolume final : public BlockDevice {
 public:
  ChunkVolume(ClusterClient& client, BackendOptions options)
      : client_(client), options_(options), changes_(client.loop()) {
    // Without its pool, every request fails before the size of a shard matters.
    const Pool* pool = client.map().FindPool(PoolOf(options.volume));
    shard_bytes_ = pool != nullptr ? pool->shard_bytes : kMiB;
    window_bytes_ = std::min(shard_bytes_, kFrameDataBytesMax);
  }

  std::uint64_t size() const override { return options_.size; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    return InPieces(range, window_bytes_,
                    [this, &sink](ByteRange piece) { return ReadPiece(piece, sink); });
  }

  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp) override {
    const ByteRange range{offset, data.size()};
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    const auto write = [&](ByteRange piece) {
      Buffer bytes = data.Slice(piece.offset - offset, piece.length);
      Buffer checksums = ChecksumPieces(piece.offset, bytes.bytes());
      return Change(Op::kWrite, piece, stamp, std::move(checksums), std::move(bytes));
    };
    co_return co_await InPieces(range, window_bytes_, write);
  }

  Task<Status> Zero(ByteRange range, Stamp stamp) override {
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    if (options_.has_parent || range.length <= kBlindZeroShardsMax * shard_bytes_) {
      co_return co_await ZeroBlindly(range, stamp);
    }
    TaskWindow window(kPiecesMax);
    Status listed;
    for (SurveyRequest request = ShardsOf(range); request.first_shard < request.end_shard;) {
      const Result<SurveyReply> page = co_await List(request);
      if (!page) {
        listed = page.error();
        break;
      }
      for (const ShardInfo& shard : page->shards) {
        const bool healthy = co_await window.Room();
        if (healthy && shard.data_blocks > 0) {
          window.Add(ZeroBlindly(Intersect(range, RangeOf(shard)), stamp));
        }
      }
      request.first_shard = page->end_shard;
    }
    ARK_CO_TRY(co_await window.Finish());
    co_return listed;
  }

  Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks) override {
    BlockCutter cutter(blocks);
    const auto write = [&](ByteRange piece) {
      Blocks part = cutter.Take(piece.length / kBlockBytes);
      return Change(Op::kWriteIfAbsent, piece, {}, std::move(part.infos), std::move(part.data));
    };
    co_return co_await InPieces({offset, blocks.info().size() * kBlockBytes}, window_bytes_, write);
  }

  Task<Status> Resize(std::uint64_t size, Stamp stamp) override {
    const std::uint64_t old_size = std::exchange(options_.size, size);
    if (size >= old_size) co_return {};
    Status cut = co_await Zero({size, old_size - size}, stamp);
    if (!cut) options_.size = std::max(options_.size, old_size);
    co_return cut;
  }

  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    std::vector<Extent> extents;
    SurveyRequest request = ShardsOf(range);
    if (request.end_shard - request.first_shard == 1) co_return co_await Describe(range);
    request.scan_limit = kStatusScanShards;
    ARK_CO_ASSIGN(const SurveyReply page, co_await List(request));

    std::vector<Task<Result<std::vector<Extent>>>> described;
    for (const ShardInfo& shard : page.shards) described.push_back(StatusOf(shard, range));
    std::uint64_t done = range.offset;
    for (const auto& task : described) {
      ARK_CO_ASSIGN(const std::vector<Extent> parts, co_await task);
      AppendExtent(extents, {{done, parts.front().range.offset - done}, BlockState::kAbsent});
      for (const Extent& part : parts) AppendExtent(extents, part);
      done = parts.back().range.end();
    }
    const std::uint64_t end = std::min(range.end(), page.end_shard * shard_bytes_);
    AppendExtent(extents, {{done, end - done}, BlockState::kAbsent});
    co_return extents;
  }

  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp since) override {
    std::vector<ByteRange> changed;
    const auto add = [&](const ShardInfo& shard) {
      const ByteRange range = Intersect(RangeOf(shard), {0, options_.size});
      if (!changed.empty() && changed.back().end() == range.offset) {
        changed.back().length += range.length;
      } else if (range.length > 0) {
        changed.push_back(range);
      }
    };
    ARK_CO_TRY(co_await ForEachShard({since.epoch, since.sequence + 1}, add));
    co_return changed;
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override {
    std::uint64_t bytes = 0;
    const auto add = [&](const ShardInfo& shard) { bytes += shard.data_blocks * kBlockBytes; };
    ARK_CO_TRY(co_await ForEachShard({}, add));
    co_return bytes;
  }

 private:
  FrameHeader HeaderFor(Op op, ByteRange range = {}) const {
    return {.op = op,
            .flags = options_.has_parent ? std::uint8_t{0} : kFlagAbsentIsZero,
            .volume = options_.volume,
            .offset = range.offset,
            .length = static_cast<std::uint32_t>(range.length),
            .writer_epoch = options_.writer};
  }

  // Sends the request to its shard's primary until `accept` takes the reply.
  template <typename Accept>
  Task<Status> Request(FrameHeader header, Buffer meta, Buffer data, Accept accept) {
    Retry retry(client_, options_.stall_limit);
    for (;;) {
      const Pool* pool = client_.map().FindPool(PoolOf(header.volume));
      if (pool == nullptr) {
        co_return Error(ErrorCode::kNotFound, "the volume's pool does not exist");
      }
      const Group& group =
          pool->groups[pool->GroupOf({header.volume, header.offset / shard_bytes_})];
      const ServerId primary = group.in_sync.empty() ? ServerId() : group.in_sync.front();
      header.group_epoch = group.epoch;
      Result<Frame> reply = co_await client_.Call(primary, header, meta.bytes(), data);
      const Status outcome = reply ? accept(*reply) : Status(reply.error());
      if (outcome) {
        if (options_.guest) client_.NoteLatency(primary, header.op, retry.elapsed());
        co_return {};
      }
      ARK_CO_TRY(co_await retry.After(outcome.error()));
    }
  }

  Task<Status> ReadPiece(ByteRange piece, ReadSink& sink) {
    FrameHeader header = HeaderFor(Op::kRead, piece);
    if (options_.guest) header.flags |= kFlagLease;
    return Request(header, {}, {}, [piece, &sink](Frame& reply) -> Status {
      ARK_ASSIGN(const Blocks blocks,
                 Blocks::Parse(std::move(reply.meta), std::move(reply.data), BlocksTouched(piece)));
      return DeliverBlocks(blocks, piece, sink);
    });
  }

  Task<Status> Change(Op op, ByteRange piece, Stamp stamp, Buffer meta, Buffer data) {
    if (abandoned_) co_return *abandoned_;
    FrameHeader header = HeaderFor(op, piece);
    header.sequence = stamp.sequence;
    Task<Status> request =
        Request(header, std::move(meta), std::move(data), [](Frame&) { return Status(); });
    Status outcome = co_await request;
    if (outcome.Is(ErrorCode::kTimedOut) && op != Op::kWriteIfAbsent) abandoned_ = outcome.error();
    co_return outcome;
  }

  // A kZero request is either whole blocks, or lies inside one block.
  Task<Status> ZeroBlindly(ByteRange range, Stamp stamp) {
    const std::uint64_t begin = std::min(RoundUp(range.offset, kBlockBytes), range.end());
    const std::uint64_t end = std::max(RoundDown(range.end(), kBlockBytes), begin);
    const std::array<ByteRange, 3> parts{
        {{range.offset, begin - range.offset}, {begin, end - begin}, {end, range.end() - end}}};
    const auto zero = [&](ByteRange piece) { return Change(Op::kZero, piece, stamp, {}, {}); };
    for (const ByteRange& part : parts) {
      if (part.length > 0) {
        ARK_CO_TRY(co_await InPieces(part, shard_bytes_, zero));
      }
    }
    co_return {};
  }

  ByteRange RangeOf(const ShardInfo& shard) const {
    return {shard.key.index * shard_bytes_, shard_bytes_};
  }

  SurveyRequest ShardsOf(ByteRange range) const {
    return {.first_shard = range.offset / shard_bytes_,
            .end_shard = DivideUp(range.end(), shard_bytes_),
            .scan_limit = kSurveyShardsMax};
  }

  Task<Result<SurveyReply>> List(SurveyRequest request) {
    return SurveyVolume(client_, HeaderFor(Op::kListShards), request, options_.stall_limit);
  }

  template <typename Visit>
  Task<Status> ForEachShard(Stamp lowest, Visit visit) {
    SurveyRequest request = ShardsOf({0, options_.size});
    request.lowest = lowest;
    while (request.first_shard < request.end_shard) {
      ARK_CO_ASSIGN(const SurveyReply page, co_await List(request));
      for (const ShardInfo& shard : page.shards) visit(shard);
      request.first_shard = page.end_shard;
    }
    co_return {};
  }

  Task<Result<std::vector<Extent>>> StatusOf(ShardInfo shard, ByteRange within) {
    const ByteRange range = Intersect(RangeOf(shard), within);
    const std::uint64_t blocks = shard_bytes_ / kBlockBytes;
    if (shard.present_blocks < blocks || shard.data_blocks % blocks != 0) {
      co_return co_await Describe(range);
    }
    co_return std::vector<Extent>(
        1, {range, shard.data_blocks > 0 ? BlockState::kData : BlockState::kZero});
  }

  // Within one shard.
  Task<Result<std::vector<Extent>>> Describe(ByteRange range) {
    std::vector<Extent> extents;
    const auto accept = [&](const Frame& reply) -> Status {
      if (reply.meta.size() != BlocksTouched(range) * sizeof(BlockInfo)) {
        return Error(ErrorCode::kInvalid, "a server's block status has the wrong length");
      }
      std::uint64_t block = RoundDown(range.offset, kBlockBytes);
      for (const BlockInfo& info : reply.meta.As<BlockInfo>()) {
        AppendExtent(extents, {Intersect(range, {block, kBlockBytes}), info.state});
        block += kBlockBytes;
      }
      return {};
    };
    Task<Status> request = Request(HeaderFor(Op::kDescribe, range), {}, {}, accept);
    ARK_CO_TRY(co_await request);
    co_return extents;
  }

  ClusterClient& client_;
  BackendOptions options_;
  std::uint64_t shard_bytes_;
  std::uint64_t window_bytes_;
  // A change waits for earlier ones that overlap it, so no retry can land on top of a later change.
  RangeLock changes_;
  std::optional<Error> abandoned_;
};

}  // namespace

std::unique_ptr<BlockDevice> OpenChunkVolume(ClusterClient& client, BackendOptions options) {
  return std::make_unique<ChunkVolume>(client, options);
}

Task<Status> FenceOlderWriters(ClusterClient& client, VolumeId volume, WriterEpoch writer,
                               Duration limit) {
  const FrameHeader header{.op = Op::kFence, .volume = volume, .writer_epoch = writer};
  ARK_CO_TRY(co_await SurveyVolume(client, header, {}, limit));
  co_return {};
}

}  // namespace ark
