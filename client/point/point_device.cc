#include "client/point/point_device.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/task_window.h"
#include "proto/caller.h"

namespace ark {
namespace {

constexpr Duration kPatience = 4s;
constexpr Duration kRetryPeriod = 100ms;
constexpr Duration kRelocatePeriod = 500ms;
// A home that was unreachable is asked last for this long.
constexpr Duration kShunPeriod = 10s;
constexpr Duration kTicketRenewalPeriod = std::chrono::hours(1);
constexpr std::size_t kReadsInFlight = 8;
constexpr std::uint64_t kHandle = 1;

// One store's copy of one lane. It has a connection of its own.
struct Home {
  std::string address;
  std::unique_ptr<Caller> caller{};
  bool open = false;  // On this connection.
  BootTime shunned_until{};
};

class StoredPoint final : public PointDevice {
 public:
  StoredPoint(Loop& loop, Network& network, PointDescriptor point, PointOptions options)
      : loop_(loop), network_(network), point_(std::move(point)), options_(std::move(options)) {
    lanes_.resize(point_.lanes.size());
    AddHomes(point_);
    TakeTicket(point_);
    if (ticket_ && options_.relocate) renewing_ = KeepTicketFresh();
  }

  // Opens the point at every home, so that each keeps it, and waits for the first in each lane.
  Task<Status> Open() {
    for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      const auto progress = std::make_shared<Opening>(loop_, lanes_[lane].size());
      for (const auto& home : lanes_[lane]) openings_.Spawn(OpenAt(home, lane, progress));
      while (progress->pending > 0 && !progress->outcome) co_await progress->changed.Wait();
      if (!progress->outcome) co_return progress->outcome.error().While("opening " + Label());
    }
    co_return Status();
  }

  std::uint64_t size() const override { return point_.size; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    TaskWindow window(kReadsInFlight);
    for (std::uint64_t offset = range.offset; offset < range.end();) {
      const bool healthy = co_await window.Room();
      if (!healthy) break;
      const std::uint64_t end = std::min(range.end(), RoundUp(offset + 1, kFrameDataBytesMax));
      window.Add(ReadWindow({offset, end - offset}, sink));
      offset = end;
    }
    co_return co_await window.Finish();
  }

  Task<Result<Blocks>> ReadBlocks(ByteRange range) override {
    Blocks blocks;
    const Accept accept = [&](const Frame& reply) -> Status {
      ARK_ASSIGN(blocks, Blocks::Parse(reply.meta, reply.data, BlocksTouched(range)));
      if (blocks.CountDamaged() == 0) return {};
      return Error(ErrorCode::kCorrupt, "the data was damaged on its way");
    };
    ARK_CO_TRY(co_await Ask(ReadOf(range), {}, accept));
    co_return blocks;
  }

  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    if (lanes_.size() > 1) {
      range.length =
          std::min(range.end(), RoundUp(range.offset + 1, kLaneStripeBytes)) - range.offset;
    }
    std::vector<Extent> extents;
    const FrameHeader header{.op = Op::kPointExtents, .offset = range.offset, .sequence = kHandle};
    const Accept accept = [&](const Frame& reply) { return TakeExtents(reply, range, extents); };
    ARK_CO_TRY(co_await Ask(header, BytesOf(range), accept));
    co_return extents;
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override {
    std::uint64_t bytes = 0;
    for (std::uint64_t offset = 0; offset < size();) {
      const ByteRange rest{offset, size() - offset};
      ARK_CO_ASSIGN(const auto extents, co_await BlockStatus(rest));
      for (const Extent& extent : extents) {
        if (extent.state == BlockState::kData) bytes += extent.range.length;
      }
      offset = extents.back().range.end();
    }
    co_return bytes;
  }

