#include <ark/ark.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <random>

#include "tests/unit/api/fake_client.h"

namespace ark {
namespace {

constexpr std::uint64_t kSize = 64 * kKiB;
constexpr Duration kNever = 3600s;

struct Outcome {
  static void Record(void* context, int result, const char* message) {
    auto& outcome = *static_cast<Outcome*>(context);
    ++outcome.calls;
    outcome.result = result;
    outcome.message = message;
    if (outcome.then) outcome.then();
  }

  int calls = 0;
  int result = 1;
  std::string message;
  std::function<void()> then;
};

// Cuts `bytes` at arbitrary places, some pieces being empty.
std::vector<iovec> Cut(std::string& bytes, std::mt19937& random) {
  std::vector<iovec> pieces;
  for (std::size_t done = 0; done < bytes.size(); done += pieces.back().iov_len) {
    const std::size_t length = random() % 4 == 0 ? 0 : random() % 1500;
    pieces.push_back({&bytes[done], std::min(length, bytes.size() - done)});
  }
  return pieces;
}

class ApiTest : public testing::Test {
 protected:
  void SetUp() override {
    cluster_ = {};
    ASSERT_EQ(ark_client_create(nullptr, &client_), 0);
    ASSERT_EQ(ark_create(client_, "disk", kSize, nullptr, nullptr), 0);
    const ark_open_options options{.struct_size = sizeof options, .flags = ARK_OPEN_ACTIVATE};
    ASSERT_EQ(ark_open(client_, "disk", &options, &volume_, nullptr, nullptr), 0);
  }
  void TearDown() override { ark_client_destroy(client_); }

  // Blocks without an outcome.
  int Write(std::uint64_t offset, char fill, Outcome* outcome = nullptr) {
    std::string sector(kSectorBytes, fill);
    const iovec piece{sector.data(), sector.size()};
    const int result = ark_writev(volume_, offset, &piece, 1,
                                  outcome == nullptr ? nullptr : Outcome::Record, outcome);
    std::ranges::fill(sector, '!');
    return result;
  }

  char Stored(std::uint64_t offset) { return static_cast<char>(cluster_.volumes["disk"][offset]); }

