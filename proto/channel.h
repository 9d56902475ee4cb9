#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "base/network.h"
#include "proto/wire.h"

namespace ark {

// Frames over a stream. The handler is called from the loop, and must not destroy the channel from
// inside a call. A malformed frame closes the channel, as nothing after it can be trusted.
class Channel final : private Stream::Receiver {
 public:
  class Handler {
   public:
    virtual void OnFrame(Frame frame) = 0;
    // The last call.
    virtual void OnClosed(const Error& why) = 0;

   protected:
    ~Handler() = default;
  };

  Channel(std::unique_ptr<Stream> stream, Handler& handler, std::uint64_t meta_bytes_max);

  // Fills in the sizes and the checksum.
  void Send(FrameHeader header, Bytes meta = {}, const Buffer& data = {});
  // Answers `request` with the frame's meta and data, or with the error.
  void Reply(const FrameHeader& request, const Result<Frame>& reply);

  // While paused, frames already read are still delivered but no more are read.
  void SetPaused(bool paused);
  std::size_t unsent_bytes() const { return stream_->unsent_bytes(); }
  // Grows whenever the peer shows any sign of life.
  std::uint64_t received_bytes() const { return received_bytes_; }

 private:
  enum class Part : std::uint8_t { kHeader, kMeta, kData, kClosed };

  MutableBytes ReceiveSpace() override;
  void OnReceived(std::size_t bytes) override;
  void OnClosed(const Error& why) override;
  // The bytes still missing from the current part.
  MutableBytes Missing();
  void FinishParts();
  Status CheckHeader() const;

  Handler& handler_;
  std::uint64_t meta_bytes_max_;
  Buffer staging_;
  Frame frame_;
  Part part_ = Part::kHeader;
  std::size_t filled_ = 0;
  bool direct_ = false;  // The last space given out was in the frame itself.
  bool paused_ = false;
  std::uint64_t received_bytes_ = 0;
  std::unique_ptr<Stream> stream_;
};

// A reply frame that carries only `meta`.
Frame FrameOf(Bytes meta);

// Tells a peer why its connection ends, on a stream that has no channel.
void SendRefusal(Stream& stream, const Error& why);

// What a server that is `self` answers to a connection's first frame.
Result<Hello> AcceptHello(const Frame& frame, const Hello& self);

}  // namespace ark
