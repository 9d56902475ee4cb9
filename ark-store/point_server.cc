#include "ark-store/point_server.h"

#include <fmt/core.h>

#include <deque>

#include "proto/channel.h"

namespace ark {
namespace {

constexpr Allowances kAllowances{
    .guest_bytes = 64 * kMiB, .peer_bytes = 16 * kMiB, .connections = 4096};
constexpr std::size_t kOpenPointsMax = 4;  // For each connection. libark opens one.
constexpr std::size_t kCachedPointsMax = 64;
// A caller that does not read its replies is not served, and then not listened to.
constexpr std::size_t kUnsentBytesMax = 8 * kMiB;
constexpr std::size_t kQueuedRequestsMax = 256;

}  // namespace

struct PointServer::OpenPoint : Linked {
  std::unique_ptr<PointReader> reader;
};

class PointServer::Connection final : private Channel::Handler {
 public:
  Connection(PointServer& server, std::unique_ptr<Stream> stream, Visitor visitor)
      : server_(server),
        visitor_(std::move(visitor)),
        work_(server.loop_, [this] { Work(); }),
        channel_(std::move(stream), *this, kRequestMetaBytesMax) {}

  bool closed() const { return closed_; }

 private:
  void OnFrame(Frame frame) override {
    if (closed_) return;
    const Status standing = frame.header.op == Op::kOpenPoint ? visitor_.CheckStanding()
                                                              : visitor_.CheckStandingToReadOn();
    if (!standing) {
      channel_.Reply({}, standing.error());
      return OnClosed(standing.error());
    }
    frame.data = {};  // No request has any.
    queue_.push_back(std::move(frame));
    if (queue_.size() >= kQueuedRequestsMax) channel_.SetPaused(true);
    if (!work_.running()) work_.Start({});
  }

  void OnClosed(const Error& /*why*/) override {
    closed_ = true;
    server_.sweep_.Schedule();
  }

  // A little in each turn of the loop, so that replies flow and no connection starves another.
  void Work() {
    const std::size_t limit = std::min(channel_.unsent_bytes() + kMiB, kUnsentBytesMax);
    for (int served = 0; served < 32 && !queue_.empty() && channel_.unsent_bytes() < limit;
         ++served) {
      const Op op = queue_.front().header.op;
      channel_.Reply(queue_.front().header, Answer(queue_.front()));
      queue_.pop_front();
      // Its reply may be tiny, and have taken megabytes of index.
      if (op == Op::kPointExtents) break;
    }
    if (queue_.size() < kQueuedRequestsMax) channel_.SetPaused(false);
    if (!queue_.empty()) work_.Start(limit == kUnsentBytesMax ? Duration(1ms) : Duration(1));
  }

  Result<Frame> Answer(const Frame& request) {
    if (!greeted_) {
      // A point names its cluster, and a store may hold those of several.
      const Hello self{.cluster = request.MetaAs<Hello>().value_or(Hello{}).cluster};
      ARK_TRY(AcceptHello(request, self));
      greeted_ = true;
      return FrameOf(BytesOf(self));
    }
    const FrameHeader& header = request.header;
    switch (header.op) {
      case Op::kPing:
        return Frame{};
      case Op::kOpenPoint:
        return Open(request);
      case Op::kClosePoint:
        points_.erase(header.sequence);
        return Frame{};
      case Op::kRead:
      case Op::kDescribe:
        return Read(header);
      case Op::kPointExtents:
        return Extents(request);
      default:
        return Error(ErrorCode::kUnsupported, "a store serves only reads of points");
    }
  }

  Result<Frame> Open(const Frame& request) {
    ARK_ASSIGN(const auto wanted, request.MetaAs<OpenPointRequest>());
    if (wanted.lane >= kLanesMax) return Error(ErrorCode::kInvalid, "the lane is out of bounds");
    if (points_.size() >= kOpenPointsMax) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("a connection has at most {} points open", kOpenPointsMax));
    }
    ARK_TRY(visitor_.CheckOpening(wanted.cluster, wanted.volume, wanted.stamp));
    const HistoryKey key{wanted.cluster, wanted.volume, static_cast<std::uint32_t>(wanted.lane)};
    ARK_ASSIGN(auto reader, server_.store_.OpenPoint(key, wanted.stamp));
    points_[request.header.sequence].reader = std::move(reader);
    return Frame{};
  }

  Result<PointReader*> ReaderFor(const FrameHeader& header, ByteRange range) {
    const auto point = points_.find(header.sequence);
    if (point == points_.end()) return Error(ErrorCode::kNotFound, "that point is not open");
    if (range.length == 0 || range.length > kVolumeBytesMax ||
        range.offset > kVolumeBytesMax - range.length) {
      return Error(ErrorCode::kInvalid, "the range is empty, or past 64 TiB");
    }
    List<Linked>& cached = server_.cached_;
    point->second.unlink();
    if (cached.size() == kCachedPointsMax) {
      static_cast<OpenPoint&>(cached.front()).reader->DropCaches();
      cached.pop_front();
    }
    cached.push_back(point->second);
    return point->second.reader.get();
  }

  Result<Frame> Read(const FrameHeader& header) {
    ARK_ASSIGN(PointReader * reader, ReaderFor(header, header.range()));
    if (BlocksTouched(header.range()) * kBlockBytes > kFrameDataBytesMax) {
      return Error(ErrorCode::kInvalid, "a read may touch at most 1 MiB of blocks");
    }
    ARK_ASSIGN(Blocks blocks, reader->Read(header.range()));
    if (header.op == Op::kDescribe) blocks.data = {};
    return Frame{.meta = std::move(blocks.infos), .data = std::move(blocks.data)};
  }

  Result<Frame> Extents(const Frame& request) {
    ARK_ASSIGN(const auto range, request.MetaAs<ByteRange>());
    ARK_ASSIGN(PointReader * reader, ReaderFor(request.header, range));
    ARK_ASSIGN(const auto extents, reader->Extents(range));
    const std::size_t count = std::min(extents.size(), kMiB / sizeof(PointExtent));
    return FrameOf(std::as_bytes(std::span(extents).first(count)));
  }

  PointServer& server_;
  Visitor visitor_;
  bool greeted_ = false;
  bool closed_ = false;
  std::map<std::uint64_t, OpenPoint> points_;
  std::deque<Frame> queue_;
  Timer work_;
  Channel channel_;
};

PointServer::PointServer(Loop& loop, Store& store)
    : loop_(loop),
      store_(store),
      sweep_(loop,
             [this] {
               connections_.remove_if(
                   [](const Connection& connection) { return connection.closed(); });
             }),
      admission_(loop, kAllowances),
      porter_(loop, [this](std::unique_ptr<Stream> stream, Visitor visitor) {
        stream = admission_.Wrap(std::move(stream));
        if (stream) connections_.emplace_back(*this, std::move(stream), std::move(visitor));
      }) {}

PointServer::~PointServer() = default;

Result<std::string> PointServer::Listen(Network& network, const std::string& address) {
  ARK_TRY(CheckMayListen(address));
  ARK_ASSIGN(listener_, network.Listen(address, [this](std::unique_ptr<Stream> stream) {
    porter_.Receive(std::move(stream));
  }));
  return listener_->address();
}

}  // namespace ark
