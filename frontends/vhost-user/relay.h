#pragma once

// Passes vhost-user's control messages between a guest's QEMU and qemu-storage-daemon. Requests and
// data do not come this way: those are in the guest's memory.
//
// The daemon finishes requests out of order, and by itself notes nowhere which are unfinished, so
// after its death QEMU would repeat some and lose others. Its library can keep that record, in
// memory that QEMU holds on to, but the daemon does not offer it. The relay does so in its name.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/result.h"

namespace ark::vhost {

class Relay {
 public:
  // Both sockets outlive it. A peer that stalls in the middle of a message fails the call.
  Relay(int guest, int backend);

  // Each passes one message on, and requires that its sender is readable.
  Status FromGuest();
  Status FromBackend();

  // A message to stop a queue waits for the requests in flight, which the daemon would otherwise
  // finish without telling the guest, or run a second time when the queue starts again. Meanwhile
  // call Release() now and then, and not FromGuest().
  bool holding() const { return held_.has_value(); }
  Status Release();
  // Whether the guest has run queues and stopped them all, as before it gives up the device.
  bool stopped() const { return has_run_ && running_.empty(); }

 private:
  struct Header {
    std::uint32_t request = 0;
    std::uint32_t flags = 0;
    std::uint32_t size = 0;
  };
  struct Message {
    Header header;
    std::string payload;
    std::vector<Fd> descriptors;
  };
  // The payload of SET_INFLIGHT_FD, without its padding.
  struct [[gnu::packed]] Record {
    std::uint64_t bytes = 0;
    std::uint64_t offset = 0;
    std::uint16_t queues = 0;
    std::uint16_t queue_size = 0;
  };

  static Result<Message> Receive(int socket);
  static Status Send(int socket, const Message& message);
  bool HasRequestsInFlight(std::uint8_t queue) const;

  int guest_;
  int backend_;
  std::vector<std::uint8_t> running_;
  bool has_run_ = false;
  Record record_;
  Fd record_file_;
  std::optional<Message> held_;
  int quiet_looks_ = 0;
};

}  // namespace ark::vhost
