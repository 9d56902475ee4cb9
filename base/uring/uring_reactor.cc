#include "base/uring/uring_reactor.h"

#include <liburing.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/recycler.h"

namespace ark {
namespace {

constexpr unsigned kSubmissions = 256;
// The kernel keeps whatever does not fit, more slowly.
constexpr unsigned kCompletions = 2048;
// A completion's user data is a watch's token, which is odd, a Request, or this.
constexpr std::uint64_t kIgnored = 0;

// Passing conditions: the entries stay queued for the next turn.
void CheckEntered(int result) {
  ARK_CHECK(result >= 0 || result == -ETIME || result == -EINTR || result == -EAGAIN ||
            result == -EBUSY || result == -ENOMEM);
}

}  // namespace

// In one piece of recycled memory with its buffers and their iovecs, which follow it.
struct UringReactor::Request {
  static std::size_t BytesFor(std::size_t count) {
    return sizeof(Request) + count * (sizeof(Buffer) + sizeof(iovec));
  }
  static Request& Create(std::span<const Buffer> parts) {
    auto* request = new (TakeMemory(BytesFor(parts.size()))) Request{.count = parts.size()};
    std::uninitialized_copy(parts.begin(), parts.end(), request->buffers());
    std::ranges::transform(parts, request->vectors(),
                           [](const Buffer& part) { return iovec{part.data(), part.size()}; });
    return *request;
  }
  void Destroy() {
    std::destroy_n(buffers(), count);
    ReturnMemory(this, BytesFor(count));
  }
  Buffer* buffers() { return reinterpret_cast<Buffer*>(this + 1); }
  iovec* vectors() { return reinterpret_cast<iovec*>(buffers() + count); }

  std::size_t count = 0;
  std::coroutine_handle<> waiter{};
  int result = 0;
  bool done = false;
  bool abandoned = false;
};

UringReactor::Call::~Call() {
  if (request_ == nullptr) return;
  request_->abandoned = true;
  if (request_->done) request_->Destroy();
}

bool UringReactor::Call::await_ready() const { return request_->done; }
void UringReactor::Call::await_suspend(std::coroutine_handle<> waiter) const {
  request_->waiter = waiter;
}
int UringReactor::Call::await_resume() const { return request_->result; }

Result<std::unique_ptr<UringReactor>> UringReactor::Create(Duration spin, const Clock& clock) {
  // From Linux 6.1 on, completions are worked off when we ask, and do not interrupt the thread.
  constexpr std::array<unsigned, 2> kModes = {
      IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG |
          IORING_SETUP_SUBMIT_ALL,
      0};
  auto ring = std::make_unique<io_uring>();
  int result = 0;
  for (const unsigned mode : kModes) {
    io_uring_params params{};
    params.flags = mode | IORING_SETUP_CQSIZE;
    params.cq_entries = kCompletions;
    result = io_uring_queue_init_params(kSubmissions, ring.get(), &params);
    if (result != -EINVAL) break;
  }
  if (result < 0) {
    return Error::FromErrno(-result, "setting up io_uring (a container or sysctl may forbid it)");
  }
  // This feature came with multishot polls.
  if ((ring->features & IORING_FEAT_RSRC_TAGS) == 0) {
    io_uring_queue_exit(ring.get());
    return Error(ErrorCode::kUnsupported, "this kernel's io_uring is too old; use Linux 6.1");
  }
  return std::unique_ptr<UringReactor>(new UringReactor(clock, std::move(ring), spin));
}

UringReactor::UringReactor(const Clock& clock, std::unique_ptr<io_uring> ring, Duration spin)
    : Reactor(clock), ring_(std::move(ring)), spin_(spin) {}

UringReactor::~UringReactor() {
  // Even with none in flight, the last watches still hold their descriptors open.
  Poll(false);
  while (calls_in_flight_ > 0) Poll(true);
  io_uring_queue_exit(ring_.get());
}

void UringReactor::Poll(bool wait) {
  // What is ready now may be all that the caller is waiting for.
  wait = wait && !HasReady() && (spin_ == Duration() || Now() >= spin_until_);
  RunReady();
  if (wait) {
    Await();
  } else {
    Enter(false);
  }
  const unsigned count = io_uring_cq_ready(ring_.get());
  for (unsigned i = 0; i < count; ++i) {
    io_uring_cqe* next = nullptr;
    ARK_CHECK(io_uring_peek_cqe(ring_.get(), &next) == 0);
    const io_uring_cqe completion = *next;
    io_uring_cqe_seen(ring_.get(), next);
    Complete(completion);
  }
  RunDue();
  if (count > 0 && spin_ != Duration()) spin_until_ = Now() + spin_;
}

void UringReactor::Await() {
  Spinner& spinner = calls_in_flight_ > 0 ? device_spinner_ : peer_spinner_;
  const BootTime now = Now();
  spinner.Begin(now);
  if (spinner.ShouldSpin(now)) Spin(spinner);
  if (io_uring_cq_ready(ring_.get()) == 0 || io_uring_sq_ready(ring_.get()) > 0) Enter(true);
  spinner.End(Now());
}

void UringReactor::Spin(const Spinner& spinner) {
  const BootTime deadline = NextDeadline().value_or(BootTime::max());
  const auto kernel_has_work = [this] {
    return (IO_URING_READ_ONCE(*ring_->sq.kflags) & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW)) !=
           0;
  };
  for (BootTime now = Now(); now < deadline && spinner.ShouldSpin(now); now = Now()) {
    if (io_uring_sq_ready(ring_.get()) > 0 || kernel_has_work()) Enter(false);
    if (io_uring_cq_ready(ring_.get()) > 0) return;
    Spinner::GiveWay(clock());
  }
}

