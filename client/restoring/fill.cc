#include "client/restoring/fill.h"

#include <algorithm>

#include "base/task_window.h"
#include "client/restoring/parent.h"

namespace ark {
namespace {

// The usual shard, so that neighbouring pieces go to different servers.
constexpr std::uint64_t kPieceBytes = kMiB;
// Keeps a small cluster busy, and is little for a guest's request to wait behind.
constexpr std::size_t kPiecesMax = 8;

class Fill {
 public:
  Fill(Loop& loop, BlockDevice& own, BlockDevice& parent, FillOptions options)
      : loop_(loop), own_(own), parent_(parent), options_(std::move(options)) {}

  Task<Status> Run() {
    const ByteRange all{0, options_.parent_size};
    ARK_CO_ASSIGN(const std::vector<ByteRange> spans, co_await FindDataIn(parent_, all));
    for (const ByteRange& span : spans) total_bytes_ += span.length;
    TaskWindow window(kPiecesMax);
    for (const ByteRange& span : spans) {
      for (std::uint64_t at = RoundDown(span.offset, kPieceBytes); at < span.end();
           at += kPieceBytes) {
        const bool healthy = co_await window.Room();
        if (!healthy) co_return co_await window.Finish();
        window.Add(FillPiece(Overlap(span, {at, kPieceBytes})));
      }
    }
    co_return co_await window.Finish();
  }

 private:
  Task<Status> FillPiece(ByteRange piece) {
    ARK_CO_ASSIGN(const ByteRange absent, co_await FindAbsent(piece));
    if (absent.length > 0) {
      co_await Pace(absent.length);
      ARK_CO_ASSIGN(const Blocks blocks,
                    co_await ReadAsBlocks(parent_, absent, options_.parent_size));
      if (!blocks.data.empty()) {
        ARK_CO_TRY(co_await own_.WriteIfAbsent(absent.offset, blocks));
      }
    }
    done_bytes_ += piece.length;
    if (options_.progress) options_.progress(done_bytes_, total_bytes_);
    co_return Status();
  }

  // The whole blocks from the piece's first absent one to its last.
  Task<Result<ByteRange>> FindAbsent(ByteRange piece) {
    std::uint64_t begin = piece.end();
    std::uint64_t end = 0;
    for (ByteRange rest = piece; rest.length > 0;) {
      ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await own_.BlockStatus(rest));
      for (const Extent& extent : extents) {
        if (extent.state != BlockState::kAbsent) continue;
        begin = std::min(begin, RoundDown(extent.range.offset, kBlockBytes));
        end = RoundUp(extent.range.end(), kBlockBytes);
      }
      rest = Overlap(rest, {extents.back().range.end(), kVolumeBytesMax});
    }
    co_return ByteRange{begin, end > begin ? end - begin : 0};
  }

  // Time lost to a stall is not made up in a burst.
  Task<> Pace(std::uint64_t bytes) {
    if (options_.bytes_per_second == 0) co_return;
    const BootTime now = loop_.Now();
    const Duration cost(bytes * std::nano::den / options_.bytes_per_second);
    paid_until_ = std::max(paid_until_, now) + cost;
    co_await loop_.Sleep(paid_until_ - now);
  }

  Loop& loop_;
  BlockDevice& own_;
  BlockDevice& parent_;
  FillOptions options_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t done_bytes_ = 0;
  BootTime paid_until_;
};

}  // namespace

Task<Status> FillFromParent(Loop& loop, BlockDevice& own, BlockDevice& parent,
                            FillOptions options) {
  Fill fill(loop, own, parent, std::move(options));
  co_return co_await fill.Run();
}

}  // namespace ark
