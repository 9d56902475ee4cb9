#include "rdma/stream.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/circular_buffer.hpp>
#include <cerrno>
#include <vector>

#include "base/codec.h"
#include "base/copy.h"
#include "base/send_gatherer.h"
#include "rdma/queue_pair.h"

namespace ark::rdma {
namespace {

// Both are less than a Caller's patience, so that the cause is named.
constexpr Duration kConnectLimit = 1s;
// 4.096 µs times two to this power, for each of eight tries: about a second in all.
constexpr std::uint8_t kAckTimeout = 15;
// Frees an end whose peer has vanished.
constexpr Duration kProbePeriod = 5s;
// What a rejection can carry on every fabric.
constexpr std::size_t kRejectionBytesMax = 148;
constexpr Terms kTerms;

rdma_conn_param Parameters() {
  // No retries for want of a slot: that would be a breach of the credits.
  return {.private_data = &kTerms, .private_data_len = sizeof kTerms, .retry_count = 7};
}

Error Broken(std::string message) { return {ErrorCode::kUnavailable, std::move(message)}; }

Error Rejected(const std::string& private_data) {
  if (private_data.size() <= sizeof(Terms) ||
      LoadAs<Terms>(AsBytes(private_data)).magic != Terms::kMagic) {
    return Broken("nothing listens for RDMA there");
  }
  return Broken(fmt::format("the server says: {}", private_data.c_str() + sizeof(Terms)));
}

class RdmaStream final : public Stream, private Events::Handler {
 public:
  explicit RdmaStream(std::shared_ptr<Events> events)
      : events_(std::move(events)),
        flush_(events_->reactor(), [this] { Flush(); }),
        deliver_(events_->reactor(), [this] { Deliver(); }),
        timer_(events_->reactor(), [this] { OnTimer(); }) {
    timer_.Start(kConnectLimit);
  }

  void Connect(sockaddr_storage& local, sockaddr_storage& remote) {
    Result<Owned<rdma_cm_id>> id = events_->NewId(*this);
    if (!id) return Fail(id.error());
    id_ = std::move(*id);
    Check(Lib().resolve_addr(id_.get(), reinterpret_cast<sockaddr*>(&local),
                             reinterpret_cast<sockaddr*>(&remote), kConnectLimit / 1ms),
          "finding an RDMA device for the server");
  }

  Status Accept(const Events::Event& request, Result<std::shared_ptr<const void>> place) {
    id_.reset(request.id);
    id_->context = static_cast<Events::Handler*>(this);
    Check(CheckTerms(AsBytes(request.private_data)));
    if (place) {
      place_ = std::move(*place);
    } else {
      Fail(place.error());
    }
    rdma_conn_param parameters = Parameters();
    if (!failure_ && Equip()) Check(Lib().accept(id_.get(), &parameters), "accepting over RDMA");
    if (!failure_) return {};
    const std::string refusal =
        (std::string(AsText(BytesOf(kTerms))) + failure_->message()).substr(0, kRejectionBytesMax);
    Lib().reject(id_.get(), refusal.data(), static_cast<std::uint8_t>(refusal.size()));
    return *failure_;
  }

  void Start(Receiver& receiver) override {
    receiver_ = &receiver;
    deliver_.Schedule();
  }

  void SendCopy(Bytes bytes) override {
    if (bytes.empty() || failure_) return;
    gatherer_.Add(bytes, [this](Buffer run) { queue_.push_back(std::move(run)); });
    Queued(bytes.size());
  }

  void Send(Buffer buffer) override {
    if (buffer.size() <= SendGatherer::kCopyBytesMax || failure_) return SendCopy(buffer.bytes());
    EndRun();
    Queued(buffer.size());
    queue_.push_back(std::move(buffer));
  }

  std::size_t unsent_bytes() const override { return unsent_bytes_; }
  void ResumeReceiving() override { deliver_.Schedule(); }

 private:
  struct Message {
    std::uint32_t slot;
    Bytes unread;
  };

  // The receiver hears of it from the loop, after all that arrived before.
  void Fail(const Error& why) {
    if (!failure_) failure_ = why;
    deliver_.Schedule();
  }
  bool Check(const Status& outcome) {
    if (!outcome) Fail(outcome.error());
    return outcome.has_value();
  }
  bool Check(int result, const char* doing) {
    return Check(result == 0 ? Status() : Error::FromErrno(errno, doing));
  }

