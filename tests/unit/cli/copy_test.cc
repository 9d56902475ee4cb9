#include "restore/copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "tests/sim/fake_clock.h"
#include "tests/support/results.h"

namespace ark {
namespace {

// Both ends of a copy in memory. Requests take a random time, so they finish out of order.
class MemoryEnds final : public CopySource, public CopyTarget {
 public:
  MemoryEnds(Loop& loop, std::uint64_t seed) : loop_(loop), random_(seed) {
    from.resize(24 * kMiB + 512 * (seed % 8));
    to.resize(from.size());
    for (std::uint64_t offset = 0; offset < from.size();) {
      const std::uint64_t length =
          std::min(512 * (1 + random_() % (1U << (random_() % 13))), from.size() - offset);
      const std::uint64_t kind = random_() % 3;
      // Some of the data is zeros.
      if (kind == 0)
        std::fill_n(&from[offset], length, static_cast<std::byte>(1 + random_() % 255));
      extents_.push_back({{offset, length}, kind == 2 ? BlockState::kAbsent : BlockState::kData});
      offset += length;
    }
  }

  std::uint64_t size() const override { return from.size(); }
  Task<Result<std::vector<Extent>>> Map(ByteRange range) override {
    const auto first = std::ranges::find(extents_, range.offset,
                                         [](const Extent& each) { return each.range.offset; });
    co_return std::vector(first, first + std::min<std::ptrdiff_t>(5, extents_.end() - first));
  }
  Task<Status> Read(std::uint64_t offset, MutableBytes into) override {
    ARK_CO_TRY(co_await Serve());
    std::copy_n(&from[offset], into.size(), into.begin());
    read_bytes += into.size();
    co_return Status();
  }
  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    EXPECT_GE(offset, std::exchange(written_end_, offset + data.size()));
    ARK_CO_TRY(co_await Serve());
    std::ranges::copy(data.bytes(), &to[offset]);
    co_return Status();
  }
  Task<Status> Finish() override { co_return Status(); }

  std::vector<std::byte> from;
  std::vector<std::byte> to;
  std::uint64_t read_bytes = 0;
  int requests = 0;
  int failing_request = -1;
  int most_in_flight = 0;

 private:
  Task<Status> Serve() {
    const bool fails = requests++ == failing_request;
    most_in_flight = std::max(most_in_flight, ++in_flight_);
    co_await loop_.Sleep(1us * (random_() % 1000));
    --in_flight_;
    if (fails) co_return Error(ErrorCode::kIo, "injected");
    co_return Status();
  }

  Loop& loop_;
  std::mt19937_64 random_;
  std::vector<Extent> extents_;
  std::uint64_t written_end_ = 0;
  int in_flight_ = 0;
};

class CopyTest : public testing::Test {
 protected:
  Result<std::uint64_t> Copy(MemoryEnds& ends, CopyOptions options = {}) {
    return clock_.BlockOn(loop_, CopyData(loop_, ends, ends, std::move(options)));
  }

  FakeClock clock_;
  Loop loop_{clock_};
};

TEST_F(CopyTest, WritesExactlyTheBlocksThatAreNotZeros) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    MemoryEnds ends(loop_, seed);
    std::uint64_t data_bytes = 0;
    for (std::uint64_t at = 0; at < ends.size(); at += kBlockBytes) {
      const Bytes block(&ends.from[at], std::min(kBlockBytes, ends.size() - at));
      if (!IsAllZero(block)) data_bytes += block.size();
    }
    EXPECT_EQ(Copy(ends).value_or(0), data_bytes) << seed;
    EXPECT_TRUE(ends.to == ends.from) << seed;
    EXPECT_GT(ends.most_in_flight, 8);
  }
}

TEST_F(CopyTest, FailsIfAnyRequestDoes) {
  MemoryEnds whole(loop_, 1);
  ASSERT_OK(Copy(whole));
  for (const int request : {0, 20, whole.requests / 2, whole.requests - 1}) {
    MemoryEnds ends(loop_, 1);
    ends.failing_request = request;
    EXPECT_TRUE(FailsWith(Copy(ends), ErrorCode::kIo, "injected")) << request;
  }
}

TEST_F(CopyTest, KeepsToItsBandwidthLimit) {
  MemoryEnds ends(loop_, 1);
  const BootTime began = clock_.Now();
  ASSERT_OK(Copy(ends, {.bytes_per_second = kMiB}));
  EXPECT_NEAR(std::chrono::duration<double>(clock_.Now() - began).count(),
              static_cast<double>(ends.read_bytes) / kMiB, 0.1);
}

}  // namespace
}  // namespace ark
