#include "client/restoring/restoring_device.h"

#include <algorithm>
#include <deque>
#include <tuple>

#include "base/range_lock.h"
#include "base/task_window.h"
#include "client/restoring/parent.h"

namespace ark {
namespace {

// The unit in which the parent is read, cached and stored.
constexpr std::uint64_t kWindowBytes = 128 * kKiB;
constexpr std::size_t kReadAheadWindows = 8;
constexpr std::size_t kCachedWindowsMax = 64;
constexpr std::size_t kRequestsMax = 16;
// Beyond this many, read-ahead and storing are left to the fill.
constexpr std::size_t kBackgroundTasksMax = 64;
// A larger zeroing marks only what holds data, here or in the parent: most of it is holes.
constexpr std::uint64_t kBlindZeroBytesMax = 32 * kMiB;
constexpr Duration kRetryDelay = 200ms;
constexpr Duration kFilledCheckInterval = 2s;

// Passes on all but the absent ranges, which it collects.
class AbsentFilter final : public ReadSink {
 public:
  explicit AbsentFilter(ReadSink& sink) : sink_(sink) {}
  void OnData(std::uint64_t offset, Bytes bytes) override { sink_.OnData(offset, bytes); }
  void OnHole(ByteRange range, BlockState state) override {
    if (state == BlockState::kAbsent) {
      AppendExtent(absent_, {range, state});
    } else {
      sink_.OnHole(range, state);
    }
  }
  const std::vector<Extent>& absent() const { return absent_; }

 private:
  ReadSink& sink_;
  std::vector<Extent> absent_;
};

// Gives the sink `range`, which lies within the blocks that begin at `offset`.
void DeliverPart(const Blocks& blocks, std::uint64_t offset, ByteRange range, ReadSink& sink) {
  blocks.ForEach([&](std::size_t index, const BlockInfo& /*info*/, Bytes bytes) {
    const std::uint64_t block = offset + index * kBlockBytes;
    const ByteRange part = Overlap(range, {block, kBlockBytes});
    if (part.length == 0) return;
    if (bytes.empty()) {
      sink.OnHole(part, BlockState::kZero);
    } else {
      sink.OnData(part.offset, bytes.subspan(part.offset - block, part.length));
    }
  });
}

class RestoringDevice final : public BlockDevice {
 public:
  RestoringDevice(Loop& loop, std::unique_ptr<BlockDevice> own, RestoringOptions options)
      : loop_(loop),
        own_(std::move(own)),
        options_(std::move(options)),
        size_(own_->size()),
        changes_(loop),
        opening_(loop),
        filled_(options_.filled),
        checked_at_(loop.Now()) {
    if (options_.eager && !filled_) background_.Spawn(FollowParent());
  }

  std::uint64_t size() const override { return size_; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    if (filled_) return own_->Read(range, sink);
    return ReadThrough(range, sink);
  }

  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp) override {
    const ByteRange range{offset, data.size()};
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    const Status first = co_await own_->Write(offset, data, stamp);
    if (!first.Is(ErrorCode::kOutOfRange)) co_return first;
    ARK_CO_TRY(co_await FillEdges(range));
    co_return co_await own_->Write(offset, data, stamp);
  }

  Task<Status> Zero(ByteRange range, Stamp stamp) override {
    RangeLock::Hold turn(changes_, 0, range, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    if (range.length <= kBlindZeroBytesMax) co_return co_await ZeroBlindly(range, stamp);
    ARK_CO_ASSIGN(const std::vector<ByteRange> spans, co_await FindAllData(range));
    TaskWindow window(kRequestsMax);
    for (const ByteRange& span : spans) {
      const bool healthy = co_await window.Room();
      if (!healthy) break;
      window.Add(ZeroBlindly(span, stamp));
    }
    co_return co_await window.Finish();
  }

  Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks) override {
    return own_->WriteIfAbsent(offset, std::move(blocks));
  }

  // `own_` never shrinks, since it would mark every block that is cut off.
  Task<Status> Resize(std::uint64_t size, Stamp stamp) override {
    const std::uint64_t old_size = std::exchange(size_, size);
    Status outcome;
    if (size < old_size) {
      const ByteRange cut{size, old_size - size};
      outcome = co_await Zero(cut, stamp);
    } else if (size > own_->size()) {
      outcome = co_await own_->Resize(size, stamp);
    }
    if (!outcome) size_ = old_size;
    co_return outcome;
  }

  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    const bool was_filled = filled_;
    ARK_CO_ASSIGN(const std::vector<Extent> here, co_await own_->BlockStatus(range));
    const ByteRange known{range.offset, here.back().range.end() - range.offset};
    if (was_filled || std::ranges::count(here, BlockState::kAbsent, &Extent::state) == 0) {
      co_return here;
    }
    ARK_CO_ASSIGN(const std::vector<Extent> beneath, co_await ParentStatus(known));
    if (filled_) co_return co_await own_->BlockStatus(range);
    std::vector<Extent> extents;
    auto upper = here.begin();
    for (auto lower = beneath.begin(); upper != here.end() && lower != beneath.end();) {
      const ByteRange part = Overlap(upper->range, lower->range);
      AppendExtent(extents,
                   {part, upper->state == BlockState::kAbsent ? lower->state : upper->state});
      if (upper->range.end() == part.end()) ++upper;
      if (lower->range.end() == part.end()) ++lower;
    }
    co_return extents;
  }