  bool Equip() {
    std::uint8_t timeout = kAckTimeout;
    Lib().set_option(id_.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1);
    auto pair = QueuePair::Create(events_->reactor(), *id_, [this] { Collect(); });
    if (!pair) return Check(pair.error());
    pair_ = std::move(*pair);
    return true;
  }

  void OnEvent(const Events::Event& event) override {
    if (failure_) return;
    rdma_conn_param parameters = Parameters();
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        Check(Lib().resolve_route(id_.get(), kConnectLimit / 1ms), "finding an RDMA route");
        break;
      case RDMA_CM_EVENT_ROUTE_RESOLVED:
        if (Equip()) Check(Lib().connect(id_.get(), &parameters), "connecting over RDMA");
        break;
      case RDMA_CM_EVENT_ESTABLISHED:
        if (place_ != nullptr || Check(CheckTerms(AsBytes(event.private_data)))) Establish();
        break;
      case RDMA_CM_EVENT_REJECTED:
        Fail(Rejected(event.private_data));
        break;
      case RDMA_CM_EVENT_DISCONNECTED:
        if (pair_ != nullptr) Collect();
        Fail(Broken("the peer closed the connection"));
        break;
      case RDMA_CM_EVENT_ADDR_ERROR:
      case RDMA_CM_EVENT_ROUTE_ERROR:
      case RDMA_CM_EVENT_UNREACHABLE:
        Fail(Broken("the server cannot be reached over RDMA"));
        break;
      default:
        Fail(Broken(fmt::format("{} ({})", Lib().event_str(event.type), event.status)));
    }
  }

  void Establish() {
    if (std::exchange(established_, true)) return;
    timer_.Start(kProbePeriod);
    flush_.Schedule();
  }

  void OnTimer() {
    if (failure_) return;
    if (!established_) return Fail(Broken("no answer came over RDMA"));
    if (!std::exchange(heard_, false) && !probing_) probing_ = Check(pair_->PostProbe());
    timer_.Start(kProbePeriod);
  }

  void Collect() {
    std::array<ibv_wc, 16> room;
    for (std::size_t count = room.size(); count == room.size() && !failure_;) {
      const Result<std::span<ibv_wc>> completions = pair_->Poll(room);
      if (!completions) return Fail(completions.error());
      count = completions->size();
      for (const ibv_wc& completion : *completions) {
        if (!failure_) Complete(completion);
      }
    }
    deliver_.Schedule();
  }

  void Complete(const ibv_wc& completion) {
    if (completion.status == IBV_WC_WR_FLUSH_ERR) {
      Fail(Broken("the link failed"));
    } else if (completion.status != IBV_WC_SUCCESS) {
      Fail(Broken(fmt::format("the link failed ({})", Lib().wc_status_str(completion.status))));
    } else if (completion.wr_id == QueuePair::kSentData) {
      --slots_sending_;
    } else if (completion.wr_id == QueuePair::kSentEmpty) {
      --empties_sending_;
    } else if (completion.wr_id == QueuePair::kSentProbe) {
      probing_ = false;
    } else {
      Receive(completion);
    }
  }

  void Receive(const ibv_wc& completion) {
    heard_ = true;
    // A caller's first message may overtake the news that it has connected.
    if (place_ != nullptr) Establish();
    const auto slot = static_cast<std::uint32_t>(completion.wr_id);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-union-access): the flag is checked below.
    const std::uint32_t returned = ntohl(completion.imm_data);
    const bool has_data = completion.byte_len > 0;
    if (completion.opcode != IBV_WC_RECV || (completion.wc_flags & IBV_WC_WITH_IMM) == 0 ||
        returned > Terms::kCredits - credits_ ||
        (has_data && received_.size() + owed_ >= Terms::kCredits)) {
      return Fail(Error(ErrorCode::kInvalid, "the peer broke the RDMA framing's flow control"));
    }
    credits_ += returned;
    if (has_data) {
      received_.push_back({slot, pair_->ReceiveSlot(slot).first(completion.byte_len)});
    } else {
      Check(pair_->PostReceive(slot));
    }
  }

