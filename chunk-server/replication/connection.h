#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "chunk-server/replication/context.h"
#include "proto/channel.h"

namespace ark {

// One accepted connection. It starts the requests that its visitor may make, in the order of
// arrival, and stops reading while too much is in flight or unsent, so a caller can hold only a
// bounded amount of the server's memory. If the hello asks for it, the connection is passed on to
// another server instead.
class Connection final : private Channel::Handler {
 public:
  using Service = std::function<Task<Result<Frame>>(Frame request, std::uint64_t session)>;

  // `reap` is scheduled once finished() is true.
  Connection(Context& context, std::unique_ptr<Stream> stream, Visitor visitor,
             const Service& service, Deferred& reap);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Requests outlive their connection: a change that was begun is seen through.
  bool finished() const { return closed_ && requests_ == 0; }
  // Nothing unless it is an open one of a client or a primary.
  std::optional<TransportUse> Transport() const;

 private:
  class Relay;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final.

  void OnFrame(Frame frame) override;
  void OnClosed(const Error& why) override;
  Status Greet(const Frame& frame);
  void Refuse(const Error& why);
  void StartWaiting();
  bool Saturated() const;
  Task<> Serve(Frame request);

  Context& context_;
  Visitor visitor_;
  const Service& service_;
  Deferred& reap_;
  std::optional<std::uint64_t> session_;
  std::optional<TransportUse> noted_;  // As the caller describes it.
  bool replicates_ = false;
  bool closed_ = false;
  bool starting_ = false;
  std::deque<Frame> waiting_;  // What was already read when the connection became saturated.
  std::size_t requests_ = 0;
  std::uint64_t request_bytes_ = 0;
  Timer timer_;
  // Gives the layers below one more turn, in which the reason for closing leaves.
  Deferred linger_;
  Channel channel_;
  std::unique_ptr<Relay> relay_;
  TaskScope tasks_;
};

}  // namespace ark
