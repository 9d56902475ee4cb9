// The formats between libark, the agent and the stores' catch-up.

#include "proto/agent/ring.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <random>
#include <thread>

#include "agent/history/catch_up.h"
#include "proto/agent/messages.h"
#include "proto/agent/socket.h"
#include "tests/support/hex.h"
#include "tests/support/results.h"

namespace ark {
namespace {

constexpr std::uint64_t kCapacity = 16 * kKiB;
constexpr std::uint64_t kSize = kMiB;

class Ring : public testing::Test {
 protected:
  Ring() { ARK_CHECK(writer_.TryPush({.kind = RingKind::kStart, .length = kSize})); }
  RingMemory Map() const { return *RingMemory::Map(file_); }
  bool PushWrite(std::uint64_t sequence) {
    return writer_.TryPush({RingKind::kWrite, 0, sequence, 3, 1024, kSectorBytes},
                           AsBytes(std::string(kSectorBytes, static_cast<char>(sequence))));
  }

  Fd file_ = *RingMemory::Create(kCapacity);
  RingMemory memory_ = Map();
  RingWriter writer_{Map()};
  Buffer payload_;
};

TEST_F(Ring, HasItsGoldenBytesAndRefusesOtherVersions) {
  ASSERT_TRUE(PushWrite(1));
  std::array<std::byte, kRingHeaderBytes + 82> bytes{};
  ASSERT_EQ(pread(file_.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
  EXPECT_EQ(Hex(Bytes(bytes).first(8)), "41524b5201000000");
  EXPECT_EQ(Hex(Bytes(bytes).subspan(64, 8)), "5002000000000000");
  EXPECT_EQ(Hex(Bytes(bytes).subspan(kRingHeaderBytes + 40)),
            "0200000000000000010000000000000003000000000000000004000000000000"
            "00020000000000000101");
  memory_.header().version = 2;
  EXPECT_TRUE(FailsWith(RingMemory::Map(file_), ErrorCode::kUnsupported, "version 2"));
}

TEST_F(Ring, CarriesRecordsAroundItsEndAndRefusesThemWhenFull) {
  RingReader reader(Map());
  std::uint64_t pushed = 0;
  for (std::uint64_t taken = 0; taken < 200; ++taken) {
    while (PushWrite(pushed + 1)) ++pushed;
    ASSERT_LE(pushed - taken, kCapacity / kSectorBytes);
    reader.Look();
    const auto record = reader.Next(payload_);
    ASSERT_OK(record);
    ASSERT_EQ((*record)->sequence, taken);
    if (taken > 0) {
      ASSERT_EQ(AsText(payload_.bytes()), std::string(kSectorBytes, static_cast<char>(taken)));
    }
  }
}

TEST_F(Ring, Trap12ItsSizeCannotBeChangedUnderTheAgent) {
  EXPECT_NE(ftruncate(file_.get(), 0), 0);
  EXPECT_NE(ftruncate(file_.get(), kMiB), 0);
}

TEST_F(Ring, Trap12ALengthRewrittenWhileItIsReadIsNeverTrusted) {
  ASSERT_TRUE(PushWrite(1));
  const std::jthread rewriter([this](const std::stop_token& stop) {
    for (std::uint64_t turn = 0; !stop.stop_requested(); ++turn) {
      const std::uint64_t length = turn % 2 == 0 ? kSectorBytes : kSize / 2;
      memory_.CopyIn(sizeof(RingRecord) + offsetof(RingRecord, length), BytesOf(length));
    }
  });
  for (int taken = 0, refused = 0; taken < 5000 || refused < 5000;) {
    RingReader reader(Map());
    reader.Look();
    ASSERT_OK(reader.Next(payload_));
    const auto record = reader.Next(payload_);
    ++(record ? taken : refused);
    if (!record) continue;
    ASSERT_EQ((*record)->length, kSectorBytes);
    ASSERT_EQ(payload_.size(), kSectorBytes);
  }
}

TEST_F(Ring, Trap12WhateverItHoldsTheReaderGivesOnlyAWellFormedHistory) {
  std::mt19937_64 random(12);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    const Fd file = *RingMemory::Create(kCapacity);
    RingWriter writer(*RingMemory::Map(file));
    ASSERT_TRUE(writer.TryPush({.kind = RingKind::kStart, .length = kSize}));
    for (std::uint64_t n = 1; n <= 3; ++n) {
      ASSERT_TRUE(writer.TryPush({RingKind::kZero, 0, n, 0, n * kBlockBytes, kBlockBytes}));
    }
    const RingMemory memory = *RingMemory::Map(file);
    memory.CopyIn(random() % writer.pushed_bytes(), BytesOf(static_cast<std::uint8_t>(random())));
    if (round % 10 == 0) memory.header().head = random() >> (random() % 64);
    RingReader reader(*RingMemory::Map(file));
    reader.Look();
    std::uint64_t size = 0;
    for (auto record = reader.Next(payload_);; record = reader.Next(payload_)) {
      refused += record ? 0 : 1;
      if (!record || !*record) break;
      const RingRecord& taken = **record;
      const bool change = taken.kind == RingKind::kWrite || taken.kind == RingKind::kZero;
      if (!change) size = taken.length;
      ASSERT_LE(size, kVolumeBytesMax);
      ASSERT_TRUE(!change || (taken.offset <= size && taken.length <= size - taken.offset));
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(AgentSocket, MessagesHaveTheirGoldenBytes) {
  const AgentHeader header{.op = AgentOp::kActivate,
                           .flags = AgentHeader::kReply,
                           .id = 7,
                           .body_bytes = 32,
                           .status = 5};
  EXPECT_EQ(Hex(BytesOf(header)), "41524b4101000601070000002000000005000000");
  const ActivateRequest request{{VolumeId(1), WriterEpoch(2), 3}, 1, 4, 1};
  EXPECT_EQ(Hex(AsBytes(EncodeBody(request))),
            "0100000000000000020000000000000003000000000000000100000000000000"
            "04000000000000000100000000000000");
}

TEST(CatchUp, ItsProgressHasItsGoldenBytesAndAnyOtherMeansEverything) {
  RangeSet dirty;
  dirty.Add({512, 512});
  dirty.Add({4096, 512});
  std::string resume = EncodeResume(dirty);
  EXPECT_EQ(Hex(AsBytes(resume)), "41524b550100000000020000000000000010000000000000");
  EXPECT_EQ(DecodeResume(resume), (ByteRange{512, 4096}));
  resume[4] = 2;
  EXPECT_EQ(DecodeResume(resume), (ByteRange{0, kVolumeBytesMax}));
}

TEST(Feed, StaysWithinItsBudgetAndGivesBackWhatItSpooled) {
  FeedBudget budget{.spool_folder = std::filesystem::temp_directory_path(),
                    .memory_bytes_max = 1000,
                    .spool_bytes_max = 5000};
  const auto batch = [](std::uint64_t number, std::uint32_t lane) {
    return std::string(100 + lane, static_cast<char>(2 * number + lane));
  };
  {
    Feed feed(budget, 2);
    feed.Jump({}, "start");
    while (feed.end() < 100) {
      feed.Append({batch(feed.end(), 0), batch(feed.end(), 1)}, {});
      ASSERT_LE(budget.memory_bytes, budget.memory_bytes_max);
      ASSERT_LE(budget.spool_bytes, budget.spool_bytes_max);
    }
    EXPECT_EQ(feed.end() - feed.begin(), 4U + 24U);
    for (std::uint64_t number = feed.begin(); number < feed.end(); ++number) {
      for (const std::uint32_t lane : {0, 1})
        EXPECT_EQ(**feed.Load(number, lane), batch(number, lane));
    }
  }
  EXPECT_EQ(budget.memory_bytes + budget.spool_bytes, 0U);
}

}  // namespace
}  // namespace ark
