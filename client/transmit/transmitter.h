#pragma once

#include <pthread.h>
#include <sys/uio.h>

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "base/epoll_reactor.h"
#include "base/units.h"
#include "client/transmit/bell.h"
#include "client/transmit/spsc_ring.h"

namespace ark {

// One connection, between the client's thread and a Transmitter.
struct Pipe {
  // Names memory that the client keeps until the piece is consumed, or the pipe `released`. This
  // many are what one system call takes.
  SpscRing<iovec, 1024> outgoing;
  // Holds the largest reply's data, so that the next can arrive while the client copies one out.
  SpscRing<std::byte, kMiB> incoming;

  Fd socket;  // The transmitter's, once it has the pipe.
  std::optional<Error> failure;
  std::atomic<bool> failed = false;     // `failure` is set, and nothing more will come in.
  std::atomic<bool> abandoned = false;  // By the client.
  std::atomic<bool> released = false;   // By the transmitter, which never touches it again.
  Pipe* next_new = nullptr;
};

// A thread that moves bytes between pipes and their sockets, and knows nothing of what they mean.
// It takes no lock, blocks all signals, and allocates only for a new or failed connection. The
// methods are for the client's thread.
class Transmitter {
 public:
  // Rings `client` whenever a pipe has news for it.
  static Result<std::unique_ptr<Transmitter>> Start(Bell& client, std::optional<unsigned> cpu);
  // Ends the thread. Pipes that were not released must still exist.
  ~Transmitter();

  void Adopt(Pipe& pipe);
  // After any change to one of its pipes.
  void Wake() { bell_.Ring(); }

 private:
  class Socket;

  Transmitter(std::unique_ptr<EpollReactor> reactor, Fd event, Bell& client,
              std::optional<unsigned> cpu);
  void Run();
  void OnWoken();

  Bell& client_;
  std::optional<unsigned> cpu_;
  std::unique_ptr<EpollReactor> reactor_;
  Bell bell_;
  std::atomic<Pipe*> new_pipes_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::list<Socket> sockets_;
  std::optional<pthread_t> thread_;
};

}  // namespace ark
