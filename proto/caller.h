#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/loop.h"
#include "proto/access/credentials.h"
#include "proto/channel.h"

namespace ark {

// The calling end of one connection, with any number of requests in flight. They are sent in the
// order of the calls. Once the connection breaks, or stays silent for `patience` although pinged,
// every call fails with kUnavailable and the owner makes a new Caller.
//
// A call does not touch the Caller after it has been woken, so the owner may destroy it at any time
// outside its own callbacks; the calls in flight then fail.
class Caller final : private Channel::Handler {
 public:
  Caller(Loop& loop, Network& network, const std::string& address, const Hello& hello,
         Duration patience, const Pass& pass = {}, std::uint8_t hello_flags = 0,
         std::string_view hello_note = {});
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  // The arguments are not used after the call returns its task.
  Task<Result<Frame>> Call(FrameHeader header, Bytes meta = {}, const Buffer& data = {});
  // Lets the calls that follow use a ticket for a volume. It is sent once, until forgotten.
  void Show(const Ticket& ticket);
  void ForgetShown() { shown_.clear(); }
  void Close(const Error& why);

  const std::string& address() const { return address_; }
  bool broken() const { return failure_.has_value(); }
  // Why it broke, without the address.
  std::string cause() const;
  // Whether it broke because the peer would not have its pass.
  bool refused() const { return refused_; }
  // Whether the peer ever answered.
  bool greeted() const { return greeted_; }

 private:
  struct Pending;

  void OnFrame(Frame frame) override;
  void OnClosed(const Error& why) override { Close(why); }
  void CheckLiveness();

  Loop& loop_;
  std::string address_;
  Duration patience_;
  std::optional<Error> failure_;
  bool greeted_ = false;
  bool refused_ = false;
  Secret secret_;                  // Of the pass.
  std::set<std::uint64_t> shown_;  // Nonces.
  // A request id is a serial number above an index into this.
  std::vector<Pending*> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::uint32_t serial_ = 0;
  std::uint64_t bytes_at_last_check_ = 0;
  bool got_frame_ = false;  // Since that check.
  int silent_checks_ = 0;
  Timer liveness_;
  std::optional<Channel> channel_;
  Deferred hang_up_;
};

}  // namespace ark
