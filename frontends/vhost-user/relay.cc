#include "frontends/vhost-user/relay.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/codec.h"

namespace ark::vhost {
namespace {

// From the vhost-user specification.
constexpr std::uint32_t kGetVringBase = 11;
constexpr std::uint32_t kSetVringKick = 12;
constexpr std::uint32_t kSetVringCall = 13;
constexpr std::uint32_t kGetProtocolFeatures = 15;
constexpr std::uint32_t kSetInflightFd = 32;
constexpr std::uint64_t kInflightFeature = std::uint64_t{1} << 12;
constexpr std::size_t kDescriptorsMax = 8;
// A queue's record is a header and an entry for each descriptor, whose first byte is set while it
// is in flight.
constexpr std::size_t kRecordEntryBytes = 16;

// The longest is a table of 8 memory regions, or a device's configuration.
constexpr std::uint32_t kPayloadBytesMax = 4096;
constexpr unsigned kStallSeconds = 10;

using Control = std::array<std::uint64_t, CMSG_SPACE(kDescriptorsMax * sizeof(int)) / 8>;

// A descriptor from the guest can be of any kind, and so block for ever. The alarm then ends this
// process, and with it the daemon.
class Watchdog {
 public:
  Watchdog() { alarm(kStallSeconds); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { alarm(0); }
};

// Messages about a queue begin with its number.
std::uint8_t QueueOf(const std::string& payload) { return static_cast<std::uint8_t>(payload[0]); }

}  // namespace

Relay::Relay(int guest, int backend) : guest_(guest), backend_(backend) {
  const timeval limit{.tv_sec = kStallSeconds};
  for (const int socket : {guest, backend}) {
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      setsockopt(socket, SOL_SOCKET, option, &limit, sizeof limit);
    }
  }
}

Result<Relay::Message> Relay::Receive(int socket) {
  Message message;
  iovec part{&message.header, sizeof message.header};
  Control control{};
  msghdr received{.msg_iov = &part,
                  .msg_iovlen = 1,
                  .msg_control = control.data(),
                  .msg_controllen = sizeof control};
  const ssize_t got = recvmsg(socket, &received, MSG_WAITALL | MSG_CMSG_CLOEXEC);
  if (got <= 0) return Error(ErrorCode::kUnavailable, "it has hung up");
  if (cmsghdr* rights = CMSG_FIRSTHDR(&received); rights != nullptr) {
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(rights) + at, sizeof descriptor);
      message.descriptors.emplace_back(descriptor);
    }
  }
  const Error malformed(ErrorCode::kInvalid, "it has sent a malformed message");
  if (std::cmp_not_equal(got, sizeof message.header) || (received.msg_flags & MSG_CTRUNC) != 0 ||
      message.header.size > kPayloadBytesMax) {
    return malformed;
  }
  std::string& payload = message.payload;
  payload.resize(message.header.size);
  if (!payload.empty() &&
      recv(socket, payload.data(), payload.size(), MSG_WAITALL) != std::ssize(payload)) {
    return malformed;
  }
  return message;
}

Status Relay::Send(int socket, const Message& message) {
  std::string bytes = std::string(AsText(BytesOf(message.header))) + message.payload;
  iovec part{bytes.data(), bytes.size()};
  msghdr sent{.msg_iov = &part, .msg_iovlen = 1};
  Control control{};
  if (const std::size_t count = message.descriptors.size(); count > 0) {
    sent.msg_control = control.data();
    sent.msg_controllen = CMSG_SPACE(count * sizeof(int));
    cmsghdr* rights = CMSG_FIRSTHDR(&sent);
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    for (std::size_t i = 0; i < count; ++i) {
      const int descriptor = message.descriptors[i].get();
      std::memcpy(CMSG_DATA(rights) + i * sizeof descriptor, &descriptor, sizeof descriptor);
    }
  }
  if (sendmsg(socket, &sent, MSG_NOSIGNAL) == std::ssize(bytes)) return {};
  return Error(ErrorCode::kIo, "its message cannot be passed on");
}

Status Relay::FromGuest() {
  ARK_ASSIGN(Message message, Receive(guest_));
  const std::uint32_t request = message.header.request;
  const bool has_descriptor = message.descriptors.size() == 1;
  if (request == kGetVringBase) {
    held_ = std::move(message);
    quiet_looks_ = 0;
    return {};
  }
  if (request == kSetVringKick) {
    has_run_ = true;
    std::erase(running_, QueueOf(message.payload));
    running_.push_back(QueueOf(message.payload));
  } else if (request == kSetVringCall && has_descriptor) {
    // The last daemon may have died between finishing a request and saying so.
    const Watchdog watchdog;
    eventfd_write(message.descriptors[0].get(), 1);
  } else if (request == kSetInflightFd && has_descriptor &&
             message.payload.size() >= sizeof record_) {
    record_ = LoadAs<Record>(AsBytes(message.payload));
    record_file_ = Fd(fcntl(message.descriptors[0].get(), F_DUPFD_CLOEXEC, 0));
  }
  return Send(backend_, message);
}

Status Relay::FromBackend() {
  ARK_ASSIGN(Message message, Receive(backend_));
  if (message.header.request == kGetProtocolFeatures &&
      message.payload.size() == sizeof kInflightFeature) {
    const std::uint64_t features =
        LoadAs<std::uint64_t>(AsBytes(message.payload)) | kInflightFeature;
    message.payload = AsText(BytesOf(features));
  }
  return Send(guest_, message);
}

bool Relay::HasRequestsInFlight(std::uint8_t queue) const {
  if (queue >= record_.queues) return false;
  std::string entries(record_.queue_size * kRecordEntryBytes, '\0');
  const std::uint64_t at =
      record_.offset + record_.bytes / record_.queues * queue + kRecordEntryBytes;
  const Watchdog watchdog;
  if (pread(record_file_.get(), entries.data(), entries.size(), static_cast<off_t>(at)) < 0) {
    return false;
  }
  for (std::size_t entry = 0; entry < entries.size(); entry += kRecordEntryBytes) {
    if (entries[entry] != 0) return true;
  }
  return false;
}

// It looks twice, since the daemon may not have seen the guest's last request the first time.
Status Relay::Release() {
  if (!held_) return {};
  const std::uint8_t queue = QueueOf(held_->payload);
  quiet_looks_ = HasRequestsInFlight(queue) ? 0 : quiet_looks_ + 1;
  if (quiet_looks_ < 2) return {};
  std::erase(running_, queue);
  Status sent = Send(backend_, *held_);
  held_.reset();
  return sent;
}

}  // namespace ark::vhost
