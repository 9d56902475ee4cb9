#include "client/transmit/threaded_network.h"

#include <boost/circular_buffer.hpp>
#include <vector>

#include "base/copy.h"
#include "base/cpus.h"
#include "base/send_gatherer.h"
#include "base/tcp.h"
#include "client/transmit/transmitter.h"

namespace ark {
namespace {

// The client's end of a pipe. It outlives its stream until the transmitter has let go, which may
// be in the middle of sending one of its buffers.
class Connection {
 public:
  Connection(Loop& loop, Transmitter& transmitter, Fd socket)
      : transmitter_(transmitter),
        flush_(loop, [this] { Flush(); }),
        deliver_(loop, [this] { Deliver(); }) {
    pipe_.socket = std::move(socket);
    transmitter.Adopt(pipe_);
  }

  void Start(Stream::Receiver& receiver) { receiver_ = &receiver; }

  void SendCopy(Bytes bytes) {
    if (bytes.empty() || receiver_ == nullptr) return;
    gatherer_.Add(bytes, [this](Buffer run) { Queue(std::move(run)); });
    flush_.Schedule();
  }

  void Send(Buffer buffer) {
    if (buffer.size() <= SendGatherer::kCopyBytesMax || receiver_ == nullptr)
      return SendCopy(buffer.bytes());
    EndRun();
    Queue(std::move(buffer));
    flush_.Schedule();
  }

  // Takes up whatever the transmitter has done, and what the receiver now has room for.
  void Attend() {
    deliver_.Schedule();
    flush_.Schedule();
  }

  void Abandon() {
    receiver_ = nullptr;
    abandoned_ = true;
    pipe_.abandoned.store(true, std::memory_order_release);
    transmitter_.Wake();
  }

  std::size_t unsent_bytes() const { return queued_bytes_ + gatherer_.run_bytes(); }
  bool uses(const Transmitter& transmitter) const {
    return !abandoned_ && &transmitter == &transmitter_;
  }
  bool finished() const { return pipe_.released.load(std::memory_order_acquire); }

 private:
  void EndRun() {
    gatherer_.EndRun([this](Buffer run) { Queue(std::move(run)); });
  }

  void Queue(Buffer buffer) {
    if (queue_.full()) queue_.set_capacity(2 * queue_.size() + 64);
    queued_bytes_ += buffer.size();
    queue_.push_back(std::move(buffer));
  }

  void Flush() {
    if (receiver_ == nullptr) return;
    EndRun();
    for (const std::uint64_t sent = pipe_.outgoing.consumed(); freed_ < sent; ++freed_) {
      queued_bytes_ -= queue_.front().size();
      queue_.pop_front();
    }
    const std::uint64_t before = offered_;
    while (offered_ - freed_ < queue_.size()) {
      const std::span<iovec> room = pipe_.outgoing.Room();
      if (room.empty()) break;
      const std::size_t count = std::min(room.size(), queue_.size() - (offered_ - freed_));
      for (iovec& piece : room.first(count)) {
        const Buffer& buffer = queue_[offered_++ - freed_];
        piece = {buffer.data(), buffer.size()};
      }
      pipe_.outgoing.Produce(count);
    }
    if (offered_ != before) transmitter_.Wake();
  }

  void Deliver() {
    // Read first, so that all that came before the failure is delivered before it.
    const bool failed = pipe_.failed.load(std::memory_order_acquire);
    // What is there now is at most two spans. Whatever follows rings the bell again.
    for (int span = 0; span < 2; ++span) {
      for (Bytes rest = pipe_.incoming.Filled(); !rest.empty();) {
        const MutableBytes space =
            receiver_ != nullptr ? receiver_->ReceiveSpace() : MutableBytes();
        if (space.empty()) return;
        const std::size_t count = std::min(space.size(), rest.size());
        CopyBytes(rest.first(count), space.data());
        rest = rest.subspan(count);
        if (pipe_.incoming.Consume(count)) transmitter_.Wake();
        receiver_->OnReceived(count);
      }
    }
    if (failed && receiver_ != nullptr) std::exchange(receiver_, nullptr)->OnClosed(*pipe_.failure);
  }

  Pipe pipe_;
  Transmitter& transmitter_;
  Stream::Receiver* receiver_ = nullptr;  // Null once closed.
  bool abandoned_ = false;
  // Pieces number `freed_` and up; those before `offered_` are in the pipe. The caller's queue
  // depth bounds it.
  boost::circular_buffer<Buffer> queue_;
  std::uint64_t freed_ = 0;
  std::uint64_t offered_ = 0;
  std::size_t queued_bytes_ = 0;
  SendGatherer gatherer_;
  Deferred flush_;
  Deferred deliver_;
};

class ThreadedStream final : public Stream {
 public:
  explicit ThreadedStream(Connection& connection) : connection_(connection) {}
  ~ThreadedStream() override { connection_.Abandon(); }

  void Start(Receiver& receiver) override { connection_.Start(receiver); }
  void SendCopy(Bytes bytes) override { connection_.SendCopy(bytes); }
  void Send(Buffer buffer) override { connection_.Send(std::move(buffer)); }
  std::size_t unsent_bytes() const override { return connection_.unsent_bytes(); }
  void ResumeReceiving() override { connection_.Attend(); }

 private:
  Connection& connection_;
};

class ThreadedNetwork final : public Network {
 public:
  ThreadedNetwork(Reactor& reactor, Fd event)
      : reactor_(reactor), plain_(reactor), bell_(reactor, std::move(event), [this] {
          connections_.remove_if(std::mem_fn(&Connection::finished));
          for (Connection& connection : connections_) connection.Attend();
        }) {}

  Status AddThread(std::optional<unsigned> cpu) {
    ARK_ASSIGN(std::unique_ptr<Transmitter> started, Transmitter::Start(bell_, cpu));
    transmitters_.push_back(std::move(started));
    return {};
  }

  std::unique_ptr<Stream> Connect(const std::string& address) override {
    Result<Fd> socket = DialTcp(address);
    // It fails the same way, and tells the receiver.
    if (!socket) return plain_.Connect(address);
    const auto load = [this](const std::unique_ptr<Transmitter>& transmitter) {
      return std::ranges::count_if(
          connections_, [&](const Connection& other) { return other.uses(*transmitter); });
    };
    Transmitter& idlest = **std::ranges::min_element(transmitters_, {}, load);
    return std::make_unique<ThreadedStream>(
        connections_.emplace_back(reactor_, idlest, std::move(*socket)));
  }

  Result<std::unique_ptr<Listener>> Listen(const std::string& /*address*/,
                                           AcceptHandler /*on_accept*/) override {
    return Error(ErrorCode::kUnsupported, "transmission threads take no connections");
  }

 private:
  Reactor& reactor_;
  TcpNetwork plain_;
  std::list<Connection> connections_;
  Bell bell_;
  // Last, so that the threads end before what they use.
  std::vector<std::unique_ptr<Transmitter>> transmitters_;
};

}  // namespace

Result<std::unique_ptr<Network>> StartThreadedNetwork(Reactor& reactor, unsigned threads,
                                                      std::span<const unsigned> cpus) {
  ARK_CHECK(threads > 0);
  ARK_TRY(CheckCpus(cpus));
  ARK_ASSIGN(Fd event, Bell::Open());
  auto network = std::make_unique<ThreadedNetwork>(reactor, std::move(event));
  for (unsigned i = 0; i < threads; ++i) {
    ARK_TRY(network->AddThread(cpus.empty() ? std::nullopt : std::optional(cpus[i % cpus.size()])));
  }
  return std::unique_ptr<Network>(std::move(network));
}

}  // namespace ark
