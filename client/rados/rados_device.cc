#include "client/rados/rados_device.h"

#include <algorithm>
#include <tuple>

#include "base/range_lock.h"
#include "client/pieces.h"
#include "client/rados/fence.h"
#include "client/rados/objects.h"
#include "client/rados/shard_editor.h"

namespace ark::ceph {
namespace {

constexpr std::uint64_t kReadBytesMax = kMiB;
// Zeroing more shards than this first asks which exist: a discard of 64 TiB is mostly holes.
constexpr std::uint64_t kBlindZeroShardsMax = 32;
// How many records are read at once, and by one block status.
constexpr std::size_t kRecordsMax = 64;
constexpr Duration kRetireLimit = 5s;

class RadosDevice final : public BlockDevice {
 public:
  RadosDevice(std::unique_ptr<Space> space, std::uint64_t shard_bytes,
              const BackendOptions& options)
      : space_(std::move(space)),
        shard_bytes_(shard_bytes),
        options_(options),
        changes_(space_->loop()),
        editor_(*space_, shard_bytes, options) {}

  std::uint64_t size() const override { return options_.size; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    return InPieces(range, std::min(shard_bytes_, kReadBytesMax),
                    [this, &sink](ByteRange piece) { return ReadPiece(piece, sink); });
  }

  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp) override {
    const ByteRange range{offset, data.size()};
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    const auto write = [&](ByteRange piece) {
      return editor_.Write(piece.offset, data.Slice(piece.offset - offset, piece.length), stamp);
    };
    co_return co_await InPieces(range, shard_bytes_, write);
  }

  Task<Status> Zero(ByteRange range, Stamp stamp) override {
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    const auto zero = [&](ByteRange piece) { return editor_.Zero(piece, stamp); };
    if (options_.has_parent || range.length <= kBlindZeroShardsMax * shard_bytes_) {
      co_return co_await InPieces(range, shard_bytes_, zero);
    }
    const std::uint64_t end = DivideUp(range.end(), shard_bytes_);
    for (std::uint64_t first = range.offset / shard_bytes_; first < end; first = EndOfPage(first)) {
      ARK_CO_ASSIGN(const std::vector<std::uint64_t> shards,
                    co_await ListShards(*space_, first, end));
      TaskWindow window(kPiecesMax);
      for (const std::uint64_t shard : shards) {
        const bool healthy = co_await window.Room();
        if (!healthy) break;
        window.Add(zero(Intersect(range, RangeOf(shard))));
      }
      ARK_CO_TRY(co_await window.Finish());
    }
    co_return Status();
  }

  Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks) override {
    // Ceph keeps checksums of its own from here on.
    if (blocks.CountDamaged() > 0) {
      co_return Error(ErrorCode::kCorrupt, "the blocks to be stored fail their checksum");
    }
    BlockCutter cutter(blocks);
    const auto write = [&](ByteRange piece) {
      return editor_.WriteIfAbsent(piece.offset, cutter.Take(piece.length / kBlockBytes));
    };
    const ByteRange range{offset, blocks.info().size() * kBlockBytes};
    co_return co_await InPieces(range, shard_bytes_, write);
  }

  Task<Status> Resize(std::uint64_t size, Stamp stamp) override {
    const std::uint64_t old_size = std::exchange(options_.size, size);
    if (size >= old_size) co_return {};
    Status cut = co_await Zero({size, old_size - size}, stamp);
    if (!cut) options_.size = std::max(options_.size, old_size);
    co_return cut;
  }

  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    const std::uint64_t first = range.offset / shard_bytes_;
    std::uint64_t end = std::min(DivideUp(range.end(), shard_bytes_), EndOfPage(first));
    std::vector<std::uint64_t> shards(1, first);
    if (end - first > 1) {
      ARK_CO_ASSIGN(shards, co_await ListShards(*space_, first, end));
    }
    if (shards.size() > kRecordsMax) {
      end = shards[kRecordsMax];
      shards.resize(kRecordsMax);
    }
    range = Intersect(range, {0, end * shard_bytes_});

