#pragma once

// Passes the requests of one ublk device to libark. One thread serves all its queues, since one
// sequencer numbers a volume's writes. It neither allocates nor locks for a request.
//
// A request is answered only once libark has, so if the process dies at any moment, the kernel
// still has every request that is not durable, and repeats it to the next server.

#include <ark/ark.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "frontends/ublk/driver.h"

namespace ark::ublk {

class Server {
 public:
  // The device is new, or its recovery has begun.
  static Result<std::unique_ptr<Server>> Open(const ublksrv_ctrl_dev_info& info, ark_client& client,
                                              ark_volume& volume);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() = default;

  // Serves until the disk is removed, or until SIGTERM or SIGINT, which must be blocked. Then it
  // closes the volume. `on_live` is called once the disk can be used.
  Status Run(const Driver& driver, const std::function<void()>& on_live);

 private:
  struct Unmap {
    void operator()(std::byte* memory) const;
    std::size_t bytes;
  };
  using Memory = std::unique_ptr<std::byte, Unmap>;
  // One place in one queue.
  struct Slot {
    Server* server;
    std::uint16_t queue;
    std::uint16_t tag;
    const ublksrv_io_desc* request;  // The kernel fills it in.
    std::byte* buffer;
    std::int32_t transfer_bytes = 0;
  };

  Server(const ublksrv_ctrl_dev_info& info, ark_client& client, ark_volume& volume)
      : info_(info), client_(client), volume_(volume) {}
  Status MapQueue(std::uint16_t queue);
  void Watch(int fd, std::uint64_t event);
  void Fetch(const Slot& slot, unsigned command, std::int32_t result);
  void Begin(Slot& slot);
  static void OnDone(void* context, int result, const char* message);
  void OnEvent(std::uint64_t event, int result, const std::function<void()>& on_live);
  void Close(Status outcome);
  void KeepOnePlaceFree();

  const ublksrv_ctrl_dev_info info_;
  ark_client& client_;
  ark_volume& volume_;
  Fd file_;
  Fd signals_;
  Fd tunable_;
  const std::string places_ = std::to_string(info_.queue_depth - 1);
  std::vector<Memory> memory_;
  std::vector<Slot> slots_;
  __kernel_timespec close_limit_{.tv_sec = 10};
  bool closing_ = false;
  bool closed_ = false;
  Status outcome_;
  std::string last_failure_;
  Ring ring_;  // Last, since the kernel uses the rest until it is gone.
};

}  // namespace ark::ublk
