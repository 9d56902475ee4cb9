#include "client/api/dispatcher.h"

namespace ark {

int Dispatcher::Start(Task<Status> work, ark_callback* done, void* context) {
  if (done != nullptr) {
    running_.Spawn(Track(std::move(work), done, context));
    return 0;
  }
  const Status status = reactor_.BlockOn(std::move(work));
  Submit();
  last_error_ = status ? "" : status.error().message();
  return status ? 0 : -status.error().ToErrno();
}

Task<> Dispatcher::Track(Task<Status> work, ark_callback* done, void* context) {
  lone_ = ++running_count_ == 1;
  if (lone_) spinner_.Begin(reactor_.Now());
  Status status = co_await work;
  --running_count_;
  if (std::exchange(lone_, false)) spinner_.End(reactor_.Now());
  finished_.push_back({done, context, std::move(status)});
}

void Dispatcher::Submit() {
  reactor_.RunReady();
  if (OwesCallbacks()) alarm_.Start(Duration::zero());
  reactor_.Kick();
}

int Dispatcher::Poll(Duration limit) {
  if (limit == Duration::zero() || running_.empty()) {
    reactor_.Poll(false);
  } else {
    Wait(limit);
  }
  const int count = Deliver();
  Submit();
  return count;
}

void Dispatcher::Wait(Duration limit) {
  // Longer limits could overflow the deadline, and nobody can tell them from none.
  constexpr Duration kLimitMax = std::chrono::years(100);
  const bool limited = limit > Duration::zero() && limit < kLimitMax;
  Timer deadline(reactor_, [] {});
  if (limited) deadline.Start(limit);
  const auto over = [&] { return OwesCallbacks() || (limited && !deadline.running()); };
  while (!over() && ExpectsReply()) {
    Spinner::GiveWay(reactor_.clock());
    reactor_.Poll(false);
  }
  reactor_.RunUntil(over);
}

int Dispatcher::Deliver() {
  // Only those owed now: callbacks whose next request fails at once must not keep us here for ever.
  const std::size_t owed = finished_.size() - delivered_;
  std::size_t count = 0;
  for (; count < owed && OwesCallbacks(); ++count) {
    const auto [done, context, status] = std::move(finished_[delivered_++]);
    done(context, status ? 0 : -status.error().ToErrno(),
         status ? "" : status.error().message().c_str());
  }
  finished_.erase(finished_.begin(), finished_.begin() + static_cast<std::ptrdiff_t>(delivered_));
  delivered_ = 0;
  return static_cast<int>(count);
}

}  // namespace ark
