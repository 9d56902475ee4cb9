#pragma once

// The kernel's ublk driver, through /dev/ublk-control. Device N is served through /dev/ublkcN, and
// used as /dev/ublkbN.

#include <liburing.h>
#include <linux/ublk_cmd.h>

#include <cstdint>
#include <memory>
#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace ark::ublk {

struct CloseRing {
  void operator()(io_uring* ring) const;
};
// With the long entries that the driver's commands need.
using Ring = std::unique_ptr<io_uring, CloseRing>;
Result<Ring> OpenRing(unsigned entries);

// Queues one of the driver's commands, UBLK_CMD_* or UBLK_IO_*. The ring must have room.
void QueueCommand(io_uring& ring, const Fd& file, unsigned number, const ublksrv_ctrl_cmd& command,
                  std::uint64_t user_data);
void QueueCommand(io_uring& ring, const Fd& file, unsigned number, const ublksrv_io_cmd& command,
                  std::uint64_t user_data);

std::string DiskPath(std::uint32_t device);

// Its calls block.
class Driver {
 public:
  static constexpr const char* kPath = "/dev/ublk-control";
  // Without ublk, or the right to use it, the error says what is needed.
  static Result<Driver> Open();

  // A device whose requests wait while it has no server, and are repeated to the next. The kernel
  // keeps `token` as its `ublksrv_flags`, and gives it at most one queue for each CPU.
  Result<ublksrv_ctrl_dev_info> Add(std::uint16_t queues, std::uint64_t token);
  Status SetShape(std::uint32_t device, std::uint64_t size, bool read_only);
  // kNotFound if there is no such device.
  Result<ublksrv_ctrl_dev_info> Describe(std::uint32_t device);
  // Lets a new server in, once the kernel has finished with the old one.
  Status BeginRecovery(std::uint32_t device);
  // Removes the disk. It waits for the requests that a server holds, and fails all others.
  Status Stop(std::uint32_t device);
  Status Delete(std::uint32_t device);

  const Fd& file() const { return file_; }

 private:
  Driver(Fd file, Ring ring) : file_(std::move(file)), ring_(std::move(ring)) {}
  // Zero, or an errno.
  int Ask(unsigned number, std::uint32_t device, void* data = nullptr, std::size_t bytes = 0);

  Fd file_;
  Ring ring_;
};

}  // namespace ark::ublk
