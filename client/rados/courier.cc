#include "client/rados/courier.h"

#include <fmt/core.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

namespace ark::ceph {
namespace {

constexpr int kHelpersMax = 64;
constexpr Duration kExitPatience = 2s;
constexpr Duration kExitRecheck = 1ms;

std::atomic<int>& Helpers() {
  static std::atomic<int> running;
  return running;
}

void* RunHelper(void* argument) {
  {
    const std::unique_ptr<std::function<void()>> work(
        static_cast<std::function<void()>*>(argument));
    (*work)();
  }
  --Helpers();
  return nullptr;
}

}  // namespace

bool StartHelper(std::function<void()> work, bool needed) {
  if (!needed && Helpers() >= kHelpersMax) return false;
  ++Helpers();
  // The library's threads inherit this mask. QEMU's signals are for its own.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  auto* argument = new std::function<void()>(std::move(work));
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, RunHelper, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (started) {
    pthread_detach(thread);
  } else {
    delete argument;
    --Helpers();
  }
  return started;
}

void AwaitHelpers() {
  for (Duration spent{}; Helpers() > 0 && spent < kExitPatience; spent += kExitRecheck) {
    std::this_thread::sleep_for(kExitRecheck);
  }
}

struct Courier::Inbox {
  std::mutex mutex;
  Mailbox* mailbox = nullptr;
};

void Courier::Errand::Finish(std::shared_ptr<Errand> errand) {
  const std::shared_ptr<Inbox> inbox = errand->inbox_;
  const std::scoped_lock lock(inbox->mutex);
  if (inbox->mailbox == nullptr) return;
  inbox->mailbox->Post([errand = std::move(errand)] {
    errand->done_ = true;
    if (errand->waiter_ != nullptr) errand->waiter_->WakeAll();
  });
}

Courier::Courier(Reactor& reactor)
    : loop_(reactor), mailbox_(reactor), inbox_(std::make_shared<Inbox>()) {
  inbox_->mailbox = &mailbox_;
}

Courier::~Courier() {
  const std::scoped_lock lock(inbox_->mutex);
  inbox_->mailbox = nullptr;
}

Task<Status> Courier::Await(Errand& errand, Duration limit) {
  WaitQueue finished(loop_);
  const auto leave = [](Errand* left) { left->waiter_ = nullptr; };
  const std::unique_ptr<Errand, decltype(leave)> waiting(&errand);
  errand.waiter_ = &finished;
  if (errand.done_) co_return Status();
  if (limit == Duration()) {
    co_await finished.Wait();
  } else {
    co_await finished.WaitFor(limit);
  }
  if (errand.done_) co_return Status();
  co_return Error(ErrorCode::kTimedOut,
                  fmt::format("Ceph did not answer within {} s; see `ceph status`", limit / 1s));
}

}  // namespace ark::ceph
