#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "client/restoring/fill.h"
#include "client/restoring/parent.h"
#include "client/restoring/restoring_device.h"
#include "tests/sim/fake_clock.h"
#include "tests/support/results.h"

namespace ark {
namespace {

// What the chunk servers or the stores hold of one disk.
struct Contents {
  std::map<std::uint64_t, Buffer> blocks;  // By offset. Empty for zero, and missing for absent.
  std::optional<Error> failure;
  ByteRange damaged{};
  std::uint64_t read_bytes = 0;

  BlockState StateAt(std::uint64_t offset) const {
    const auto found = blocks.find(offset);
    if (found == blocks.end()) return BlockState::kAbsent;
    return found->second.empty() ? BlockState::kZero : BlockState::kData;
  }
};

// Answers after seeded delays, and treats absent blocks as the chunk servers do.
class SlowDevice final : public PointDevice {
 public:
  SlowDevice(Loop& loop, std::mt19937_64& random, Contents& contents, std::uint64_t size)
      : loop_(loop), random_(random), contents_(contents), size_(size) {}

  std::uint64_t size() const override { return size_; }
  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    ARK_CO_TRY(co_await Travel());
    if (contents_.damaged.length > 0 && contents_.damaged.Overlaps(range)) {
      co_return Error(ErrorCode::kCorrupt, "rot");
    }
    contents_.read_bytes += range.length;
    for (const auto& [block, part] : Parts(range)) {
      if (const BlockState state = contents_.StateAt(block); state != BlockState::kData) {
        sink.OnHole(part, state);
      } else {
        const Bytes bytes = contents_.blocks[block].bytes();
        sink.OnData(part.offset, bytes.subspan(part.offset - block, part.length));
      }
    }
    co_await Delay();
    co_return Status();
  }
  Task<Result<Blocks>> ReadBlocks(ByteRange range) override {
    return ReadAsBlocks(*this, range, size_);
  }
  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp /*stamp*/) override {
    return Change({offset, data.size()}, data);
  }
  Task<Status> Zero(ByteRange range, Stamp /*stamp*/) override { return Change(range, {}); }
  Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks) override {
    ARK_CO_TRY(co_await Travel());
    blocks.ForEach([&](std::size_t index, const BlockInfo& info, Bytes bytes) {
      EXPECT_FALSE(IsDamaged(info, bytes));
      contents_.blocks.try_emplace(offset + index * kBlockBytes, Buffer::CopyOf(bytes));
    });
    co_return Status();
  }
  Task<Status> Resize(std::uint64_t size, Stamp /*stamp*/) override {
    EXPECT_GT(size, size_);
    size_ = size;
    co_return Status();
  }
  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    ARK_CO_TRY(co_await Travel());
    std::vector<Extent> extents;
    for (std::uint64_t at = range.offset, left = 1 + random_() % 600; at < range.end() && left > 0;
         --left) {
      const std::uint64_t block = RoundDown(at, kBlockBytes);
      const auto next = contents_.blocks.lower_bound(block);
      const std::uint64_t hole_end = next == contents_.blocks.end() ? range.end() : next->first;
      const std::uint64_t end = std::min(std::max(hole_end, block + kBlockBytes), range.end());
      AppendExtent(extents, {{at, end - at}, contents_.StateAt(block)});
      at = end;
    }
    co_await Delay();
    co_return extents;
  }
  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp /*since*/) override {
    co_return Error(ErrorCode::kUnsupported, "not simulated");
  }
  Task<Result<std::uint64_t>> AllocatedBytes() override {
    co_return Error(ErrorCode::kUnsupported, "not simulated");
  }

 private:
  static std::vector<std::pair<std::uint64_t, ByteRange>> Parts(ByteRange range) {
    std::vector<std::pair<std::uint64_t, ByteRange>> parts;
    for (auto at = RoundDown(range.offset, kBlockBytes); at < range.end(); at += kBlockBytes) {
      parts.emplace_back(at, Overlap(range, {at, kBlockBytes}));
    }
    return parts;
  }
  Task<> Delay() { return loop_.Sleep(random_() % 20 == 0 ? 30ms : 1us * (random_() % 900)); }
  Task<Status> Travel() {
    co_await Delay();
    co_return contents_.failure ? Status(*contents_.failure) : Status();
  }
  Task<Status> Change(ByteRange range, Buffer data) {
    ARK_CO_TRY(co_await Travel());
    for (const auto& [block, part] : Parts(range)) {
      if (part.length < kBlockBytes && !contents_.blocks.contains(block)) {
        co_return Error(ErrorCode::kOutOfRange, "part of an absent block cannot be changed");
      }
      Buffer& stored = contents_.blocks[block];
      stored = stored.empty() ? Buffer::Zeroed(kBlockBytes) : Buffer::CopyOf(stored.bytes());
      const MutableBytes target = stored.bytes().subspan(part.offset - block, part.length);
      std::ranges::fill(target, std::byte{0});
      if (!data.empty()) {
        std::memcpy(target.data(), data.data() + (part.offset - range.offset), part.length);
      }
      if (IsAllZero(stored.bytes())) stored = {};
    }
    co_return Status();
  }

  Loop& loop_;
  std::mt19937_64& random_;
  Contents& contents_;
  std::uint64_t size_;
};

