#include "client/restoring/fill.h"

#include <algorithm>

#include "base/task_window.h"
#include "client/restoring/parent.h"

namespace ark {
namespace {

// Together these keep a thread and a few devices busy, with 8 MiB in flight. Twice that gains
// little.
constexpr std::size_t kStripesMax = 4;
constexpr std::size_t kPiecesPerStripeMax = 2;

class Fill {
 public:
  Fill(Loop& loop, BlockDevice& own, PointDevice& parent, FillPlan& plan)
      : loop_(loop), own_(own), parent_(parent), plan_(plan), changed_(loop) {}

  Task<Status> Run() {
    TaskScope streams;
    for (std::size_t i = 0; i < kStripesMax; ++i) streams.Spawn(FillStripes());
    while (outcome_ && ended_ < kStripesMax) co_await changed_.Wait();
    co_return outcome_;
  }

 private:
  Task<> FillStripes() {
    for (auto pieces = plan_.Claim(); !pieces.empty() && outcome_; pieces = plan_.Claim()) {
      Note(co_await FillStripe(pieces));
    }
    ++ended_;
    changed_.WakeAll();
  }

  // A failure does not wait for the other pieces, which a low limit may hold back for hours.
  void Note(const Status& step) {
    if (step || !outcome_) return;
    outcome_ = step;
    changed_.WakeAll();
  }

  Task<Status> FillStripe(const std::vector<ByteRange>& pieces) {
    const ByteRange all{pieces.front().offset, pieces.back().end() - pieces.front().offset};
    // What a guest makes present after this is sent in vain, and the primary ignores it.
    ARK_CO_ASSIGN(const std::vector<ByteRange> absent, co_await FindAbsent(all));
    TaskWindow window(kPiecesPerStripeMax);
    for (const ByteRange& piece : pieces) {
      const bool healthy = co_await window.Room();
      if (!healthy) break;
      window.Add(FillPiece(piece, absent));
    }
    co_return co_await window.Finish();
  }

  Task<Result<std::vector<ByteRange>>> FindAbsent(ByteRange range) {
    std::vector<ByteRange> absent;
    while (range.length > 0) {
      ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await own_.BlockStatus(range));
      for (const Extent& extent : extents) {
        if (extent.state == BlockState::kAbsent) absent.push_back(extent.range);
      }
      range = Overlap(range, {extents.back().range.end(), kVolumeBytesMax});
    }
    co_return absent;
  }

  Task<Status> FillPiece(ByteRange piece, const std::vector<ByteRange>& absent) {
    std::vector<ByteRange> runs;
    for (const ByteRange& range : absent) {
      if (range.Overlaps(piece)) runs.push_back(Overlap(range, piece));
    }
    Status copied;
    if (!runs.empty()) {
      const ByteRange all{runs.front().offset, runs.back().end() - runs.front().offset};
      const Duration delay = plan_.Pace(loop_.Now(), all.length);
      if (delay > Duration()) co_await loop_.Sleep(delay);
      copied = co_await Copy(all);
    }
    // The damage may lie between the runs, under what the guest has written.
    if (copied.Is(ErrorCode::kCorrupt) && runs.size() > 1) copied = co_await CopyEach(runs);
    if (copied.Is(ErrorCode::kCorrupt)) {
      plan_.NoteDamage(copied.error());
      co_return Status();
    }
    if (copied) plan_.NoteDone(piece);
    Note(copied);
    co_return copied;
  }

  Task<Status> CopyEach(const std::vector<ByteRange>& runs) {
    for (const ByteRange& run : runs) ARK_CO_TRY(co_await Copy(run));
    co_return Status();
  }

  // The whole blocks that `range` touches.
  Task<Status> Copy(ByteRange range) {
    range = {RoundDown(range.offset, kBlockBytes), BlocksTouched(range) * kBlockBytes};
    Blocks blocks;
    if (range.end() <= plan_.parent_size()) {
      ARK_CO_ASSIGN(blocks, co_await parent_.ReadBlocks(range));
      blocks = WithExplicitZeros(std::move(blocks));
    } else {
      ARK_CO_ASSIGN(blocks, co_await ReadAsBlocks(parent_, range, plan_.parent_size()));
    }
    if (blocks.data.empty()) co_return Status();
    co_return co_await own_.WriteIfAbsent(range.offset, blocks);
  }

  Loop& loop_;
  BlockDevice& own_;
  PointDevice& parent_;
  FillPlan& plan_;
  Status outcome_;
  std::size_t ended_ = 0;
  WaitQueue changed_;
};

}  // namespace

Task<Status> FillFromParent(Loop& loop, BlockDevice& own, PointDevice& parent, FillPlan& plan) {
  Fill fill(loop, own, parent, plan);
  co_return co_await fill.Run();
}

}  // namespace ark
