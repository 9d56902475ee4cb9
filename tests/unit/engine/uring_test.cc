#include <gtest/gtest.h>
#include <malloc.h>
#include <poll.h>
#include <sys/socket.h>

#include <thread>

#include "base/mailbox.h"
#include "base/uring/uring_disk.h"
#include "chunk-server/daemon/device.h"
#include "chunk-server/engine/shard_index.h"
#include "tests/support/results.h"
#include "tests/unit/engine/heap.h"
#include "tests/unit/engine/rig.h"
#include "tests/unit/engine/scratch_file.h"

namespace ark {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kRecycling = false;
#else
constexpr bool kRecycling = true;
#endif

std::pair<Fd, Fd> SocketPair() {
  std::array<int, 2> ends{};
  ARK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  return {Fd(ends[0]), Fd(ends[1])};
}

TEST(UringReactor, SleepsUntilATimerIsDue) {
  const auto reactor = UringReactor::Create().value();
  const BootTime start = reactor->Now();
  const Task<> sleep = reactor->Sleep(20ms);
  int turns = 0;
  for (; sleep.running(); ++turns) reactor->Poll(true);
  EXPECT_GE(reactor->Now() - start, 20ms);
  EXPECT_LE(turns, 3);
}

TEST(UringReactor, AWatchSeesEveryEdgeAndThenLetsGoOfItsSocket) {
  const auto reactor = UringReactor::Create(100us).value();
  auto [ours, theirs] = SocketPair();
  const int fd = ours.get();
  int received = 0;
  std::optional<Watch> watch;
  watch.emplace(*reactor, fd, [&](std::uint32_t) {
    for (char byte = 0; read(fd, &byte, 1) == 1;) ++received;
  });
  // More than the completion queue holds, had they not been merged or the poll renewed.
  for (int sent = 1; sent <= 5000; ++sent) {
    ASSERT_EQ(write(theirs.get(), "x", 1), 1);
    if (sent % 50 == 0) reactor->RunUntil([&] { return received == sent; });
  }
  bool closed = false;
  const Watch peer(*reactor, theirs.get(),
                   [&](std::uint32_t events) { closed = closed || (events & POLLHUP) != 0; });
  watch.reset();
  ours = Fd();
  reactor->RunUntil([&] { return closed; });
}

TEST(UringReactor, AnotherThreadWakesIt) {
  const auto reactor = UringReactor::Create().value();
  Mailbox mailbox(*reactor);
  int delivered = 0;
  const std::jthread poster([&] {
    for (int i = 0; i < 20000; ++i) mailbox.Post([&] { ++delivered; });
  });
  reactor->RunUntil([&] { return delivered == 20000; });
  EXPECT_EQ(delivered, 20000);
}

// The parameter is the device's folder: a disk's filesystem, and tmpfs.
class RealDisk : public testing::TestWithParam<const char*> {
 protected:
  std::unique_ptr<Engine> Open(bool format) {
    if (format) ARK_CHECK(reactor_->BlockOn(Engine::Format(*reactor_, disk_)).has_value());
    return reactor_->BlockOn(Engine::Open(*reactor_, disk_)).value();
  }

