#include "base/tcp.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "base/fd.h"
#include "base/send_gatherer.h"
#include "base/socket_address.h"
#include "base/units.h"

namespace ark {
namespace {

// What one stream may read before the others get their turn.
constexpr std::size_t kReadBytesPerTurn = 2 * kMiB;

using Endpoint = std::unique_ptr<addrinfo, decltype([](addrinfo* info) { freeaddrinfo(info); })>;

Result<Endpoint> Parse(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.size() >= 2 && host.front() == '[') host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (colon == std::string::npos ||
      getaddrinfo(host.c_str(), address.c_str() + colon + 1, &hints, &found) != 0) {
    return Error(ErrorCode::kInvalid, "'" + address + "' is not a numeric HOST:PORT address");
  }
  return Endpoint(found);
}

void Enable(const Fd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

Result<Fd> OpenSocket(const Endpoint& endpoint) {
  Fd opened(socket(endpoint->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened.valid()) return Error::FromErrno(errno, "creating a socket");
  return opened;
}

Result<Fd> Dial(const std::string& address) {
  ARK_ASSIGN(const Endpoint endpoint, Parse(address));
  ARK_ASSIGN(Fd socket, OpenSocket(endpoint));
  if (connect(socket.get(), endpoint->ai_addr, endpoint->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return Error::FromErrno(errno, "connecting to " + address);
  }
  return socket;
}

class TcpStream final : public Stream {
 public:
  TcpStream(Reactor& reactor, Result<Fd> socket)
      : reactor_(reactor),
        socket_(std::move(socket)),
        flush_(reactor, [this] { Flush(); }),
        read_again_(reactor, [this] { Read(); }) {}

  void Start(Receiver& receiver) override {
    receiver_ = &receiver;
    if (!socket_) {
      read_again_.Start({});
      return;
    }
    Enable(*socket_, IPPROTO_TCP, TCP_NODELAY);
    // Frees the server's side of a connection whose host has vanished.
    Enable(*socket_, SOL_SOCKET, SO_KEEPALIVE);
    watch_.emplace(reactor_, socket_->get(), [this](std::uint32_t events) { OnEvents(events); });
  }

  void SendCopy(Bytes bytes) override {
    if (bytes.empty() || receiver_ == nullptr) return;
    gatherer_.Add(bytes, [this](Buffer run) { queue_.push_back(std::move(run)); });
    Queued(bytes.size());
  }

  void Send(Buffer buffer) override {
    if (buffer.size() <= SendGatherer::kCopyBytesMax || receiver_ == nullptr) {
      SendCopy(buffer.bytes());
      return;
    }
    EndRun();
    Queued(buffer.size());
    queue_.push_back(std::move(buffer));
  }

  std::size_t unsent_bytes() const override { return unsent_bytes_; }
  void ResumeReceiving() override { read_again_.Start({}); }

 private:
  void Queued(std::size_t bytes) {
    unsent_bytes_ += bytes;
    if (writable_) flush_.Schedule();
  }

  void EndRun() {
    gatherer_.EndRun([this](Buffer run) { queue_.push_back(std::move(run)); });
  }

  void OnEvents(std::uint32_t events) {
    if ((events & (POLLRDHUP | POLLHUP | POLLERR)) != 0) ending_ = true;
    if ((events & POLLOUT) != 0) {
      writable_ = true;
      if (unsent_bytes_ > 0) flush_.Schedule();
    }
    if ((events & POLLIN) != 0 || ending_) Read();
  }

  void Read() {
    if (!socket_) Close(socket_.error());
    for (std::size_t total = 0; receiver_ != nullptr;) {
      if (total >= kReadBytesPerTurn) {
        read_again_.Start(Duration(1));
        return;
      }
      const MutableBytes space = receiver_->ReceiveSpace();
      if (space.empty()) return;
      const ssize_t got = recv(socket_->get(), space.data(), space.size(), 0);
      if (got == 0) {
        Close(Error(ErrorCode::kUnavailable, "the peer closed the connection"));
      } else if (got > 0) {
        total += static_cast<std::size_t>(got);
        receiver_->OnReceived(static_cast<std::size_t>(got));
        // A short read emptied the socket, and more data is a new edge. A close may not be.
        if (static_cast<std::size_t>(got) < space.size() && !ending_) return;
      } else if (errno == EAGAIN) {
        return;
      } else if (errno != EINTR) {
        Close(Error::FromErrno(errno, "receiving"));
      }
    }
  }

  void Flush() {
    EndRun();
    std::size_t next = 0;
    while (receiver_ != nullptr && writable_ && next < queue_.size()) {
      std::array<iovec, 128> parts;
      msghdr message{};
      message.msg_iov = parts.data();
      message.msg_iovlen = std::min(parts.size(), queue_.size() - next);
      for (std::size_t i = 0; i < message.msg_iovlen; ++i) {
        parts[i] = {queue_[next + i].data(), queue_[next + i].size()};
      }
      const ssize_t sent = sendmsg(socket_->get(), &message, MSG_NOSIGNAL);
      if (sent >= 0) {
        next = Consume(next, static_cast<std::size_t>(sent));
      } else if (errno == EAGAIN) {
        writable_ = false;
      } else if (errno != EINTR) {
        Close(Error::FromErrno(errno, "sending"));
      }
    }
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(next));
  }

  // Returns the first piece that is not wholly sent.
  std::size_t Consume(std::size_t next, std::size_t bytes) {
    unsent_bytes_ -= bytes;
    while (bytes > 0 && bytes >= queue_[next].size()) bytes -= queue_[next++].size();
    if (bytes > 0) queue_[next] = queue_[next].Slice(bytes, queue_[next].size() - bytes);
    return next;
  }

  void Close(const Error& why) {
    if (receiver_ != nullptr) std::exchange(receiver_, nullptr)->OnClosed(why);
  }

  Reactor& reactor_;
  Result<Fd> socket_;
  Receiver* receiver_ = nullptr;  // Null once closed.
  bool writable_ = false;
  bool ending_ = false;
  std::vector<Buffer> queue_;
  std::size_t unsent_bytes_ = 0;
  SendGatherer gatherer_;
  Deferred flush_;
  Timer read_again_;
  std::optional<Watch> watch_;
};

class TcpListener final : public Listener {
 public:
  TcpListener(Reactor& reactor, Fd socket, std::string address, Network::AcceptHandler on_accept)
      : reactor_(reactor),
        socket_(std::move(socket)),
        address_(std::move(address)),
        on_accept_(std::move(on_accept)),
        retry_(reactor, [this] { Accept(); }),
        watch_(reactor, socket_.get(), [this](std::uint32_t) { Accept(); }) {}

  const std::string& address() const override { return address_; }

 private:
  void Accept() {
    for (;;) {
      Fd accepted(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!accepted.valid()) break;
      on_accept_(std::make_unique<TcpStream>(reactor_, std::move(accepted)));
    }
    // Out of descriptors, most likely. The callers still waiting will cause no new edge.
    if (errno != EAGAIN) retry_.Start(50ms);
  }

  Reactor& reactor_;
  Fd socket_;
  std::string address_;
  Network::AcceptHandler on_accept_;
  Timer retry_;
  Watch watch_;
};

}  // namespace

Result<sockaddr_storage> ParseSocketAddress(const std::string& address) {
  ARK_ASSIGN(const Endpoint endpoint, Parse(address));
  sockaddr_storage parsed{};
  std::memcpy(&parsed, endpoint->ai_addr, endpoint->ai_addrlen);
  return parsed;
}

Result<Fd> DialTcp(const std::string& address) { return Dial(address); }

std::unique_ptr<Stream> TcpNetwork::Connect(const std::string& address) {
  return std::make_unique<TcpStream>(reactor_, Dial(address));
}

Result<std::unique_ptr<Listener>> TcpNetwork::Listen(const std::string& address,
                                                     AcceptHandler on_accept) {
  ARK_ASSIGN(const Endpoint endpoint, Parse(address));
  ARK_ASSIGN(Fd socket, OpenSocket(endpoint));
  Enable(socket, SOL_SOCKET, SO_REUSEADDR);
  sockaddr_in6 bound{};  // The port lies at the same offset in both families.
  socklen_t length = sizeof bound;
  if (bind(socket.get(), endpoint->ai_addr, endpoint->ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
    return Error::FromErrno(errno, "listening on " + address);
  }
  std::string chosen =
      address.substr(0, address.rfind(':') + 1) + std::to_string(ntohs(bound.sin6_port));
  return std::make_unique<TcpListener>(reactor_, std::move(socket), std::move(chosen),
                                       std::move(on_accept));
}

}  // namespace ark