void UringReactor::Enter(bool wait) {
  const std::optional<BootTime> deadline = wait ? NextDeadline() : std::nullopt;
  const Duration delay = deadline ? *deadline - Now() : Duration::max();
  if (!wait || delay <= Duration()) {
    CheckEntered(io_uring_submit_and_get_events(ring_.get()));
  } else if (!deadline) {
    CheckEntered(io_uring_submit_and_wait(ring_.get(), 1));
  } else {
    __kernel_timespec limit{.tv_sec = delay / 1s, .tv_nsec = (delay % 1s).count()};
    io_uring_cqe* first = nullptr;
    CheckEntered(io_uring_submit_and_wait_timeout(ring_.get(), &first, 1, &limit, nullptr));
  }
}

void UringReactor::Complete(const io_uring_cqe& completion) {
  const std::uint64_t tag = completion.user_data;
  if (tag == kIgnored) return;
  if ((tag & 1) != 0) {
    if (completion.res > 0) Dispatch(tag, static_cast<std::uint32_t>(completion.res));
    // The kernel ends a multishot poll when the completion queue is full.
    if (const int fd = FdOf(tag); fd >= 0 && (completion.flags & IORING_CQE_F_MORE) == 0) {
      ARK_CHECK(completion.res != -EBADF && completion.res != -EINVAL);
      Arm(fd, tag);
    }
    return;
  }
  --calls_in_flight_;
  Request& request = *static_cast<Request*>(io_uring_cqe_get_data(&completion));
  request.result = completion.res;
  request.done = true;
  if (request.abandoned) {
    request.Destroy();
  } else if (request.waiter) {
    request.waiter.resume();
  }
}

io_uring_sqe* UringReactor::NextEntry() {
  for (;;) {
    if (io_uring_sqe* entry = io_uring_get_sqe(ring_.get())) return entry;
    CheckEntered(io_uring_submit(ring_.get()));
  }
}

void UringReactor::Arm(int fd, std::uint64_t token) {
  io_uring_sqe* entry = NextEntry();
  io_uring_prep_poll_multishot(entry, fd, POLLIN | POLLOUT | POLLRDHUP);
  io_uring_sqe_set_data64(entry, token);
}

void UringReactor::Disarm(int /*fd*/, std::uint64_t token) {
  // Unlike a poll's removal, a cancellation cannot lose a race with an event.
  io_uring_sqe* entry = NextEntry();
  io_uring_prep_cancel64(entry, token, 0);
  io_uring_sqe_set_data64(entry, kIgnored);
}

UringReactor::Call UringReactor::Submit(std::uint8_t opcode, int fd, std::uint64_t offset,
                                        std::span<const Buffer> parts) {
  Request& request = Request::Create(parts);
  io_uring_sqe* entry = NextEntry();
  if (opcode == IORING_OP_FSYNC) {
    io_uring_prep_fsync(entry, fd, IORING_FSYNC_DATASYNC);
  } else {
    io_uring_prep_rw(opcode, entry, fd, request.vectors(), static_cast<unsigned>(parts.size()),
                     offset);
  }
  io_uring_sqe_set_data(entry, &request);
  ++calls_in_flight_;
  return Call(request);
}

UringReactor::Call UringReactor::Read(int fd, std::uint64_t offset, const Buffer& into) {
  return Submit(IORING_OP_READV, fd, offset, {&into, 1});
}

UringReactor::Call UringReactor::Write(int fd, std::uint64_t offset,
                                       std::span<const Buffer> parts) {
  return Submit(IORING_OP_WRITEV, fd, offset, parts);
}

UringReactor::Call UringReactor::SyncData(int fd) { return Submit(IORING_OP_FSYNC, fd, 0, {}); }

}  // namespace ark