  // The parent's data has no stamp. It counts as written just after stamp zero, the empty disk.
  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp since) override {
    ARK_CO_ASSIGN(std::vector<ByteRange> changed, co_await own_->ChangedSince(since));
    if (since == Stamp{}) {
      const ByteRange all{0, size_};
      ARK_CO_ASSIGN(const std::vector<ByteRange> data, co_await FindAllData(all));
      changed.insert(changed.end(), data.begin(), data.end());
      Coalesce(changed);
    }
    for (ByteRange& range : changed) range = Overlap(range, {0, size_});
    std::erase_if(changed, [](const ByteRange& range) { return range.length == 0; });
    co_return changed;
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override { return own_->AllocatedBytes(); }

 private:
  struct Window {
    Window(Loop& loop, std::uint64_t at) : offset(at), arrived(loop) {}
    std::uint64_t offset;
    std::optional<Result<Blocks>> blocks;
    WaitQueue arrived;
  };

  Task<Status> ReadThrough(ByteRange range, ReadSink& sink) {
    AbsentFilter filter(sink);
    ARK_CO_TRY(co_await own_->Read(range, filter));
    if (filter.absent().empty()) co_return Status();
    const bool sequential = range.offset == std::exchange(next_read_, range.end());
    TaskWindow window(kRequestsMax);
    for (const Extent& absent : filter.absent()) {
      for (std::uint64_t at = RoundDown(absent.range.offset, kWindowBytes); at < absent.range.end();
           at += kWindowBytes) {
        const bool healthy = co_await window.Room();
        if (healthy) window.Add(ReadAbsent(Overlap(absent.range, {at, kWindowBytes}), sink));
      }
    }
    if (sequential) ReadAhead(RoundUp(range.end(), kWindowBytes));
    co_return co_await window.Finish();
  }

  // Within one window.
  Task<Status> ReadAbsent(ByteRange range, ReadSink& sink) {
    const std::uint64_t offset = RoundDown(range.offset, kWindowBytes);
    ARK_CO_ASSIGN(const Blocks blocks, co_await ParentWindow(offset));
    // The blocks were absent before the fill ended, which says nothing about now.
    if (filled_) co_return co_await own_->Read(range, sink);
    DeliverPart(blocks, offset, range, sink);
    co_return Status();
  }

  void ReadAhead(std::uint64_t offset) {
    const std::uint64_t end =
        std::min({offset + kReadAheadWindows * kWindowBytes, options_.parent_size, size_});
    for (; offset < end && background_tasks_ < kBackgroundTasksMax; offset += kWindowBytes) {
      Want(offset);
    }
  }

  Task<Status> ZeroBlindly(ByteRange range, Stamp stamp) {
    const Status first = co_await own_->Zero(range, stamp);
    if (!first.Is(ErrorCode::kOutOfRange)) co_return first;
    ARK_CO_TRY(co_await FillEdges(range));
    co_return co_await own_->Zero(range, stamp);
  }

  // Makes the blocks present that `range` covers only in part.
  Task<Status> FillEdges(ByteRange range) {
    for (const std::uint64_t edge : std::array{range.offset, range.end()}) {
      if (edge % kBlockBytes == 0) continue;
      const std::uint64_t offset = RoundDown(edge, kWindowBytes);
      ARK_CO_ASSIGN(const Blocks window, co_await ParentWindow(offset));
      const ByteRange range_of_block{RoundDown(edge, kBlockBytes), kBlockBytes};
      const Buffer block = Buffer::Allocate(kBlockBytes);
      MemorySink sink(range_of_block.offset, block.bytes());
      DeliverPart(window, offset, range_of_block, sink);
      ARK_CO_TRY(co_await own_->WriteIfAbsent(range_of_block.offset, Blocks::OfData(block)));
    }
    co_return Status();
  }

  Task<Result<std::vector<ByteRange>>> FindAllData(ByteRange range) {
    // The parent first: if the fill ends meanwhile, all its data is then found here.
    ARK_CO_ASSIGN(std::vector<ByteRange> spans, co_await FindParentData(range));
    ARK_CO_ASSIGN(const std::vector<ByteRange> here, co_await FindDataIn(*own_, range));
    spans.insert(spans.end(), here.begin(), here.end());
    Coalesce(spans);
    co_return spans;
  }

  // The parent.

  // Calls `ask` with the parent until it answers. Once `filled_` is set, the answer is `nothing`:
  // what an empty parent would say.
  template <typename T, typename Ask>
  Task<Result<T>> AskParent(T nothing, Ask ask) {
    const BootTime start = loop_.Now();
    if (start - checked_at_ >= kFilledCheckInterval && !checking_.running() && !filled_) {
      checking_ = CheckFilled();
    }
    while (!filled_) {
      const Result<std::shared_ptr<BlockDevice>> parent = co_await Parent();
      Result<T> answer = nothing;
      if (parent) {
        answer = co_await ask(**parent);
      } else {
        answer = parent.error();
      }
      if (answer) co_return answer;
      co_await CheckFilled();
      if (filled_) break;
      const bool passing = answer.Is(ErrorCode::kUnavailable) || answer.Is(ErrorCode::kTimedOut);
      if (!passing ||
          (options_.stall_limit != Duration() && loop_.Now() - start >= options_.stall_limit)) {
        co_return answer.error().While("reading the point that the volume is restored from");
      }
      co_await loop_.Sleep(kRetryDelay);
    }
    co_return nothing;
  }

  Task<Result<std::shared_ptr<BlockDevice>>> Parent() {
    const ByteRange all{0, 1};
    RangeLock::Hold turn(opening_, 0, all, RangeLock::Mode::kExclusive);
    co_await turn.Acquire();
    if (parent_ == nullptr) {
      ARK_CO_ASSIGN(parent_, co_await options_.open_parent());
    }
    co_return parent_;
  }

  // Learns early what a guest would otherwise need the control plane for, later.
  Task<> FollowParent() {
    while (!filled_) {
      std::ignore = co_await Parent();
      co_await loop_.Sleep(kFilledCheckInterval);
      co_await CheckFilled();
    }
  }

  Task<> CheckFilled() {
    checked_at_ = loop_.Now();
    const bool filled = co_await options_.is_filled();
    if (!filled) co_return;
    filled_ = true;
    parent_.reset();
    cache_.clear();
  }

  ByteRange InParent(ByteRange range) const { return Overlap(range, {0, options_.parent_size}); }

  Task<Result<std::vector<ByteRange>>> FindParentData(ByteRange range) {
    const auto find = [range = InParent(range)](BlockDevice& parent) {
      return FindDataIn(parent, range);
    };
    if (InParent(range).length == 0) co_return std::vector<ByteRange>();
    const auto asking = AskParent(std::vector<ByteRange>(), find);
    co_return co_await asking;
  }

  Task<Result<std::vector<Extent>>> ParentStatus(ByteRange range) {
    const std::vector<Extent> nothing(1, {range, BlockState::kAbsent});
    const auto ask = [range = InParent(range)](BlockDevice& parent) {
      return parent.BlockStatus(range);
    };
    if (InParent(range).length == 0) co_return nothing;
    const auto asking = AskParent(nothing, ask);
    co_return co_await asking;
  }

  static Blocks ZeroWindow() {
    const Buffer infos = Buffer::Allocate(kWindowBytes / kBlockBytes * sizeof(BlockInfo));
    std::ranges::fill(infos.As<BlockInfo>(), BlockInfo{.state = BlockState::kZero});
    return {.infos = infos};
  }

  Task<Result<Blocks>> ParentWindow(std::uint64_t offset) {
    if (filled_ || offset >= options_.parent_size) co_return ZeroWindow();
    const std::shared_ptr<Window> window = Want(offset);
    if (!window->blocks) co_await window->arrived.Wait();
    co_return *window->blocks;
  }

  std::shared_ptr<Window> Want(std::uint64_t offset) {
    const auto found = std::ranges::find(cache_, offset, &Window::offset);
    if (found != cache_.end()) return *found;
    if (cache_.size() >= kCachedWindowsMax) cache_.pop_front();
    std::shared_ptr<Window> window = cache_.emplace_back(std::make_shared<Window>(loop_, offset));
    background_.Spawn(Fetch(window));
    return window;
  }

  Task<> Fetch(std::shared_ptr<Window> window) {
    ++background_tasks_;
    const auto read = [this, offset = window->offset](BlockDevice& parent) {
      return ReadAsBlocks(parent, {offset, kWindowBytes}, options_.parent_size);
    };
    const auto asking = AskParent(ZeroWindow(), read);
    const Result<Blocks> blocks = co_await asking;
    window->blocks = blocks;
    window->arrived.WakeAll();
    if (!blocks) std::erase(cache_, window);
    if (blocks && !blocks->data.empty() && options_.copy_on_read &&
        background_tasks_ <= kBackgroundTasksMax) {
      // If this fails, the blocks merely stay absent.
      std::ignore = co_await own_->WriteIfAbsent(window->offset, *blocks);
    }
    --background_tasks_;
  }

  Loop& loop_;
  std::unique_ptr<BlockDevice> own_;
  RestoringOptions options_;
  std::uint64_t size_;
  // A change that has to be tried again must not be overtaken.
  RangeLock changes_;

  RangeLock opening_;
  std::shared_ptr<BlockDevice> parent_;
  bool filled_;
  BootTime checked_at_;
  std::deque<std::shared_ptr<Window>> cache_;  // Oldest first. The parent never changes.
  std::uint64_t next_read_ = 0;
  std::size_t background_tasks_ = 0;
  Task<> checking_;
  TaskScope background_;
};

}  // namespace

std::unique_ptr<BlockDevice> OpenRestoring(Loop& loop, std::unique_ptr<BlockDevice> own,
                                           RestoringOptions options) {
  return std::make_unique<RestoringDevice>(loop, std::move(own), std::move(options));
}

}  // namespace ark
