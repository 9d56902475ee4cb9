#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/buffer.h"
#include "base/result.h"

namespace ark {

// An ordered byte stream. Its receiver is called from the loop, never from inside a call on the
// stream. Destroying the stream closes it, drops what is unsent, and ends the calls; that must not
// happen inside one of them.
class Stream {
 public:
  class Receiver {
   public:
    // Where the next bytes should go. An empty span stops reading until ResumeReceiving().
    virtual MutableBytes ReceiveSpace() = 0;
    virtual void OnReceived(std::size_t bytes) = 0;
    // The last call.
    virtual void OnClosed(const Error& why) = 0;

   protected:
    ~Receiver() = default;
  };

  virtual ~Stream() = default;
  // Called once, before returning to the loop.
  virtual void Start(Receiver& receiver) = 0;
  // Both queue; everything queued in one turn of the loop leaves together.
  virtual void SendCopy(Bytes bytes) = 0;
  virtual void Send(Buffer buffer) = 0;
  virtual std::size_t unsent_bytes() const = 0;
  virtual void ResumeReceiving() = 0;
};

// Stops accepting when destroyed.
class Listener {
 public:
  virtual ~Listener() = default;
  // With the port that was chosen, if 0 was asked for.
  virtual const std::string& address() const = 0;
};

// Addresses are numeric, "HOST:PORT" or "[HOST]:PORT": resolving a name would block the loop.
class Network {
 public:
  using AcceptHandler = std::function<void(std::unique_ptr<Stream>)>;

  virtual ~Network() = default;
  // The stream takes sends at once. A failure to connect arrives as OnClosed().
  virtual std::unique_ptr<Stream> Connect(const std::string& address) = 0;
  virtual Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                                   AcceptHandler on_accept) = 0;
};

}  // namespace ark