// A restoring volume, and what its first bytes should read as.
struct Restore {
  static constexpr std::uint64_t kModelBytes = 3 * kMiB - 1024;

  explicit Restore(std::uint64_t seed = 1, std::uint64_t bytes = kModelBytes)
      : random(seed), size(bytes), parent_size(bytes) {
    for (std::uint64_t at = 0; at < kModelBytes; at += kBlockBytes) {
      if (at >= kMiB && (at < 2 * kMiB + 8192 || random() % 4 == 0)) continue;
      const Buffer& block = parent.blocks[at] = Noise(kBlockBytes);
      std::memcpy(model.data() + at, block.data(), std::min(kBlockBytes, kModelBytes - at));
    }
    Attach();
  }

  Buffer Noise(std::size_t bytes) {
    const Buffer data = Buffer::Allocate(bytes);
    std::ranges::generate(data.As<std::uint64_t>(), [word = random()]() mutable { return ++word; });
    return data;
  }
  std::unique_ptr<PointDevice> Open(Contents& contents, std::uint64_t bytes) {
    return std::make_unique<SlowDevice>(loop, random, contents, bytes);
  }
  Task<Result<std::shared_ptr<BlockDevice>>> OpenParent() {
    co_await loop.Sleep(1ms);
    if (parent.failure) co_return *parent.failure;
    co_return Open(parent, parent_size);
  }
  Task<bool> IsFilled() {
    co_await loop.Sleep(1ms);
    co_return filled;
  }
  void Attach(bool copy_on_read = true, Duration stall_limit = {}) {
    volume = OpenRestoring(loop, Open(own, size),
                           {.parent_size = std::min(size, parent_size),
                            .copy_on_read = copy_on_read,
                            .stall_limit = stall_limit,
                            .open_parent = [this] { return OpenParent(); },
                            .is_filled = [this] { return IsFilled(); }});
  }
  // Afterwards the parent expires.
  Task<Status> Fill(FillOptions options = {}) {
    const auto target = Open(own, parent_size);
    const auto source = Open(parent, parent_size);
    options.parent_size = parent_size;
    ARK_CO_ASSIGN(plan, co_await FillPlan::Make(*source, options));
    ARK_CO_TRY(co_await FillFromParent(loop, *target, *source, *plan));
    ARK_CO_TRY(plan->Outcome());
    filled = true;
    parent.failure = Error(ErrorCode::kNotFound, "the point has expired");
    co_return Status();
  }

  template <typename T>
  T Await(Task<T> task) {
    return clock.BlockOn(loop, std::move(task));
  }
  Task<Status> Write(ByteRange range) {
    const Buffer data = Noise(range.length);
    std::ranges::copy(data.bytes(), model.data() + range.offset);
    return volume->Write(range.offset, data, {});
  }
  Task<Status> Zero(ByteRange range) {
    const ByteRange known = Overlap(range, {0, kModelBytes});
    std::memset(model.data() + known.offset, 0, known.length);
    return volume->Zero(range, {});
  }
  Task<Status> Check(BlockDevice& device, ByteRange range) {
    const Buffer found = Noise(range.length);
    MemorySink sink(range.offset, found.bytes());
    ARK_CO_TRY(co_await device.Read(range, sink));
    if (std::memcmp(found.data(), model.data() + range.offset, range.length) == 0) co_return {};
    co_return Error(ErrorCode::kCorrupt, "a read was wrong");
  }
  Status CheckAll() { return Await(Check(*volume, {0, kModelBytes})); }
  Status CheckWithoutParent() { return Await(Check(*Open(own, size), {0, kModelBytes})); }

