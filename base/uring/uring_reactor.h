#pragma once

#include <coroutine>
#include <memory>
#include <span>

#include "base/buffer.h"
#include "base/reactor.h"
#include "base/result.h"
#include "base/spinner.h"

// NOLINTBEGIN(readability-identifier-naming)
struct io_uring;
struct io_uring_sqe;
struct io_uring_cqe;
// NOLINTEND(readability-identifier-naming)

namespace ark {

// The reactor for a thread with a device: one system call for each turn submits its file IO and
// waits for that, its sockets and its timers. Created, used and destroyed on one thread.
class UringReactor final : public Reactor {
  struct Request;

 public:
  // A submitted call. Awaiting it gives the kernel's result: a count of bytes, or minus an errno.
  // If it is destroyed first, the call goes on, and keeps its buffers.
  class [[nodiscard]] Call {
   public:
    explicit Call(Request& request) : request_(&request) {}
    Call(Call&& other) noexcept : request_(std::exchange(other.request_, nullptr)) {}
    Call& operator=(Call&&) = delete;
    ~Call();

    // NOLINTBEGIN(readability-identifier-naming)
    bool await_ready() const;
    void await_suspend(std::coroutine_handle<> waiter) const;
    int await_resume() const;
    // NOLINTEND(readability-identifier-naming)

   private:
    Request* request_;
  };

  // After each event it polls for `spin` before it sleeps, and beyond that as a Spinner says.
  static Result<std::unique_ptr<UringReactor>> Create(Duration spin = {},
                                                      const Clock& clock = SystemClock());
  // Waits for the calls in flight.
  ~UringReactor() override;

  void Poll(bool wait) override;

  Call Read(int fd, std::uint64_t offset, const Buffer& into);
  Call Write(int fd, std::uint64_t offset, std::span<const Buffer> parts);
  Call SyncData(int fd);

 private:
  UringReactor(const Clock& clock, std::unique_ptr<io_uring> ring, Duration spin);
  void Arm(int fd, std::uint64_t token) override;
  void Disarm(int fd, std::uint64_t token) override;

  io_uring_sqe* NextEntry();
  Call Submit(std::uint8_t opcode, int fd, std::uint64_t offset, std::span<const Buffer> parts);
  void Await();
  void Spin(const Spinner& spinner);
  void Enter(bool wait);
  void Complete(const io_uring_cqe& completion);

  std::unique_ptr<io_uring> ring_;
  Duration spin_;
  BootTime spin_until_;
  std::size_t calls_in_flight_ = 0;
  // Waits for the device and for peers differ in length, and are judged apart.
  Spinner device_spinner_{300us};
  Spinner peer_spinner_{400us};
};

}  // namespace ark
