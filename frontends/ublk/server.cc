#include "frontends/ublk/server.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/signalfd.h>

#include <cerrno>
#include <csignal>

#include "base/log.h"
#include "base/units.h"

namespace ark::ublk {
namespace {

// A completion's user data is one of these, or the index of a slot.
constexpr std::uint64_t kLive = UINT64_MAX;
constexpr std::uint64_t kClientReadable = kLive - 1;
constexpr std::uint64_t kSignal = kLive - 2;
constexpr std::uint64_t kCloseTimedOut = kLive - 3;
constexpr std::uint64_t kTuned = kLive - 4;
constexpr unsigned kOtherEvents = 5;

}  // namespace

void Server::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

Result<std::unique_ptr<Server>> Server::Open(const ublksrv_ctrl_dev_info& info, ark_client& client,
                                             ark_volume& volume) {
  std::unique_ptr<Server> server(new Server(info, client, volume));
  // Each slot and each other event has at most one entry outstanding.
  ARK_ASSIGN(server->ring_, OpenRing(info.nr_hw_queues * info.queue_depth + kOtherEvents));
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  server->signals_ = Fd(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!server->signals_.valid()) return Error::FromErrno(errno, "creating a signalfd");
  const std::string path = fmt::format("/dev/ublkc{}", info.dev_id);
  server->file_ = Fd(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!server->file_.valid()) return Error::FromErrno(errno, "opening " + path);
  for (std::uint16_t queue = 0; queue < info.nr_hw_queues; ++queue) {
    ARK_TRY(server->MapQueue(queue));
  }
  return server;
}

Status Server::MapQueue(std::uint16_t queue) {
  const auto map = [this](std::size_t bytes, int access, int flags, int fd,
                          std::size_t offset) -> Result<std::byte*> {
    void* memory = mmap(nullptr, bytes, access, flags, fd, static_cast<off_t>(offset));
    if (memory == MAP_FAILED) return Error::FromErrno(errno, "mapping a ublk queue");
    return memory_.emplace_back(static_cast<std::byte*>(memory), Unmap{bytes}).get();
  };
  const auto page = static_cast<std::size_t>(getpagesize());
  const auto table_bytes = [page](std::size_t depth) {
    return (depth * sizeof(ublksrv_io_desc) + page - 1) / page * page;
  };
  ARK_ASSIGN(const std::byte* table,
             map(table_bytes(info_.queue_depth), PROT_READ, MAP_SHARED | MAP_POPULATE, file_.get(),
                 UBLKSRV_CMD_BUF_OFFSET + queue * table_bytes(UBLK_MAX_QUEUE_DEPTH)));
  const std::size_t buffer_bytes = info_.max_io_buf_bytes;
  ARK_ASSIGN(std::byte* const buffers, map(info_.queue_depth * buffer_bytes, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  // Or small requests would make whole buffers resident.
  madvise(buffers, info_.queue_depth * buffer_bytes, MADV_NOHUGEPAGE);
  for (std::uint16_t tag = 0; tag < info_.queue_depth; ++tag) {
    slots_.push_back({this, queue, tag, reinterpret_cast<const ublksrv_io_desc*>(table) + tag,
                      buffers + tag * buffer_bytes});
  }
  return {};
}

Status Server::Run(const Driver& driver, const std::function<void()>& on_live) {
  for (const Slot& slot : slots_) Fetch(slot, UBLK_IO_FETCH_REQ, 0);
  // Not awaited: the kernel reads the partition table before it answers.
  ublksrv_ctrl_cmd start{.dev_id = info_.dev_id, .queue_id = UINT16_MAX};
  start.data[0] = static_cast<std::uint64_t>(getpid());
  QueueCommand(*ring_, driver.file(),
               info_.state == UBLK_S_DEV_DEAD ? UBLK_CMD_START_DEV : UBLK_CMD_END_USER_RECOVERY,
               start, kLive);
  Watch(ark_client_fd(&client_), kClientReadable);
  Watch(signals_.get(), kSignal);

  while (!closed_) {
    const bool polling = ark_expects_reply(&client_) != 0;
    if (polling) ark_yield();
    const int submitted = io_uring_submit_and_wait(ring_.get(), polling ? 0 : 1);
    if (submitted < 0 && submitted != -EINTR && submitted != -EAGAIN) {
      return Error::FromErrno(-submitted, "waiting for requests");
    }
    for (io_uring_cqe* next = nullptr; io_uring_peek_cqe(ring_.get(), &next) == 0;) {
      const std::uint64_t event = next->user_data;
      const int result = next->res;
      io_uring_cqe_seen(ring_.get(), next);
      OnEvent(event, result, on_live);
    }
    ark_poll(&client_, 0);
  }
  io_uring_submit(ring_.get());
  return outcome_;
}

void Server::OnEvent(std::uint64_t event, int result, const std::function<void()>& on_live) {
  if (event < slots_.size()) {
    if (result == UBLK_IO_RES_OK) {
      // One that comes while closing is left for the next server.
      if (!closing_) Begin(slots_[event]);
    } else if (result == UBLK_IO_RES_ABORT) {
      Close({});
    } else {
      Close(Error::FromErrno(-result, "fetching a request"));
    }
  } else if (event == kClientReadable) {
    Watch(ark_client_fd(&client_), kClientReadable);
  } else if (event == kCloseTimedOut) {
    Log(LogLevel::kWarning, "the cluster does not answer; unfinished requests stay in the kernel");
    closed_ = true;
  } else if (event == kSignal) {
    Close({});
  } else if (event == kLive && result < 0) {
    Close(Error::FromErrno(-result, "starting " + DiskPath(info_.dev_id)));
  } else if (event == kLive && info_.state == UBLK_S_DEV_DEAD) {
    KeepOnePlaceFree();
  } else {
    tunable_ = {};
    on_live();
  }
}

void Server::Watch(int fd, std::uint64_t event) {
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  io_uring_prep_poll_add(entry, fd, POLLIN);
  entry->user_data = event;
}

void Server::Fetch(const Slot& slot, unsigned command, std::int32_t result) {
  const ublksrv_io_cmd fetch{.q_id = slot.queue,
                             .tag = slot.tag,
                             .result = result,
                             .addr = reinterpret_cast<std::uintptr_t>(slot.buffer)};
  QueueCommand(*ring_, file_, command, fetch, static_cast<std::uint64_t>(&slot - slots_.data()));
}

void Server::Begin(Slot& slot) {
  const std::uint64_t offset = slot.request->start_sector * kSectorBytes;
  const std::uint64_t length = std::uint64_t{slot.request->nr_sectors} * kSectorBytes;
  const iovec data{slot.buffer, length};
  slot.transfer_bytes = 0;
  switch (ublksrv_get_op(slot.request)) {
    case UBLK_IO_OP_READ:
      slot.transfer_bytes = static_cast<std::int32_t>(length);
      ark_readv(&volume_, offset, &data, 1, OnDone, &slot);
      break;
    case UBLK_IO_OP_WRITE:
      slot.transfer_bytes = static_cast<std::int32_t>(length);
      ark_writev(&volume_, offset, &data, 1, OnDone, &slot);
      break;
    case UBLK_IO_OP_DISCARD:
    case UBLK_IO_OP_WRITE_ZEROES:
      ark_zero(&volume_, offset, length, OnDone, &slot);
      break;
    case UBLK_IO_OP_FLUSH:  // Every write that has ended is durable.
      Fetch(slot, UBLK_IO_COMMIT_AND_FETCH_REQ, 0);
      break;
    default:
      Fetch(slot, UBLK_IO_COMMIT_AND_FETCH_REQ, -EOPNOTSUPP);
  }
}

void Server::OnDone(void* context, int result, const char* message) {
  const Slot& slot = *static_cast<Slot*>(context);
  Server& server = *slot.server;
  if (result < 0 && server.last_failure_ != message) {
    server.last_failure_ = message;
    Log(LogLevel::kError, "{}: {}", DiskPath(server.info_.dev_id), message);
  }
  // Other numbers mean things to the block layer, such as that it should try another path.
  const int failure = result == -ENOSPC ? result : -EIO;
  server.Fetch(slot, UBLK_IO_COMMIT_AND_FETCH_REQ, result < 0 ? failure : slot.transfer_bytes);
}

void Server::Close(Status outcome) {
  if (std::exchange(closing_, true)) return;
  outcome_ = std::move(outcome);
  ark_close(
      &volume_,
      [](void* server, int, const char*) { static_cast<Server*>(server)->closed_ = true; }, this);
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  io_uring_prep_timeout(entry, &close_limit_, 0, 0);
  entry->user_data = kCloseTimedOut;
}

// Linux 6.12 learns of a server's death from the idle places of each queue. With a full queue, it
// would take a request's timeout of 30 s. The write waits for the requests in flight, so this
// thread must not; if it fails, only that delay is risked.
void Server::KeepOnePlaceFree() {
  const std::string path = fmt::format("/sys/block/ublkb{}/queue/nr_requests", info_.dev_id);
  tunable_ = Fd(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  io_uring_prep_write(entry, tunable_.get(), places_.data(), static_cast<unsigned>(places_.size()),
                      0);
  entry->flags = IOSQE_ASYNC;
  entry->user_data = kTuned;
}

}  // namespace ark::ublk