  ScratchFile scratch_{GetParam()};
  Device device_ = Device::Claim({.path = scratch_.path(), .create_bytes = 17 * kMiB}).value();
  std::unique_ptr<UringReactor> reactor_ = UringReactor::Create().value();
  UringDisk disk_{*reactor_, device_.file(), device_.label().Share(0)};
};

TEST_P(RealDisk, AnEngineOnItKeepsItsData) {
  std::unique_ptr<Engine> engine = Open(true);
  for (std::uint32_t i = 0; i < 600; ++i) {
    (void)engine->Apply(WriteOf(KeyOf(i / 100), 2 * (i % 100), 2, i));
  }
  ASSERT_OK(reactor_->BlockOn(engine->Quiesce()));
  engine.reset();
  engine = Open(false);
  // More calls at once than the submission queue holds.
  std::vector<Task<Result<Blocks>>> reads(600);
  for (std::uint32_t i = 0; i < 600; ++i) reads[i] = engine->Read(KeyOf(i / 100), 2 * (i % 100), 2);
  for (std::uint32_t i = 0; i < 600; ++i) {
    const Result<Blocks> blocks = reactor_->BlockOn(std::move(reads[i]));
    ASSERT_OK(blocks);
    ASSERT_TRUE(std::ranges::equal(blocks->data.bytes(), DataOf(i, 2).data.bytes()));
  }
}

TEST_P(RealDisk, ACancelledWriteKeepsItsBuffer) {
  {
    const Buffer data = DataOf(1).data;
    (void)disk_.Write(0, {&data, 1});
  }
  const Buffer reused = DataOf(2).data;
  reactor_.reset();
  const Buffer found = device_.file().Read({Label::kHeadBytes, kBlockBytes}).value();
  EXPECT_TRUE(std::ranges::equal(found.bytes(), DataOf(1).data.bytes()));
}

TEST_P(RealDisk, AShortReadIsAnError) {
  ASSERT_EQ(truncate(scratch_.path().c_str(), Label::kHeadBytes + kBlockBytes), 0);
  EXPECT_TRUE(FailsWith(reactor_->BlockOn(disk_.Read(0, Buffer::Allocate(2 * kBlockBytes))),
                        ErrorCode::kIo, "stopped at 4096"));
}

TEST_P(RealDisk, WhatWasWrittenIsNeverCalledUnwritten) {
  const Buffer data = DataOf(1).data;
  ASSERT_OK(reactor_->BlockOn(disk_.Write(4 * kMiB, {&data, 1})));
  const std::vector<ByteRange> ranges = device_.file().Unwritten(device_.label().Share(0));
  EXPECT_FALSE(ranges.empty());
  for (const ByteRange& range : ranges) EXPECT_FALSE(range.Overlaps({5 * kMiB, kBlockBytes}));
}

TEST_P(RealDisk, SteadyIoAllocatesNothing) {
  const std::unique_ptr<Engine> engine = Open(true);
  const auto work = [&] {
    const std::uint64_t before = HeapCalls();
    for (std::uint32_t round = 0; round < 128; ++round) {
      for (std::uint32_t i = 0; i < 8; ++i) (void)engine->Apply(WriteOf(KeyOf(i), round, 1, i));
      ARK_CHECK(reactor_->BlockOn(engine->Drain()).has_value());
      ARK_CHECK(reactor_->BlockOn(engine->Read(KeyOf(0), round, 1)).has_value());
    }
    return HeapCalls() - before;
  };
  EXPECT_GT(work(), 0U);
  // The pools grow until they have seen the worst moment, which depends on timing.
  std::uint64_t least = UINT64_MAX;
  for (int pass = 0; kRecycling && pass < 20 && least > 0; ++pass) least = std::min(least, work());
  EXPECT_TRUE(least == 0 || !kRecycling) << least;
  EXPECT_GT(engine->counts().checkpoints, 0U);
}

INSTANTIATE_TEST_SUITE_P(Folders, RealDisk, testing::Values(".", "/dev/shm"));

TEST(ShardIndex, ADenseMebibyteTakesUnderTwoAndAHalfKibibytes) {
  constexpr std::uint64_t kShards = 4096;
  const std::array<engine::Entry, engine::kPageBlocks> entries{};
  engine::Record record{.header = {.block_count = 256, .kind = engine::RecordKind::kWrite}};
  for (std::uint32_t page = 0; page < 4; ++page) {
    record.pages.push_back({page, ~engine::Mask{0}, 0, entries.data()});
  }
  engine::Vector<engine::Location> replaced;
  const std::size_t before = mallinfo2().uordblks;
  engine::ShardIndex index;
  for (std::uint64_t shard = 0; shard < kShards; ++shard) {
    record.header.key = KeyOf(shard);
    index.Apply(record, replaced);
  }
  constexpr std::size_t kAllocatorBytes = 2 * 256 / 8 * 9 / 8;
  EXPECT_LE((mallinfo2().uordblks - before) / kShards + kAllocatorBytes, 2560U);
}

}  // namespace
}  // namespace ark
