#include "base/loop.h"

#include <thread>

#include "base/epoll_reactor.h"
#include "base/mailbox.h"
#include "tests/support/results.h"

namespace ark {
namespace {

class LoopTest : public testing::Test {
 protected:
  std::unique_ptr<EpollReactor> reactor_ = std::move(*EpollReactor::Create());
  WaitQueue queue_{*reactor_};
  std::string trace_;

  Task<Result<int>> Step(char name, bool fail) {
    trace_ += name;
    co_await queue_.Wait();
    trace_ += static_cast<char>(std::toupper(name));
    if (fail) co_return Error(ErrorCode::kIo, "failed");
    co_return 7;
  }
  Task<Status> TwoSteps() {
    ARK_CO_ASSIGN(const int value, co_await Step('a', false));
    EXPECT_EQ(value, 7);
    ARK_CO_TRY(co_await Step('b', true));
    co_return {};
  }
  Task<> Discard(char name) { (void)co_await Step(name, false); }
  void WakeAll() {
    queue_.WakeAll();
    reactor_->RunReady();
  }
};

TEST_F(LoopTest, TasksStartAtOnceAndResumeInOrderFromTheLoop) {
  const auto first = Step('a', false);
  const auto second = Step('b', false);
  queue_.WakeAll();
  EXPECT_EQ(trace_, "ab");
  reactor_->RunReady();
  EXPECT_EQ(trace_, "abAB");
}

TEST_F(LoopTest, ErrorsPassUpThroughTasks) {
  auto task = TwoSteps();
  WakeAll();
  WakeAll();
  EXPECT_TRUE(FailsWith(reactor_->BlockOn(std::move(task)), ErrorCode::kIo));
}

TEST_F(LoopTest, ACancelledTaskNeverResumesEvenIfWoken) {
  TaskScope scope;
  scope.Spawn(Discard('a'));
  queue_.WakeAll();
  scope.Spawn(Discard('b'));
  scope.CancelAll();
  scope.Spawn(Discard('c'));
  WakeAll();
  EXPECT_EQ(trace_, "abcC");
  EXPECT_TRUE(scope.empty());
}

TEST_F(LoopTest, WaitForEndsByWakingOrByItsLimit) {
  const auto woken = queue_.WaitFor(3600s);
  reactor_->BlockOn(queue_.WaitFor(1ms));
  EXPECT_TRUE(woken.running());
  WakeAll();
  EXPECT_FALSE(woken.running());
  EXPECT_FALSE(reactor_->NextDeadline());
}

TEST_F(LoopTest, AMailboxDeliversEverythingInOrder) {
  Mailbox mailbox(*reactor_);
  int next = 0;
  const std::jthread sender([&] {
    for (int i = 0; i < 10000; ++i) mailbox.Post([&next, i] { EXPECT_EQ(next++, i); });
  });
  reactor_->RunUntil([&] { return next == 10000; });
}

}  // namespace
}  // namespace ark