  void Deliver() {
    while (receiver_ != nullptr && !received_.empty()) {
      const MutableBytes space = receiver_->ReceiveSpace();
      if (space.empty()) break;
      const std::size_t count = TakeReceived(space);
      receiver_->OnReceived(count);
    }
    if (!failure_) {
      flush_.Schedule();
    } else if (receiver_ != nullptr && received_.empty()) {
      std::exchange(receiver_, nullptr)->OnClosed(*failure_);
    }
  }

  std::size_t TakeReceived(MutableBytes space) {
    std::size_t filled = 0;
    while (filled < space.size() && !received_.empty()) {
      Message& message = received_.front();
      const std::size_t count = std::min(space.size() - filled, message.unread.size());
      CopyBytes(message.unread.first(count), space.data() + filled);
      filled += count;
      message.unread = message.unread.subspan(count);
      if (!message.unread.empty()) break;
      if (!failure_ && Check(pair_->PostReceive(message.slot))) ++owed_;
      received_.pop_front();
    }
    return filled;
  }

  void Queued(std::size_t bytes) {
    unsent_bytes_ += bytes;
    flush_.Schedule();
  }

  void EndRun() {
    gatherer_.EndRun([this](Buffer run) { queue_.push_back(std::move(run)); });
  }

  void Flush() {
    if (!established_ || failure_) return;
    EndRun();
    std::size_t next = 0;
    // Sends end in order, so the slots are a ring.
    while (!failure_ && next < queue_.size() && credits_ > 0 &&
           slots_sending_ < QueuePair::kSendSlots) {
      const Bytes message = Fill(pair_->SendSlot(next_slot_), next);
      next_slot_ = (next_slot_ + 1) % QueuePair::kSendSlots;
      ++slots_sending_;
      --credits_;
      Check(pair_->PostSend(message, std::exchange(owed_, 0)));
    }
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<std::ptrdiff_t>(next));
    if (!failure_ && owed_ >= Terms::kCreditsPerEmpty && empties_sending_ < Terms::kEmptiesMax) {
      ++empties_sending_;
      Check(pair_->PostSend({}, std::exchange(owed_, 0)));
    }
  }

  // Moves `next` past the pieces that are used up.
  Bytes Fill(MutableBytes slot, std::size_t& next) {
    std::size_t filled = 0;
    while (filled < slot.size() && next < queue_.size()) {
      Buffer& piece = queue_[next];
      const std::size_t count = std::min(slot.size() - filled, piece.size());
      CopyBytes(piece.bytes().first(count), slot.data() + filled);
      filled += count;
      if (count == piece.size()) {
        ++next;
      } else {
        piece = piece.Slice(count, piece.size() - count);
      }
    }
    unsent_bytes_ -= filled;
    return slot.first(filled);
  }

  std::shared_ptr<Events> events_;
  std::shared_ptr<const void> place_;  // Only an accepted stream has one.
  Owned<rdma_cm_id> id_;
  std::unique_ptr<QueuePair> pair_;
  Receiver* receiver_ = nullptr;  // Null once closed.
  std::optional<Error> failure_;
  bool established_ = false;
  bool heard_ = false;  // Since the timer last fired.
  bool probing_ = false;

  boost::circular_buffer<Message> received_{Terms::kCredits};
  std::uint32_t owed_ = 0;  // Credits that the peer has not been sent yet.

  std::vector<Buffer> queue_;
  SendGatherer gatherer_;
  std::size_t unsent_bytes_ = 0;
  std::uint32_t credits_ = Terms::kCredits;
  std::uint32_t next_slot_ = 0;
  std::uint32_t slots_sending_ = 0;
  std::uint32_t empties_sending_ = 0;

  Deferred flush_;
  Deferred deliver_;
  Timer timer_;
};

}  // namespace

std::unique_ptr<Stream> ConnectStream(std::shared_ptr<Events> events, sockaddr_storage local,
                                      sockaddr_storage remote) {
  auto stream = std::make_unique<RdmaStream>(std::move(events));
  stream->Connect(local, remote);
  return stream;
}

Result<std::unique_ptr<Stream>> AcceptStream(std::shared_ptr<Events> events,
                                             const Events::Event& request,
                                             Result<std::shared_ptr<const void>> place) {
  auto stream = std::make_unique<RdmaStream>(std::move(events));
  ARK_TRY(stream->Accept(request, std::move(place)));
  return std::unique_ptr<Stream>(std::move(stream));
}

}  // namespace ark::rdma
