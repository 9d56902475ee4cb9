#include "proto/channel.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/crc32c.h"

namespace ark {
namespace {

// Small frames arrive many to a read and are copied out; larger parts are read in place.
constexpr std::size_t kStagingBytes = 128 * kKiB;
constexpr std::size_t kDirectBytesMin = 32 * kKiB;

std::uint32_t ChecksumOf(const FrameHeader& header, Bytes meta) {
  return Crc32c(meta, Crc32c(BytesOf(header).subspan(offsetof(FrameHeader, version))));
}

void SendFrame(Stream& stream, FrameHeader header, Bytes meta, const Buffer& data) {
  header.meta_bytes = static_cast<std::uint32_t>(meta.size());
  header.data_bytes = static_cast<std::uint32_t>(data.size());
  header.crc32c = ChecksumOf(header, meta);
  stream.SendCopy(BytesOf(header));
  stream.SendCopy(meta);
  stream.Send(data);
}

}  // namespace

Channel::Channel(std::unique_ptr<Stream> stream, Handler& handler, std::uint64_t meta_bytes_max)
    : handler_(handler), meta_bytes_max_(meta_bytes_max), stream_(std::move(stream)) {
  stream_->Start(*this);
}

void Channel::Send(FrameHeader header, Bytes meta, const Buffer& data) {
  SendFrame(*stream_, header, meta, data);
}

void Channel::Reply(const FrameHeader& request, const Result<Frame>& reply) {
  FrameHeader header = reply ? reply->header : FrameHeader{};
  header.op = request.op;
  header.flags |= kFlagReply;
  header.request_id = request.request_id;
  if (reply) {
    Send(header, reply->meta.bytes(), reply->data);
  } else {
    header.status = static_cast<std::uint16_t>(reply.error().code());
    Send(header, std::as_bytes(std::span(reply.error().message())));
  }
}

void Channel::SetPaused(bool paused) {
  if (std::exchange(paused_, paused) && !paused) stream_->ResumeReceiving();
}

MutableBytes Channel::Missing() {
  switch (part_) {
    case Part::kHeader:
      return std::as_writable_bytes(std::span(&frame_.header, 1)).subspan(filled_);
    case Part::kMeta:
      return frame_.meta.bytes().subspan(filled_);
    default:
      return frame_.data.bytes().subspan(filled_);
  }
}

MutableBytes Channel::ReceiveSpace() {
  if (paused_ || part_ == Part::kClosed) return {};
  const MutableBytes missing = Missing();
  direct_ = missing.size() >= kDirectBytesMin;
  if (direct_) return missing;
  if (staging_.empty()) staging_ = Buffer::Allocate(kStagingBytes);
  return staging_.bytes();
}

void Channel::OnReceived(std::size_t bytes) {
  received_bytes_ += bytes;
  if (direct_) {
    filled_ += bytes;
    FinishParts();
    return;
  }
  // Given back afterwards, so that an idle connection holds no buffer.
  const Buffer staging = std::move(staging_);
  for (Bytes rest = staging.bytes().first(bytes); !rest.empty() && part_ != Part::kClosed;) {
    const MutableBytes missing = Missing();
    const std::size_t step = std::min(missing.size(), rest.size());
    std::memcpy(missing.data(), rest.data(), step);
    rest = rest.subspan(step);
    filled_ += step;
    FinishParts();
  }
}

void Channel::FinishParts() {
  while (part_ != Part::kClosed && Missing().empty()) {
    filled_ = 0;
    if (part_ == Part::kHeader) {
      if (const Status valid = CheckHeader(); !valid) {
        OnClosed(valid.error());
        return;
      }
      frame_.meta = Buffer::Allocate(frame_.header.meta_bytes);
      part_ = Part::kMeta;
    } else if (part_ == Part::kMeta) {
      if (ChecksumOf(frame_.header, frame_.meta.bytes()) != frame_.header.crc32c) {
        OnClosed(Error(ErrorCode::kCorrupt, "a frame's header fails its checksum"));
        return;
      }
      frame_.data = Buffer::Allocate(frame_.header.data_bytes);
      part_ = Part::kData;
    } else {
      part_ = Part::kHeader;
      handler_.OnFrame(std::move(frame_));
    }
  }
}

Status Channel::CheckHeader() const {
  const FrameHeader& header = frame_.header;
  if (header.magic != FrameHeader::kMagic) {
    return Error(ErrorCode::kInvalid, "the peer does not speak Ark's data protocol (bad magic)");
  }
  if (header.version != FrameHeader::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("frame version {} is unknown; this program speaks version {}",
                             header.version, FrameHeader::kVersion));
  }
  if (header.meta_bytes > meta_bytes_max_ || header.data_bytes > kFrameDataBytesMax) {
    return Error(
        ErrorCode::kInvalid,
        fmt::format("a frame is too large: {} bytes of meta and {} of data, "
                    "where the limits are {} and {}",
                    header.meta_bytes, header.data_bytes, meta_bytes_max_, kFrameDataBytesMax));
  }
  return {};
}

void Channel::OnClosed(const Error& why) {
  if (part_ == Part::kClosed) return;
  part_ = Part::kClosed;
  SendRefusal(*stream_, why);
  handler_.OnClosed(why);
}

// Request 0 is never a real one.
void SendRefusal(Stream& stream, const Error& why) {
  SendFrame(stream, {.flags = kFlagReply, .status = static_cast<std::uint16_t>(why.code())},
            std::as_bytes(std::span(why.message())), {});
}

Frame FrameOf(Bytes meta) { return {.meta = Buffer::CopyOf(meta)}; }

Result<Hello> AcceptHello(const Frame& frame, const Hello& self) {
  if (frame.header.op != Op::kHello) {
    return Error(ErrorCode::kInvalid, "a connection must begin with a hello");
  }
  ARK_ASSIGN(const Hello hello, frame.MetaAs<Hello>());
  if (hello.cluster != self.cluster || hello.server != self.server) {
    return Error(ErrorCode::kUnavailable, "this address belongs to another server or cluster");
  }
  if (hello.oldest_version > self.newest_version || hello.newest_version < self.oldest_version) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the caller speaks protocol versions {} to {}, this server {} to {}",
                             hello.oldest_version, hello.newest_version, self.oldest_version,
                             self.newest_version));
  }
  return hello;
}

}  // namespace ark
