#include "proto/agent/socket.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/codec.h"
#include "base/units.h"
#include "proto/versions.h"

namespace ark {
namespace {

constexpr const char* kSocketName = "agent.sock";
// A peer that sends requests and reads no replies is dropped when this many are waiting.
constexpr std::size_t kOutgoingMessagesMax = 64;
// What one peer may read before the others get their turn.
constexpr int kReadsPerTurn = 16;
static_assert(AgentHeader::kVersion == kAgentSocketVersions.oldest);

using Control = std::array<std::uint64_t, CMSG_SPACE(sizeof(int)) / sizeof(std::uint64_t)>;

// Calls connect or bind. Returns the socket, or an error that has only errno's description.
Result<Fd> OpenSocket(const std::string& ark_dir, int (*attach)(int, const sockaddr*, socklen_t)) {
  const std::string path = fmt::format("{}/{}", ark_dir, kSocketName);
  const Fd folder(open(ark_dir.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return Error::FromErrno(errno, path);
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string name = path.size() < sizeof address.sun_path
                               ? path
                               : fmt::format("/proc/self/fd/{}/{}", folder.get(), kSocketName);
  name.copy(address.sun_path, name.size());
  Fd opened(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened.valid() ||
      attach(opened.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return Error::FromErrno(errno, path);
  }
  return opened;
}

}  // namespace

Result<Fd> ConnectToAgent(const std::string& ark_dir) {
  Result<Fd> socket = OpenSocket(ark_dir, connect);
  if (socket || socket.Is(ErrorCode::kDenied)) return socket;
  return Error(ErrorCode::kUnavailable,
               fmt::format("the cluster or its agent is not running ({}); start it with 'ark up', "
                           "or point ARK_DIR at the right folder",
                           socket.error().message()));
}

Result<Fd> ListenAsAgent(const std::string& ark_dir) {
  const std::string path = fmt::format("{}/{}", ark_dir, kSocketName);
  if (OpenSocket(ark_dir, connect)) {
    return Error(ErrorCode::kBusy, fmt::format("another agent is serving {}", path));
  }
  unlink(path.c_str());
  ARK_ASSIGN(Fd socket, OpenSocket(ark_dir, bind));
  // Who may use it is decided by who the peer is.
  if (chmod(path.c_str(), 0666) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    return Error::FromErrno(errno, path);
  }
  return socket;
}

void RefuseConnection(Fd connection, const Error& why) {
  const AgentHeader header{.flags = AgentHeader::kReply,
                           .id = 1,
                           .body_bytes = static_cast<std::uint32_t>(why.message().size()),
                           .status = static_cast<std::uint16_t>(why.code())};
  const std::string bytes = std::string(AsText(BytesOf(header))) + why.message();
  send(connection.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

Task<Result<std::string>> AskAgent(Reactor& reactor, std::string ark_dir, AgentOp op,
                                   std::string body, Duration limit) {
  ARK_CO_ASSIGN(Fd connection, ConnectToAgent(ark_dir));
  AgentSocket socket(reactor, std::move(connection), {.body_bytes_max = kAgentReplyBytesMax});
  ARK_CO_ASSIGN(AgentMessage reply, co_await socket.Call(op, std::move(body), limit));
  co_return std::move(reply.body);
}

struct AgentSocket::Pending {
  explicit Pending(Loop& loop) : done(loop) {}
  void Finish(Result<AgentMessage> outcome) {
    reply = std::move(outcome);
    done.WakeAll();
  }
  WaitQueue done;
  std::optional<Result<AgentMessage>> reply;
};

AgentSocket::AgentSocket(Reactor& reactor, Fd socket, Options options)
    : reactor_(reactor),
      socket_(std::move(socket)),
      options_(std::move(options)),
      read_again_(reactor, [this] { Read(); }),
      watch_(reactor, socket_.get(), [this](std::uint32_t) {
        Flush();
        Read();
      }) {}

// Touches nothing of the socket after its first wait, so a call may outlive it.
Task<Result<AgentMessage>> AgentSocket::Call(AgentOp op, std::string body, Duration limit) {
  if (closed_) co_return *closed_;
  const auto pending = std::make_shared<Pending>(reactor_);
  std::erase_if(pending_, [](const auto& entry) { return entry.second.expired(); });
  pending_[++last_id_] = pending;
  Send({.op = op, .id = last_id_}, {.body = std::move(body)});
  if (!pending->reply) co_await pending->done.WaitFor(limit);
  if (pending->reply) co_return std::move(*pending->reply);
  co_return Error(ErrorCode::kTimedOut,
                  fmt::format("the agent did not answer in {} s; see 'ark status'", limit / 1s));
}

void AgentSocket::Notify(AgentOp op, std::string body) {
  Send({.op = op}, {.body = std::move(body)});
}

void AgentSocket::Reply(const AgentHeader& request, Result<AgentMessage> reply) {
  AgentHeader header{.op = request.op, .flags = AgentHeader::kReply, .id = request.id};
  if (!reply) header.status = static_cast<std::uint16_t>(reply.error().code());
  Send(header, reply ? std::move(*reply) : AgentMessage{.body = reply.error().message()});
}

void AgentSocket::Send(AgentHeader header, AgentMessage message) {
  if (closed_) return;
  if (outgoing_.size() >= kOutgoingMessagesMax) {
    Close(Error(ErrorCode::kUnavailable, "the other end of the agent's socket does not read"),
          false);
    return;
  }
  header.version = version_;
  header.newest_version = static_cast<std::uint16_t>(kAgentSocketVersions.newest);
  header.body_bytes = static_cast<std::uint32_t>(message.body.size());
  if (message.descriptor.valid()) header.flags |= AgentHeader::kHasDescriptor;
  message.body.insert(0, AsText(BytesOf(header)));
  outgoing_.push_back({std::move(message.body), 0, std::move(message.descriptor)});
  Flush();
}

void AgentSocket::Flush() {
  while (!outgoing_.empty()) {
    Outgoing& next = outgoing_.front();
    iovec part{next.bytes.data() + next.sent, next.bytes.size() - next.sent};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    Control control{};
    if (const int descriptor = next.descriptor.get(); descriptor >= 0) {
      message.msg_control = control.data();
      message.msg_controllen = sizeof control;
      cmsghdr* rights = CMSG_FIRSTHDR(&message);
      rights->cmsg_len = CMSG_LEN(sizeof descriptor);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    }
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    // A closed peer is noticed by reading, after whatever it sent first.
    if (sent < 0) return;
    next.descriptor = {};
    next.sent += static_cast<std::size_t>(sent);
    if (next.sent == next.bytes.size()) outgoing_.pop_front();
  }
}

void AgentSocket::Read() {
  for (int reads = 0; reads < kReadsPerTurn; ++reads) {
    if (closed_ || !ReceiveSome()) return;
    if (Status delivered = Deliver(); !delivered) Close(delivered.error(), false);
  }
  read_again_.Start(Duration(1));
}

bool AgentSocket::ReceiveSome() {
  std::array<char, 16 * kKiB> bytes;
  iovec part{bytes.data(), bytes.size()};
  Control control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  if (options_.takes_descriptors) {
    message.msg_control = control.data();
    message.msg_controllen = sizeof control;
  }
  const ssize_t got = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return errno == EINTR;
  if (got <= 0) {
    Close(Error(ErrorCode::kUnavailable, "the agent closed the connection; see 'ark status'"),
          got == 0 || errno == ECONNRESET);
    return false;
  }
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message); rights != nullptr) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    descriptors_.emplace_back(descriptor);
  }
  received_.append(bytes.data(), static_cast<std::size_t>(got));
  return true;
}

Status AgentSocket::Deliver() {
  while (!closed_ && received_.size() >= sizeof(AgentHeader)) {
    const auto header = LoadAs<AgentHeader>(AsBytes(received_));
    if (header.magic != AgentHeader::kMagic || header.body_bytes > options_.body_bytes_max) {
      return Error(ErrorCode::kInvalid, "a message on the agent's socket is malformed");
    }
    // An agent's refusal is in a version that libark may not know, but its form never changes.
    const bool refusal = (header.flags & AgentHeader::kReply) != 0 && header.status != 0;
    if (!refusal) {
      const bool readable = kAgentSocketVersions.Contains(header.version);
      const Result<std::uint64_t> agreed = AgreeOnVersion(
          "the agent's protocol",
          {header.version,
           std::max(header.version, readable ? header.newest_version : header.version)},
          kAgentSocketVersions);
      if (!agreed) {
        Reply(header, agreed.error());
        return agreed.error();
      }
      version_ = static_cast<std::uint16_t>(*agreed);
    }
    if (received_.size() < sizeof header + header.body_bytes) break;
    AgentMessage message{.body = received_.substr(sizeof header, header.body_bytes)};
    received_.erase(0, sizeof header + header.body_bytes);
    if ((header.flags & AgentHeader::kHasDescriptor) != 0 && !descriptors_.empty()) {
      message.descriptor = std::move(descriptors_.front());
      descriptors_.pop_front();
    }
    if ((header.flags & AgentHeader::kReply) == 0) {
      if (options_.on_request) options_.on_request(header, std::move(message.body));
    } else if (const auto entry = pending_.extract(header.id); entry && !entry.mapped().expired()) {
      entry.mapped().lock()->Finish(
          header.status == 0 ? Result<AgentMessage>(std::move(message))
                             : Error(static_cast<ErrorCode>(header.status), message.body));
    }
  }
  return {};
}

void AgentSocket::Close(Error why, bool by_peer) {
  if (closed_) return;
  closed_ = std::move(why);
  outgoing_.clear();
  for (const auto& [id, weak] : std::exchange(pending_, {})) {
    if (const auto pending = weak.lock()) pending->Finish(*closed_);
  }
  if (options_.on_closed) options_.on_closed(by_peer);
}

}  // namespace ark