  Task<Status> Write(std::uint64_t /*offset*/, Buffer /*data*/, Stamp /*stamp*/) override {
    co_return ReadOnly();
  }
  Task<Status> Zero(ByteRange /*range*/, Stamp /*stamp*/) override { co_return ReadOnly(); }
  Task<Status> WriteIfAbsent(std::uint64_t /*offset*/, Blocks /*blocks*/) override {
    co_return ReadOnly();
  }
  Task<Status> Resize(std::uint64_t /*size*/, Stamp /*stamp*/) override { co_return ReadOnly(); }
  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp /*since*/) override {
    co_return Error(ErrorCode::kUnsupported, Label() + " does not track changes");
  }

 private:
  using Accept = std::function<Status(const Frame&)>;
  using Homes = std::vector<std::shared_ptr<Home>>;
  struct Opening {
    Opening(Loop& loop, std::size_t homes) : pending(homes), changed(loop) {}
    std::size_t pending;
    Status outcome = Error(ErrorCode::kUnavailable, "no store holds it");
    WaitQueue changed;
  };

  std::string Label() const { return fmt::format("the point of volume '{}'", point_.name); }
  Error ReadOnly() const { return {ErrorCode::kReadOnly, Label() + " is read-only"}; }

  // Whatever else `found` says, the homes are asked for this point's own stamps.
  void AddHomes(const PointDescriptor& found) {
    for (std::size_t lane = 0; lane < std::min(lanes_.size(), found.lanes.size()); ++lane) {
      const auto& addresses = found.lanes[lane].homes;
      if (addresses.empty()) continue;
      Homes& homes = lanes_[lane];
      std::erase_if(homes, [&](const auto& home) {
        return std::ranges::count(addresses, home->address) == 0;
      });
      for (const std::string& address : addresses) {
        if (std::ranges::count(homes, address, &Home::address) == 0) {
          homes.push_back(std::make_shared<Home>(Home{address}));
        }
      }
    }
  }

  // A time may come to resolve to other stamps, and a ticket for those is of no use here.
  void TakeTicket(const PointDescriptor& found) {
    const Result<Ticket> ticket = DecodeTicket(found.ticket);
    if (ticket && found.volume == point_.volume &&
        std::ranges::equal(found.lanes, point_.lanes, {}, &PointLane::stamp, &PointLane::stamp)) {
      ticket_ = *ticket;
    }
  }

  Task<> KeepTicketFresh() {
    for (;;) {
      co_await loop_.Sleep(kTicketRenewalPeriod);
      co_await Relocate();
    }
  }

  Task<Result<Frame>> Call(std::shared_ptr<Home> home, std::uint32_t lane, FrameHeader header,
                           Bytes meta) {
    if (home->caller == nullptr || home->caller->broken()) {
      Pass pass = OwnPass(NeedsEncryption(Encryption::kAuto, home->address));
      if (ticket_) pass.ticket = ticket_;
      home->caller = std::make_unique<Caller>(loop_, network_, home->address,
                                              Hello{.cluster = point_.cluster}, kPatience, pass);
      home->open = false;
    }
    // A store answers in order, so the request need not wait for the opening.
    Task<Result<Frame>> opening;
    if (!std::exchange(home->open, true)) {
      const OpenPointRequest request{point_.cluster, point_.volume, point_.lanes[lane].stamp, lane};
      opening = home->caller->Call({.op = Op::kOpenPoint, .sequence = kHandle}, BytesOf(request));
    }
    Result<Frame> reply = co_await home->caller->Call(header, meta);
    if (!opening.empty()) {
      Result<Frame> opened = co_await opening;
      if (!opened) {
        home->open = false;
        reply = std::move(opened);
      }
    }
    if (reply.Is(ErrorCode::kUnavailable)) home->shunned_until = loop_.Now() + kShunPeriod;
    co_return reply;
  }

  Task<> OpenAt(std::shared_ptr<Home> home, std::uint32_t lane, std::shared_ptr<Opening> progress) {
    const FrameHeader ping{.op = Op::kPing};
    // Until it answers, reads prefer the homes that have.
    home->shunned_until = loop_.Now() + kShunPeriod;
    const Result<Frame> reply = co_await Call(home, lane, ping, {});
    if (reply) home->shunned_until = {};
    if (!progress->outcome) progress->outcome = reply ? Status() : Status(reply.error());
    --progress->pending;
    progress->changed.WakeAll();
  }

