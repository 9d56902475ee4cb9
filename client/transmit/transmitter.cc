#include "client/transmit/transmitter.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <tuple>

#include "base/buffer.h"
#include "base/cpus.h"

namespace ark {

class Transmitter::Socket {
 public:
  Socket(Reactor& reactor, Pipe& pipe, Bell& client) : pipe_(pipe), client_(client) {
    const int on = 1;
    setsockopt(pipe.socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(pipe.socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    watch_.emplace(reactor, pipe.socket.get(), [this](std::uint32_t events) {
      ending_ = ending_ || (events & (POLLRDHUP | POLLHUP | POLLERR)) != 0;
      readable_ = readable_ || ending_ || (events & POLLIN) != 0;
      writable_ = writable_ || (events & POLLOUT) != 0;
      Move();
    });
  }

  void Move() {
    Receive();
    Send();
  }

  bool ReleaseIfAbandoned() {
    if (!pipe_.abandoned.load(std::memory_order_acquire)) return false;
    watch_.reset();
    pipe_.socket = {};
    pipe_.released.store(true, std::memory_order_release);
    client_.Ring();
    return true;
  }

 private:
  void Receive() {
    while (readable_ && !pipe_.failure) {
      const MutableBytes room = pipe_.incoming.Room();
      if (room.empty()) return;
      const ssize_t got = recv(pipe_.socket.get(), room.data(), room.size(), 0);
      if (got > 0) {
        pipe_.incoming.Produce(static_cast<std::size_t>(got));
        client_.Ring();
        // A short read emptied the socket, and more data is a new edge. A close may not be.
        readable_ = static_cast<std::size_t>(got) == room.size() || ending_;
      } else if (got == 0) {
        Fail(Error(ErrorCode::kUnavailable, "the peer closed the connection"));
      } else if (errno == EAGAIN) {
        readable_ = false;
      } else if (errno != EINTR) {
        Fail(Error::FromErrno(errno, "receiving"));
      }
    }
  }

  void Send() {
    while (writable_ && !pipe_.failure) {
      const std::span<iovec> pieces = pipe_.outgoing.Filled();
      if (pieces.empty()) return;
      const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
      const ssize_t sent = sendmsg(pipe_.socket.get(), &message, MSG_NOSIGNAL);
      if (sent >= 0) {
        // Otherwise the client frees the pieces when their replies come.
        if (pipe_.outgoing.Consume(Skip(pieces, static_cast<std::size_t>(sent)))) client_.Ring();
      } else if (errno == EAGAIN) {
        writable_ = false;
      } else if (errno != EINTR) {
        Fail(Error::FromErrno(errno, "sending"));
      }
    }
  }

  // Returns how many pieces are wholly sent, and trims the next.
  static std::size_t Skip(std::span<iovec> pieces, std::size_t bytes) {
    std::size_t whole = 0;
    while (bytes > 0 && bytes >= pieces[whole].iov_len) bytes -= pieces[whole++].iov_len;
    if (bytes > 0) {
      iovec& rest = pieces[whole];
      rest = {static_cast<std::byte*>(rest.iov_base) + bytes, rest.iov_len - bytes};
    }
    return whole;
  }

  void Fail(Error why) {
    pipe_.failure = std::move(why);
    pipe_.failed.store(true, std::memory_order_release);
    client_.Ring();
  }

  Pipe& pipe_;
  Bell& client_;
  bool readable_ = false;
  bool writable_ = false;
  bool ending_ = false;
  std::optional<Watch> watch_;
};

Result<std::unique_ptr<Transmitter>> Transmitter::Start(Bell& client, std::optional<unsigned> cpu) {
  ARK_ASSIGN(std::unique_ptr<EpollReactor> reactor, EpollReactor::Create());
  ARK_ASSIGN(Fd event, Bell::Open());
  std::unique_ptr<Transmitter> made(
      new Transmitter(std::move(reactor), std::move(event), client, cpu));

  // The host program's signals are for its own threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto run = [](void* self) -> void* {
    static_cast<Transmitter*>(self)->Run();
    return nullptr;
  };
  pthread_t thread{};
  const int failure = pthread_create(&thread, nullptr, run, made.get());
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) return Error::FromErrno(failure, "starting a transmission thread");
  made->thread_ = thread;
  return made;
}

Transmitter::Transmitter(std::unique_ptr<EpollReactor> reactor, Fd event, Bell& client,
                         std::optional<unsigned> cpu)
    : client_(client),
      cpu_(cpu),
      reactor_(std::move(reactor)),
      bell_(*reactor_, std::move(event), [this] { OnWoken(); }) {}

Transmitter::~Transmitter() {
  stopping_ = true;
  Wake();
  if (thread_) pthread_join(*thread_, nullptr);
}

void Transmitter::Adopt(Pipe& pipe) {
  pipe.next_new = new_pipes_.load();
  while (!new_pipes_.compare_exchange_weak(pipe.next_new, &pipe)) {
  }
  Wake();
}

void Transmitter::Run() {
  // The CPU was checked. Should it have gone offline since, any other will do.
  if (cpu_) std::ignore = PinThisThread(*cpu_);
  pthread_setname_np(pthread_self(), "ark-transmit");
  reactor_->RunUntil([this] { return stopping_.load(); });
}

void Transmitter::OnWoken() {
  for (Pipe* pipe = new_pipes_.exchange(nullptr); pipe != nullptr; pipe = pipe->next_new) {
    sockets_.emplace_back(*reactor_, *pipe, client_);
  }
  sockets_.remove_if([](Socket& socket) { return socket.ReleaseIfAbandoned(); });
  for (Socket& socket : sockets_) socket.Move();
}

}  // namespace ark
