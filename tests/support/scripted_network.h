#pragma once

// A network whose other ends are played by the test, byte by byte and without delays.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "base/codec.h"
#include "base/copy.h"
#include "base/network.h"
#include "proto/channel.h"

namespace ark {

// The test's end of one connection.
class ScriptedPeer {
 public:
  // The end for the code under test. Call it once.
  std::unique_ptr<Stream> Open() { return std::make_unique<End>(state_); }

  // Queues bytes, and delivers as much of the queue as the other end will take.
  void Send(Bytes bytes = {}) {
    State& state = *state_;
    state.unread.append(AsText(bytes));
    std::size_t done = 0;
    while (state.receiver != nullptr && done < state.unread.size()) {
      const MutableBytes space = state.receiver->ReceiveSpace();
      const std::size_t step = std::min(space.size(), state.unread.size() - done);
      if (step == 0) break;
      CopyBytes(AsBytes(state.unread).subspan(done, step), space.data());
      done += step;
      state.receiver->OnReceived(step);
    }
    state.unread.erase(0, done);
  }
  void SendFrame(const FrameHeader& header, Bytes meta = {}, const Buffer& data = {}) {
    Send(AsBytes(Encode(header, meta, data)));
  }
  void Close() {
    if (auto* receiver = std::exchange(state_->receiver, nullptr)) {
      receiver->OnClosed(Error(ErrorCode::kUnavailable, "the peer has gone"));
    }
  }

  // Until these are called, what the other end has sent counts as unsent there.
  std::string Receive() { return std::exchange(state_->unsent, {}); }
  std::vector<Frame> ReceiveFrames() {
    ScriptedPeer peer;
    Collector collector;
    const Channel channel(peer.Open(), collector, kReplyMetaBytesMax);
    peer.Send(AsBytes(Receive()));
    return std::move(collector.frames);
  }

  bool dropped() const { return state_->dropped; }
  std::size_t unread_bytes() const { return state_->unread.size(); }
  std::size_t unsent_bytes() const { return state_->unsent.size(); }

  static std::string Encode(const FrameHeader& header, Bytes meta = {}, const Buffer& data = {}) {
    ScriptedPeer peer;
    Collector collector;
    Channel(peer.Open(), collector, 0).Send(header, meta, data);
    return peer.Receive();
  }

  struct Collector final : Channel::Handler {
    void OnFrame(Frame frame) override { frames.push_back(std::move(frame)); }
    void OnClosed(const Error& /*why*/) override {}
    std::vector<Frame> frames;
  };

 private:
  struct State {
    Stream::Receiver* receiver = nullptr;
    std::string unread;
    std::string unsent;
    bool dropped = false;
  };
  class End final : public Stream {
   public:
    explicit End(std::shared_ptr<State> state) : state_(std::move(state)) {}
    ~End() override {
      state_->receiver = nullptr;
      state_->dropped = true;
    }
    void Start(Receiver& receiver) override { state_->receiver = &receiver; }
    void SendCopy(Bytes bytes) override { state_->unsent.append(AsText(bytes)); }
    void Send(Buffer buffer) override { SendCopy(buffer.bytes()); }
    std::size_t unsent_bytes() const override { return state_->unsent.size(); }
    void ResumeReceiving() override {}

   private:
    std::shared_ptr<State> state_;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// It has one listener, whatever the address.
class ScriptedNetwork final : public Network {
 public:
  std::unique_ptr<Stream> Connect(const std::string& /*address*/) override {
    return called.emplace_back().Open();
  }
  Result<std::unique_ptr<Listener>> Listen(const std::string& address,
                                           AcceptHandler on_accept) override {
    accept = std::move(on_accept);
    return std::make_unique<Port>(address);
  }

  std::vector<ScriptedPeer> called;
  AcceptHandler accept;

 private:
  class Port final : public Listener {
   public:
    explicit Port(std::string address) : address_(std::move(address)) {}
    const std::string& address() const override { return address_; }

   private:
    std::string address_;
  };
};

}  // namespace ark
