#include "restore/copy.h"

#include <algorithm>
#include <deque>

namespace ark {
namespace {

// Aligned to the usual shard, so that a piece is one request.
constexpr std::uint64_t kPieceBytes = kMiB;
// Enough to keep every server of a small cluster busy, each way.
constexpr std::uint64_t kWindowBytes = 16 * kMiB;
constexpr std::size_t kWindowRequests = 128;
// Files are read and written without waiting on the loop, which would otherwise never get a turn.
constexpr Duration kBreath = 1us;

// Ascending whole blocks that cover the data. Holes inside one piece are read along with it.
Task<Result<std::vector<ByteRange>>> FindData(Loop& loop, CopySource& source) {
  std::vector<ByteRange> spans;
  for (std::uint64_t offset = 0; offset < source.size();) {
    const ByteRange rest{offset, source.size() - offset};
    ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await source.Map(rest));
    if (extents.empty() || extents.back().range.end() <= offset) {
      co_return Error(ErrorCode::kCorrupt, "the source does not say where its data is");
    }
    for (const auto& [range, state] : extents) {
      if (state != BlockState::kData || range.offset >= source.size()) continue;
      const std::uint64_t begin = RoundDown(range.offset, kBlockBytes);
      const std::uint64_t end = std::min(RoundUp(range.end(), kBlockBytes), source.size());
      if (spans.empty() || begin > RoundUp(spans.back().end(), kPieceBytes))
        spans.push_back({begin, 0});
      spans.back().length = end - spans.back().offset;
    }
    offset = extents.back().range.end();
    co_await loop.Sleep(kBreath);
  }
  co_return spans;
}

class Copier {
 public:
  Copier(Loop& loop, CopySource& source, CopyTarget& target, CopyOptions options)
      : loop_(loop), source_(source), target_(target), options_(std::move(options)) {}

  Task<Result<std::uint64_t>> Run() {
    ARK_CO_ASSIGN(const std::vector<ByteRange> spans, co_await FindData(loop_, source_));
    for (const ByteRange& span : spans) total_bytes_ += span.length;
    next_turn_ = loop_.Now();
    for (const ByteRange& span : spans) {
      for (std::uint64_t offset = span.offset; offset < span.end();) {
        const std::uint64_t end = std::min(RoundUp(offset + 1, kPieceBytes), span.end());
        co_await loop_.Sleep(Pace(end - offset));
        Buffer data = Buffer::Allocate(end - offset);
        reads_.Add(offset, data, source_.Read(offset, data.bytes()));
        while (reads_.NeedsAttention()) ARK_CO_TRY(co_await PassOnOldest());
        offset = end;
      }
    }
    while (!reads_.empty()) ARK_CO_TRY(co_await PassOnOldest());
    while (!writes_.empty()) ARK_CO_TRY(co_await writes_.AwaitOldest());
    co_return written_bytes_;
  }

 private:
  struct Piece {
    std::uint64_t offset;
    Buffer data;
  };

  // Requests in flight, which are taken out in order.
  class Window {
   public:
    bool empty() const { return requests_.empty(); }
    bool NeedsAttention() const {
      return !empty() && (!requests_.front().task.running() || bytes_ >= kWindowBytes ||
                          requests_.size() >= kWindowRequests);
    }
    void Add(std::uint64_t offset, const Buffer& data, Task<Status> task) {
      bytes_ += data.size();
      requests_.push_back({{offset, data}, std::move(task)});
    }
    Task<Result<Piece>> AwaitOldest() {
      const Request request = std::move(requests_.front());
      requests_.pop_front();
      bytes_ -= request.piece.data.size();
      ARK_CO_TRY(co_await request.task);
      co_return request.piece;
    }

   private:
    struct Request {
      Piece piece;
      Task<Status> task;  // Last, so that it is cancelled before its buffer goes.
    };
    std::deque<Request> requests_;
    std::uint64_t bytes_ = 0;
  };

  // How long to wait before reading `bytes` more. Time lost to a stall is not made up in a burst.
  Duration Pace(std::uint64_t bytes) {
    if (options_.bytes_per_second == 0) return kBreath;
    const Duration cost(bytes * std::nano::den / options_.bytes_per_second);
    next_turn_ = std::max(next_turn_ + cost, loop_.Now());
    return std::max(next_turn_ - loop_.Now(), kBreath);
  }

  // Writes each run of blocks that are not all zeros.
  Task<Status> PassOnOldest() {
    ARK_CO_ASSIGN(const Piece piece, co_await reads_.AwaitOldest());
    const std::size_t size = piece.data.size();
    const auto skip = [&](std::size_t at, bool zeros) {
      while (at < size &&
             IsAllZero(piece.data.bytes().subspan(at, std::min(kBlockBytes, size - at))) == zeros) {
        at = std::min(at + kBlockBytes, size);
      }
      return at;
    };
    for (std::size_t begin = skip(0, true); begin < size;) {
      const std::size_t end = skip(begin, false);
      const Buffer run = piece.data.Slice(begin, end - begin);
      writes_.Add(piece.offset + begin, run, target_.Write(piece.offset + begin, run));
      written_bytes_ += run.size();
      while (writes_.NeedsAttention()) ARK_CO_TRY(co_await writes_.AwaitOldest());
      begin = skip(end, true);
    }
    done_bytes_ += size;
    if (options_.progress) options_.progress(done_bytes_, total_bytes_);
    co_return Status{};
  }

  Loop& loop_;
  CopySource& source_;
  CopyTarget& target_;
  CopyOptions options_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
  BootTime next_turn_;
  Window reads_;
  Window writes_;
};

}  // namespace

Task<Result<std::uint64_t>> CountData(Loop& loop, CopySource& source) {
  ARK_CO_ASSIGN(const std::vector<ByteRange> spans, co_await FindData(loop, source));
  std::uint64_t bytes = 0;
  for (const ByteRange& span : spans) bytes += span.length;
  co_return bytes;
}

Task<Result<std::uint64_t>> CopyData(Loop& loop, CopySource& source, CopyTarget& target,
                                     CopyOptions options) {
  Copier copier(loop, source, target, std::move(options));
  co_return co_await copier.Run();
}

}  // namespace ark