  Homes InOrderFor(std::uint64_t offset) const {
    Homes homes = lanes_[LaneOf(offset, lanes_.size())];
    const auto first = static_cast<std::ptrdiff_t>(offset / kHomeStripeBytes % homes.size());
    std::ranges::rotate(homes, homes.begin() + first);
    std::ranges::stable_partition(
        homes, [now = loop_.Now()](const auto& home) { return home->shunned_until <= now; });
    return homes;
  }

  // Asks home after home until `accept` takes a reply. It waits only while none can be reached.
  Task<Status> Ask(FrameHeader header, Bytes meta, const Accept& accept) {
    const BootTime deadline = loop_.Now() + options_.stall_limit;
    for (;;) {
      Status outcome = Error(ErrorCode::kUnavailable, "no store holds it");
      const Homes homes = InOrderFor(header.offset);
      for (const auto& home : homes) {
        const Result<Frame> reply =
            co_await Call(home, LaneOf(header.offset, lanes_.size()), header, meta);
        Status taken = reply ? accept(*reply) : Status(reply.error());
        if (taken) co_return taken;
        if (outcome.Is(ErrorCode::kUnavailable)) outcome = std::move(taken);
      }
      const bool late = options_.stall_limit != Duration() && loop_.Now() >= deadline;
      if (!outcome.Is(ErrorCode::kUnavailable) || late) {
        co_return outcome.error().While(
            fmt::format("reading {} at offset {}", Label(), header.offset));
      }
      co_await loop_.Sleep(kRetryPeriod);
      co_await Relocate();
    }
  }

  Task<> Relocate() {
    if (!options_.relocate || loop_.Now() < relocate_after_) co_return;
    relocate_after_ = loop_.Now() + kRelocatePeriod;
    const Result<PointDescriptor> found = co_await options_.relocate();
    if (!found) co_return;
    AddHomes(*found);
    TakeTicket(*found);
  }

  static FrameHeader ReadOf(ByteRange range) {
    return {.op = Op::kRead,
            .offset = range.offset,
            .length = static_cast<std::uint32_t>(range.length),
            .sequence = kHandle};
  }

  Task<Status> ReadWindow(ByteRange range, ReadSink& sink) {
    const Accept accept = [&](const Frame& reply) -> Status {
      ARK_ASSIGN(const Blocks blocks, Blocks::Parse(reply.meta, reply.data, BlocksTouched(range)));
      return DeliverBlocks(blocks, range, sink);
    };
    co_return co_await Ask(ReadOf(range), {}, accept);
  }

  static Status TakeExtents(const Frame& reply, ByteRange range, std::vector<Extent>& extents) {
    extents.clear();
    std::uint64_t offset = range.offset;
    for (const PointExtent& extent : reply.meta.As<PointExtent>()) {
      if (extent.length > range.end() - offset || extent.length % kSectorBytes != 0 ||
          extent.state > static_cast<std::uint64_t>(BlockState::kData)) {
        extents.clear();
        break;
      }
      AppendExtent(extents, {{offset, extent.length}, static_cast<BlockState>(extent.state)});
      offset += extent.length;
    }
    if (extents.empty()) return Error(ErrorCode::kInvalid, "the store's extents are malformed");
    return {};
  }

  Loop& loop_;
  Network& network_;
  PointDescriptor point_;
  PointOptions options_;
  std::vector<Homes> lanes_;
  BootTime relocate_after_{};
  std::optional<Ticket> ticket_;
  Task<> renewing_;
  TaskScope openings_;
};

}  // namespace

Task<Result<std::unique_ptr<PointDevice>>> OpenPoint(Loop& loop, Network& network,
                                                     PointDescriptor point, PointOptions options) {
  auto device = std::make_unique<StoredPoint>(loop, network, std::move(point), std::move(options));
  ARK_CO_TRY(co_await device->Open());
  co_return std::unique_ptr<PointDevice>(std::move(device));
}

}  // namespace ark