    std::vector<Extent> extents;
    std::uint64_t done = range.offset;
    const auto add = [&](std::uint64_t shard, const ShardRecord& record) {
      const ByteRange part = Intersect(range, RangeOf(shard));
      AppendExtent(extents, {{done, part.offset - done}, BlockState::kAbsent});
      ForEachRun(record.presence, part, [&](Extent run) { AppendExtent(extents, run); });
      done = part.end();
    };
    ARK_CO_TRY(co_await VisitRecords(shards, add));
    AppendExtent(extents, {{done, range.end() - done}, BlockState::kAbsent});
    ARK_CO_TRY(co_await ConfirmHoles());
    co_return extents;
  }

  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp since) override {
    std::vector<ByteRange> changed;
    const auto add = [&](std::uint64_t shard, const ShardRecord& record) {
      if (record.stamp <= since) return;
      const ByteRange range = Intersect(RangeOf(shard), {0, options_.size});
      if (!changed.empty() && changed.back().end() == range.offset) {
        changed.back().length += range.length;
      } else if (range.length > 0) {
        changed.push_back(range);
      }
    };
    ARK_CO_TRY(co_await VisitAllRecords(add));
    co_return changed;
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override {
    std::uint64_t bytes = 0;
    const auto add = [&](std::uint64_t shard, const ShardRecord& record) {
      ForEachRun(record.presence, RangeOf(shard), [&](Extent run) {
        if (run.state == BlockState::kData) bytes += run.range.length;
      });
    };
    ARK_CO_TRY(co_await VisitAllRecords(add));
    co_return bytes;
  }

  // If this fails, the next writer fences this one instead.
  Task<> Retire() {
    if (!editor_.settled()) co_return;
    editor_.Close();
    space_->set_limit(kRetireLimit);
    const Task<Status> leaving = Withdraw(*space_, options_.writer);
    space_->set_limit(options_.stall_limit);
    std::ignore = co_await leaving;
  }

 private:
  ByteRange RangeOf(std::uint64_t shard) const { return {shard * shard_bytes_, shard_bytes_}; }

  // Visits the parts of `range`, which lies in one shard, whose blocks have one state.
  template <typename Visit>
  void ForEachRun(const Presence& presence, ByteRange range, Visit visit) const {
    const auto state_at = [&](std::uint64_t at) {
      return presence.Get(at % shard_bytes_ / kBlockBytes);
    };
    for (std::uint64_t begin = range.offset; begin < range.end();) {
      const BlockState state = state_at(begin);
      std::uint64_t end = RoundUp(begin + 1, kBlockBytes);
      while (end < range.end() && state_at(end) == state) end += kBlockBytes;
      end = std::min(end, range.end());
      visit(Extent{{begin, end - begin}, state});
      begin = end;
    }
  }

  Task<Status> ConfirmHoles() {
    if (options_.writer != WriterEpoch()) co_return Status();
    co_return co_await CheckNotRemoved(*space_);
  }

  Task<Status> ReadPiece(ByteRange piece, ReadSink& sink) {
    const ByteRange within{piece.offset % shard_bytes_, piece.length};
    ARK_CO_ASSIGN(const std::optional<Shard> shard,
                  co_await ReadShard(*space_, piece.offset / shard_bytes_, shard_bytes_, within));
    if (!shard) {
      ARK_CO_TRY(co_await ConfirmHoles());
      sink.OnHole(piece, BlockState::kAbsent);
      co_return Status();
    }
    ForEachRun(shard->record.presence, piece, [&](Extent run) {
      if (run.state != BlockState::kData) return sink.OnHole(run.range, run.state);
      sink.OnData(run.range.offset,
                  shard->data.bytes().subspan(run.range.offset - piece.offset, run.range.length));
    });
    co_return Status();
  }

  // In order, and only those that exist.
  template <typename Visit>
  Task<Status> VisitRecords(const std::vector<std::uint64_t>& shards, Visit visit) {
    std::deque<Task<Result<std::optional<Shard>>>> reads;
    for (std::size_t next = 0; next < shards.size(); ++next) {
      while (reads.size() < kRecordsMax && next + reads.size() < shards.size()) {
        reads.push_back(ReadShard(*space_, shards[next + reads.size()], shard_bytes_));
      }
      const Task<Result<std::optional<Shard>>> oldest = std::move(reads.front());
      reads.pop_front();
      ARK_CO_ASSIGN(const std::optional<Shard> shard, co_await oldest);
      if (shard) visit(shards[next], shard->record);
    }
    co_return Status();
  }

  template <typename Visit>
  Task<Status> VisitAllRecords(Visit visit) {
    const std::uint64_t end = DivideUp(options_.size, shard_bytes_);
    for (std::uint64_t first = 0; first < end; first = EndOfPage(first)) {
      ARK_CO_ASSIGN(const std::vector<std::uint64_t> shards,
                    co_await ListShards(*space_, first, end));
      ARK_CO_TRY(co_await VisitRecords(shards, visit));
    }
    co_return co_await ConfirmHoles();
  }

  std::unique_ptr<Space> space_;
  const std::uint64_t shard_bytes_;
  BackendOptions options_;
  // A change of many shards starts in pieces, and a later change must not overtake any of them.
  RangeLock changes_;
  ShardEditor editor_;
};

}  // namespace

WritableDevice OpenDevice(std::unique_ptr<Space> space, std::uint64_t shard_bytes,
                          const BackendOptions& options) {
  auto device = std::make_unique<RadosDevice>(std::move(space), shard_bytes, options);
  const auto retire = [own = device.get()] { return own->Retire(); };
  return {std::move(device), retire};
}

}  // namespace ark::ceph