  FakeClock clock;
  Loop loop{clock};
  std::mt19937_64 random;
  std::uint64_t size;
  std::uint64_t parent_size;
  Contents parent;
  Contents own;
  bool filled = false;
  std::shared_ptr<FillPlan> plan;  // Of the last fill.
  Buffer model = Buffer::Zeroed(kModelBytes);
  std::unique_ptr<BlockDevice> volume;
};

class Restoring : public testing::Test, public Restore {};

TEST_F(Restoring, Trap8ADiscardDoesNotBringTheParentsDataBack) {
  ASSERT_OK(Await(Zero({8192, 65536})));
  ASSERT_OK(Await(Zero({200 * kKiB + 512, 9216})));
  EXPECT_OK(CheckAll());
  ASSERT_OK(Await(Fill()));
  EXPECT_OK(CheckWithoutParent());
}

TEST_F(Restoring, Trap8ASectorWriteKeepsItsNeighboursAndSurvivesTheFill) {
  Attach(false);
  ASSERT_OK(Await(Write({4096 + 512, 512})));
  ASSERT_OK(Await(Write({256 * kKiB - 512, 1024})));
  EXPECT_OK(CheckAll());
  ASSERT_OK(Await(Fill()));
  EXPECT_OK(CheckWithoutParent());
}

TEST_F(Restoring, WholeBlockWritesNeedNoParentAndAbsentBlocksAreNeverInvented) {
  parent.failure = Error(ErrorCode::kUnavailable, "no store answers");
  ASSERT_OK(Await(Write({0, 8192})));
  EXPECT_OK(Await(Check(*volume, {0, 8192})));
  Task<Status> read = Check(*volume, {0, 16384});
  Await(loop.Sleep(100s));
  ASSERT_TRUE(read.running());
  parent.failure.reset();
  EXPECT_OK(Await(std::move(read)));

  Attach(true, 5s);
  parent.failure = Error(ErrorCode::kUnavailable, "no store answers");
  EXPECT_TRUE(FailsWith(CheckAll(), ErrorCode::kUnavailable, "restored from"));
  parent.failure = Error(ErrorCode::kCorrupt, "rot");
  EXPECT_TRUE(FailsWith(Await(Fill()), ErrorCode::kCorrupt));
  parent.failure.reset();
  EXPECT_OK(CheckAll());
}

TEST_F(Restoring, ReadsAreStoredAndRunAheadUnlessTheCloneIsThin) {
  Attach(false);
  EXPECT_OK(CheckAll());
  Await(loop.Sleep(1s));
  EXPECT_TRUE(own.blocks.empty());

  Attach(true);
  ASSERT_OK(Await(Check(*volume, {0, 4096})));
  Await(loop.Sleep(1s));
  Attach(true, 1s);
  parent.failure = Error(ErrorCode::kUnavailable, "no store answers");
  EXPECT_OK(Await(Check(*volume, {0, kMiB})));
}

TEST_F(Restoring, TheFillSkipsHolesKeepsItsPaceAndResumes) {
  const FillOptions options{.bytes_per_second = kMiB / 10};
  {
    const auto first = Fill(options);
    Await(loop.Sleep(12s));
    ASSERT_TRUE(first.running());
    EXPECT_TRUE(plan->done_bytes() > 0 && !plan->Outcome());
  }
  ASSERT_OK(Await(Fill(options)));
  EXPECT_LE(parent.read_bytes, 2 * kMiB);
  EXPECT_OK(CheckWithoutParent());
}

TEST_F(Restoring, TheFillCopiesAllButTheDamageAndEndsOnceThatIsOverwritten) {
  parent.damaged = {64 * kKiB, 8192};
  EXPECT_TRUE(FailsWith(Await(Fill()), ErrorCode::kCorrupt));
  EXPECT_EQ(plan->total_bytes() - plan->done_bytes(), kMiB);
  ASSERT_OK(Await(Write(parent.damaged)));
  ASSERT_OK(Await(Fill()));
  EXPECT_OK(CheckWithoutParent());
}

TEST(FillPlans, HandOutAllDataOnceAndInNoLargerPiecesThanAShard) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<ByteRange> spans;
    for (std::uint64_t at = 0; spans.size() < seed % 20; at = spans.back().end() + kSectorBytes) {
      at += kSectorBytes * (random() % (random() % 8 == 0 ? 1 << 30 : 1 << 15));
      spans.push_back(
          {at, kSectorBytes * (1 + random() % (random() % 4 == 0 ? 1 << 19 : 1 << 10))});
    }
    FillPlan plan(spans, {.lanes = 1 + random() % 8});
    std::vector<ByteRange> handed;
    for (auto pieces = plan.Claim(); !pieces.empty(); pieces = plan.Claim()) {
      ASSERT_FALSE(plan.Outcome()) << seed;
      for (const ByteRange& piece : pieces) {
        ASSERT_EQ(piece.offset / kMiB, (piece.end() - 1) / kMiB) << seed;
        plan.NoteDone(handed.emplace_back(piece));
      }
    }
    ASSERT_OK(plan.Outcome());
    Coalesce(handed);
    ASSERT_EQ(handed, spans) << seed;
  }
}

