#include "frontends/ublk/driver.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <sys/utsname.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "base/clock.h"
#include "base/units.h"

namespace ark::ublk {
namespace {

constexpr std::uint16_t kQueueDepth = 128;
// Every place in a queue has a buffer of this size, which takes memory only once it is used.
constexpr std::uint32_t kTransferBytesMax = 512 * kKiB;
// A request that frees more would hold its place for long.
constexpr std::uint32_t kZeroBytesMax = 256 * kMiB;
// Since Linux 6.9; Debian 12's header is older.
constexpr unsigned kDeleteWithoutWaiting = 0x14;
// The kernel may notice a server's death only when a request times out, after 30 s.
constexpr Duration kQuiesceLimit = 75s;
constexpr std::size_t kEntryBytes = 128;

template <typename Command>
void Queue(io_uring& ring, const Fd& file, unsigned opcode, const Command& command,
           std::uint64_t user_data) {
  io_uring_sqe* entry = io_uring_get_sqe(&ring);
  ARK_CHECK(entry != nullptr);
  auto* bytes = reinterpret_cast<std::byte*>(entry);
  std::memset(bytes, 0, kEntryBytes);
  entry->opcode = IORING_OP_URING_CMD;
  entry->fd = file.get();
  entry->cmd_op = opcode;
  entry->user_data = user_data;
  std::memcpy(bytes + offsetof(io_uring_sqe, cmd), &command, sizeof command);
}

Error NoSupport(std::string_view finding) {
  utsname system{};
  uname(&system);
  return {ErrorCode::kUnsupported,
          fmt::format("{}. Mapping needs Linux 6.4 or later with CONFIG_BLK_DEV_UBLK, and "
                      "'modprobe ublk_drv'; this is Linux {}. On Debian 12, install "
                      "linux-image-amd64 from bookworm-backports",
                      finding, &system.release[0])};
}

Error NeedsRoot() { return {ErrorCode::kDenied, "only root may use ublk devices; run it as root"}; }

Status Outcome(int failure, std::string_view doing, std::uint32_t device) {
  if (failure == 0) return {};
  if (failure == EPERM) return NeedsRoot();
  return Error::FromErrno(failure == ENODEV ? ENOENT : failure,
                          fmt::format("{} {}", doing, DiskPath(device)));
}

}  // namespace

void CloseRing::operator()(io_uring* ring) const {
  io_uring_queue_exit(ring);
  delete ring;
}

Result<Ring> OpenRing(unsigned entries) {
  auto ring = std::make_unique<io_uring>();
  const int result = io_uring_queue_init(entries, ring.get(), IORING_SETUP_SQE128);
  if (result == -EINVAL) return NoSupport("this kernel's io_uring is too old");
  if (result < 0) return Error::FromErrno(-result, "creating an io_uring");
  return Ring(ring.release());
}

// Kernels may be built to know the commands only as ioctl numbers.
void QueueCommand(io_uring& ring, const Fd& file, unsigned number, const ublksrv_ctrl_cmd& command,
                  std::uint64_t user_data) {
  const bool reads = number == UBLK_CMD_GET_DEV_INFO || number == kDeleteWithoutWaiting;
  Queue(ring, file, _IOC(reads ? _IOC_READ : _IOC_READ | _IOC_WRITE, 'u', number, sizeof command),
        command, user_data);
}

void QueueCommand(io_uring& ring, const Fd& file, unsigned number, const ublksrv_io_cmd& command,
                  std::uint64_t user_data) {
  Queue(ring, file, _IOWR('u', number, ublksrv_io_cmd), command, user_data);
}

std::string DiskPath(std::uint32_t device) { return fmt::format("/dev/ublkb{}", device); }

Result<Driver> Driver::Open() {
  Fd file(open(kPath, O_RDWR | O_CLOEXEC));
  if (!file.valid()) {
    if (errno == ENOENT || errno == ENODEV) return NoSupport("there is no /dev/ublk-control");
    return errno == EACCES ? NeedsRoot() : Error::FromErrno(errno, kPath);
  }
  ARK_ASSIGN(Ring ring, OpenRing(2));
  return Driver(std::move(file), std::move(ring));
}

int Driver::Ask(unsigned number, std::uint32_t device, void* data, std::size_t bytes) {
  const ublksrv_ctrl_cmd command{.dev_id = device,
                                 .queue_id = UINT16_MAX,
                                 .len = static_cast<std::uint16_t>(bytes),
                                 .addr = reinterpret_cast<std::uintptr_t>(data)};
  QueueCommand(*ring_, file_, number, command, 0);
  io_uring_cqe* completion = nullptr;
  while (io_uring_peek_cqe(ring_.get(), &completion) != 0) {
    const int waited = io_uring_submit_and_wait(ring_.get(), 1);
    ARK_CHECK(waited >= 0 || waited == -EINTR || waited == -EAGAIN);
  }
  const int result = completion->res;
  io_uring_cqe_seen(ring_.get(), completion);
  return result < 0 ? -result : 0;
}

Result<ublksrv_ctrl_dev_info> Driver::Add(std::uint16_t queues, std::uint64_t token) {
  // Repeating a write is safe: the next server first fences the last one's.
  constexpr std::uint64_t kFlags = UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE;
  ublksrv_ctrl_dev_info info{.nr_hw_queues = queues,
                             .queue_depth = kQueueDepth,
                             .max_io_buf_bytes = kTransferBytesMax,
                             .dev_id = UINT32_MAX,
                             .flags = kFlags,
                             .ublksrv_flags = token};
  const int failure = Ask(UBLK_CMD_ADD_DEV, info.dev_id, &info, sizeof info);
  if (failure == EPERM) return NeedsRoot();
  if (failure == ENODEV || failure == EOPNOTSUPP) return NoSupport("this kernel's ublk is too old");
  if (failure == EACCES) {
    return Error(ErrorCode::kNoSpace,
                 "the kernel allows no more ublk devices; unmap one, or raise "
                 "/sys/module/ublk_drv/parameters/ublks_max");
  }
  if (failure != 0) return Error::FromErrno(failure, "adding a ublk device");
  return info;
}

Status Driver::SetShape(std::uint32_t device, std::uint64_t size, bool read_only) {
  // With no volatile cache, since a write is durable when it ends.
  ublk_params shape{.len = sizeof shape,
                    .types = UBLK_PARAM_TYPE_BASIC,
                    .basic = {.attrs = read_only ? UBLK_ATTR_READ_ONLY : 0U,
                              .logical_bs_shift = 9,
                              .physical_bs_shift = 12,
                              .io_opt_shift = 12,
                              .io_min_shift = 12,
                              .max_sectors = kTransferBytesMax / kSectorBytes,
                              .dev_sectors = size / kSectorBytes}};
  if (!read_only) {
    shape.types |= UBLK_PARAM_TYPE_DISCARD;
    shape.discard = {.discard_granularity = kBlockBytes,
                     .max_discard_sectors = kZeroBytesMax / kSectorBytes,
                     .max_write_zeroes_sectors = kZeroBytesMax / kSectorBytes,
                     .max_discard_segments = 1};
  }
  return Outcome(Ask(UBLK_CMD_SET_PARAMS, device, &shape, sizeof shape), "shaping", device);
}

Result<ublksrv_ctrl_dev_info> Driver::Describe(std::uint32_t device) {
  ublksrv_ctrl_dev_info info{};
  ARK_TRY(Outcome(Ask(UBLK_CMD_GET_DEV_INFO, device, &info, sizeof info), "asking about", device));
  return info;
}

Status Driver::BeginRecovery(std::uint32_t device) {
  const BootTime deadline = SystemClock().Now() + kQuiesceLimit;
  int failure = 0;
  while ((failure = Ask(UBLK_CMD_START_USER_RECOVERY, device)) == EBUSY &&
         SystemClock().Now() < deadline) {
    std::this_thread::sleep_for(10ms);
  }
  // It has begun already, for a server that then died.
  return Outcome(failure == EINVAL ? 0 : failure, "recovering", device);
}

Status Driver::Stop(std::uint32_t device) {
  return Outcome(Ask(UBLK_CMD_STOP_DEV, device), "stopping", device);
}

// The older command waits until nobody has the disk open.
Status Driver::Delete(std::uint32_t device) {
  int failure = Ask(kDeleteWithoutWaiting, device);
  if (failure != 0 && failure != ENODEV) failure = Ask(UBLK_CMD_DEL_DEV, device);
  return Outcome(failure == ENODEV ? 0 : failure, "deleting", device);
}

}  // namespace ark::ublk