  // As an event loop does: ark_poll() only when the descriptor asks for it.
  void RunUntilCalled(const Outcome& outcome) {
    while (outcome.calls == 0) {
      pollfd wait{.fd = ark_client_fd(client_), .events = POLLIN};
      ASSERT_EQ(poll(&wait, 1, 10'000), 1) << "the descriptor never became readable";
      ark_poll(client_, 0);
    }
  }

  FakeCluster& cluster_ = FakeCluster::Get();
  ark_client* client_ = nullptr;
  ark_volume* volume_ = nullptr;
};

TEST_F(ApiTest, VectorsOfAnyShapeReadWhatWasWritten) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::string model(kSize, '\0');
  for (int round = 0; round < 200; ++round) {
    std::string bytes((1 + random() % 8) * kSectorBytes, '?');
    const std::uint64_t offset = random() % 120 * kSectorBytes;
    const std::vector<iovec> pieces = Cut(bytes, random);
    if (round % 3 == 0) {
      std::ranges::generate(bytes, [&random] { return static_cast<char>(random()); });
      ASSERT_EQ(ark_writev(volume_, offset, pieces.data(), pieces.size(), nullptr, nullptr), 0);
      model.replace(offset, bytes.size(), bytes);
    } else {
      ASSERT_EQ(ark_readv(volume_, offset, pieces.data(), pieces.size(), nullptr, nullptr), 0);
      ASSERT_EQ(bytes, model.substr(offset, bytes.size())) << "round " << round;
    }
  }
}

TEST_F(ApiTest, WrittenDataAndReadVectorsAreCopiedByTheCall) {
  Outcome written;
  Write(0, 'a', &written);
  std::string sector(kSectorBytes, '?');
  iovec piece{sector.data(), sector.size()};
  Outcome read;
  ark_readv(volume_, 0, &piece, 1, Outcome::Record, &read);
  piece = {};
  ark_submit(client_);
  RunUntilCalled(read);
  EXPECT_EQ(sector, std::string(kSectorBytes, 'a'));
}

TEST_F(ApiTest, RequestsLeaveTogetherAtSubmit) {
  std::array<Outcome, 8> outcomes;
  for (Outcome& outcome : outcomes) Write(0, 'a', &outcome);
  EXPECT_EQ(cluster_.sends, 0);
  ark_submit(client_);
  EXPECT_EQ(cluster_.sends, 1);
  RunUntilCalled(outcomes.back());
  for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.calls, 1);
}

TEST_F(ApiTest, ARequestThatFailsAtOnceStillEndsThroughTheDescriptor) {
  Outcome outcome;
  EXPECT_EQ(Write(kSize, 'a', &outcome), 0);
  ark_submit(client_);
  EXPECT_EQ(outcome.calls, 0);
  RunUntilCalled(outcome);
  EXPECT_EQ(outcome.result, -ERANGE);
  EXPECT_EQ(outcome.message, "past the end");
}

TEST_F(ApiTest, ABlockingRequestLeavesOtherCallbacksToPoll) {
  Outcome outcome;
  Write(0, 'a', &outcome);
  ASSERT_EQ(Write(0, 'b'), 0);
  EXPECT_EQ(outcome.calls, 0);
  RunUntilCalled(outcome);
  EXPECT_EQ(Stored(0), 'b');
}

TEST_F(ApiTest, ABlockingFailureGivesErrnoAndMessage) {
  cluster_.failure = Error(ErrorCode::kNoSpace, "the pool is full");
  EXPECT_EQ(Write(0, 'a'), -ENOSPC);
  EXPECT_STREQ(ark_last_error(client_), "the pool is full");
  ark_volume* other = volume_;
  EXPECT_EQ(ark_open(client_, "nope", nullptr, &other, nullptr, nullptr), -ENOENT);
  EXPECT_EQ(other, nullptr);
  EXPECT_EQ(ark_open(client_, nullptr, nullptr, &other, nullptr, nullptr), -EINVAL);
}

TEST_F(ApiTest, CallbacksMayBlockPollAndClose) {
  Outcome first;
  Outcome second;
  first.then = [&] {
    EXPECT_EQ(Write(2 * kSectorBytes, 'c'), 0);
    ark_poll(client_, -1);
    EXPECT_EQ(second.calls, 1);
    EXPECT_EQ(ark_close(volume_, nullptr, nullptr), 0);
  };
  Write(0, 'a', &first);
  Write(kSectorBytes, 'b', &second);
  ark_poll(client_, -1);
  EXPECT_EQ(first.calls, 1);
  EXPECT_EQ(second.calls, 1);
  EXPECT_EQ(cluster_.writers, 0);
}

TEST_F(ApiTest, ACallbackThatAlwaysRetriesDoesNotTrapPoll) {
  Outcome outcome;
  outcome.then = [&] { Write(kSize, 'a', &outcome); };
  outcome.then();
  EXPECT_EQ(ark_poll(client_, -1), 1);
  EXPECT_EQ(ark_poll(client_, -1), 1);
}

TEST_F(ApiTest, PollReturnsAtItsTimeoutOrWithNothingToWaitFor) {
  EXPECT_EQ(ark_poll(client_, -1), 0);
  cluster_.latency = kNever;
  Outcome outcome;
  Write(0, 'a', &outcome);
  EXPECT_EQ(ark_poll(client_, 1), 0);
  EXPECT_EQ(ark_poll(client_, 1'000'000), 0);
}

TEST_F(ApiTest, CloseWaitsForRequestsAndLetsGo) {
  cluster_.latency = 1ms;
  Outcome outcome;
  Write(0, 'a', &outcome);
  ASSERT_EQ(ark_close(volume_, nullptr, nullptr), 0);
  EXPECT_EQ(Stored(0), 'a');
  EXPECT_EQ(cluster_.writers, 0);
  RunUntilCalled(outcome);
}

TEST_F(ApiTest, DestroyAbandonsRequestsWithoutCallingBack) {
  cluster_.latency = kNever;
  Outcome outcome;
  Write(0, 'a', &outcome);
  ark_close(volume_, Outcome::Record, &outcome);
  ark_submit(client_);
  ark_client_destroy(std::exchange(client_, nullptr));
  EXPECT_EQ(outcome.calls, 0);
}

TEST_F(ApiTest, OversizedAndOverflowingVectorsAreRefused) {
  const std::array<iovec, 2> wrapping{{{nullptr, kSectorBytes}, {nullptr, SIZE_MAX}}};
  EXPECT_EQ(ark_writev(volume_, 0, wrapping.data(), 2, nullptr, nullptr), -EINVAL);
  const iovec large{nullptr, ARK_TRANSFER_BYTES_MAX + kSectorBytes};
  EXPECT_EQ(ark_readv(volume_, 0, &large, 1, nullptr, nullptr), -EINVAL);
  EXPECT_EQ(ark_readv(volume_, 0, nullptr, 0, nullptr, nullptr), 0);
}

TEST_F(ApiTest, OptionsOfOlderAndNewerProgramsWork) {
  struct {
    ark_open_options known;
    std::uint64_t future;
  } options{{.struct_size = sizeof options, .flags = ARK_OPEN_BULK, .stall_limit_ns = 7}, 0};
  const auto open = [&] {
    ark_volume* opened = nullptr;
    return ark_open(client_, "disk", &options.known, &opened, nullptr, nullptr);
  };
  EXPECT_EQ(open(), 0);
  EXPECT_EQ(cluster_.options.stall_limit, Duration(7));
  options.future = 1;
  EXPECT_EQ(open(), -ENOTSUP);

  options.known.struct_size = offsetof(ark_open_options, stall_limit_ns);
  EXPECT_EQ(open(), 0);
  EXPECT_TRUE(cluster_.options.bulk);
  EXPECT_EQ(cluster_.options.stall_limit, Duration(0));
  options.known.flags = std::uint64_t{1} << 40;
  EXPECT_EQ(open(), -ENOTSUP);
  options.known.struct_size = 0;
  EXPECT_EQ(open(), -EINVAL);
}

TEST_F(ApiTest, BlockStatusMergesHolesAndStopsWhenFull) {
  ASSERT_EQ(Write(4 * kSectorBytes, 'a'), 0);
  std::array<ark_extent, 2> extents{};
  std::size_t count = extents.size();
  ASSERT_EQ(ark_block_status(volume_, 0, kSize, extents.data(), &count, nullptr, nullptr), 0);
  ASSERT_EQ(count, 2U);
  EXPECT_EQ(extents[0].length, 4 * kSectorBytes);
  EXPECT_EQ(extents[0].flags, ARK_EXTENT_HOLE);
  EXPECT_EQ(extents[1].offset, 4 * kSectorBytes);
  EXPECT_EQ(extents[1].length, kSectorBytes);
  EXPECT_EQ(extents[1].flags, 0U);
}

TEST_F(ApiTest, OnlyAPointHasATime) {
  std::int64_t time = 0;
  EXPECT_EQ(ark_point_time(volume_, &time), 0);
  ark_volume* point = nullptr;
  ASSERT_EQ(ark_open(client_, "disk@1.5", nullptr, &point, nullptr, nullptr), 0);
  EXPECT_EQ(ark_point_time(point, &time), 1);
  EXPECT_EQ(time, 1'500'000'000);
}

}  // namespace
}  // namespace ark