TEST(FillPlans, KeepBothHomesOfEveryLaneAtWork) {
  constexpr std::size_t kLanes = 3;
  FillPlan plan({{0, kGiB}}, {.lanes = kLanes});
  std::set<std::pair<std::uint32_t, std::uint64_t>> homes;
  for (std::size_t i = 0; i < 2 * kLanes; ++i) {
    const std::uint64_t offset = plan.Claim().front().offset;
    homes.emplace(LaneOf(offset, kLanes), offset / kHomeStripeBytes % 2);
  }
  EXPECT_EQ(homes.size(), 2 * kLanes);
}

TEST(RestoringHuge, ShrinkingClipsTheParentAndMarksOnlyItsData) {
  Restore restore(1, kTiB);
  ASSERT_OK(restore.Await(restore.volume->Write(5 * kGiB, restore.Noise(4096), {})));
  ASSERT_OK(restore.Await(restore.volume->Resize(4608, {})));
  ASSERT_OK(restore.Await(restore.volume->Resize(2 * kTiB, {})));
  std::memset(restore.model.data() + 4608, 0, Restore::kModelBytes - 4608);
  EXPECT_OK(restore.CheckAll());
  EXPECT_EQ(restore.own.StateAt(5 * kGiB), BlockState::kZero);
  EXPECT_LT(restore.own.blocks.size(), 1000U);
  ASSERT_OK(restore.Await(restore.Fill()));
  EXPECT_OK(restore.CheckWithoutParent());
}

// Each round has overlapping changes in flight, then reads, beside a fill that is often killed.
Task<Status> BusyRound(Restore& restore) {
  const auto any_range = [&restore] {
    const std::uint64_t sectors = 1 + restore.random() % (restore.random() % 5 == 0 ? 400 : 20);
    const std::uint64_t first = restore.random() % (Restore::kModelBytes / 512 - sectors + 1);
    return ByteRange{first * 512, sectors * 512};
  };
  const ByteRange hot = any_range();
  std::vector<Task<Status>> tasks;
  for (const ByteRange range : {hot, ByteRange{hot.offset, 512}, any_range(), hot}) {
    if (restore.random() % 2 == 0) continue;
    tasks.push_back(restore.random() % 3 == 0 ? restore.Zero(range) : restore.Write(range));
  }
  for (const auto& task : tasks) ARK_CO_TRY(co_await task);
  tasks.clear();
  for (int i = 0; i < 4; ++i) tasks.push_back(restore.Check(*restore.volume, any_range()));
  for (const auto& task : tasks) ARK_CO_TRY(co_await task);

  ARK_CO_ASSIGN(const auto extents, co_await restore.volume->BlockStatus(any_range()));
  for (const auto& [range, state] : extents) {
    const Bytes bytes = restore.model.bytes().subspan(range.offset, range.length);
    if (state != BlockState::kData && !IsAllZero(bytes)) {
      co_return Error(ErrorCode::kCorrupt, "data was called a hole");
    }
  }
  co_return Status();
}

TEST(RestoringModel, AGuestAndAFillThatBothCrashEndUpExact) {
  int finished_under_a_guest = 0;
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Restore restore(seed);
    Task<Status> fill;
    for (int round = 0; round < 25; ++round) {
      if (!restore.filled && restore.random() % 5 == 0) {
        fill = {};
        fill = restore.Fill();
      }
      if (restore.random() % 8 == 0) restore.Attach(restore.random() % 2 == 0);
      ASSERT_OK(restore.Await(BusyRound(restore)));
    }
    finished_under_a_guest += restore.filled ? 1 : 0;
    fill = {};
    if (!restore.filled) {
      ASSERT_OK(restore.Await(restore.Fill()));
    }
    ASSERT_OK(restore.CheckAll());
    ASSERT_OK(restore.CheckWithoutParent());
  }
  EXPECT_GT(finished_under_a_guest, 50);
}

}  // namespace
}  // namespace ark
