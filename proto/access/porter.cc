#include "proto/access/porter.h"

#include "base/log.h"
#include "proto/access/tls_stream.h"
#include "proto/channel.h"

namespace ark {
namespace {

// Long enough for the reason to leave.
constexpr Duration kFarewell = 100ms;
constexpr Duration kComplaintPeriod = 10s;

}  // namespace

class Porter::Arrival final : private Stream::Receiver {
 public:
  Arrival(Porter& porter, std::unique_ptr<Stream> accepted)
      : porter_(porter),
        judge_(porter.loop_, [this] { Judge(); }),
        deadline_(porter.loop_, [this] { Leave(); }),
        stream_(Challenge(porter.loop_, std::move(accepted), [this](Result<Pass> proved) {
          proved_ = std::move(proved);
          judge_.Schedule();
        })) {
    deadline_.Start(kHandshakeLimit);
  }

  bool gone() const { return gone_; }

 private:
  void Judge() {
    if (proved_.Is(ErrorCode::kUnavailable)) return Leave();
    if (!proved_) return Refuse(proved_.error());
    if (!proved_->ticket) {
      return Refuse(Error(ErrorCode::kDenied,
                          "this server admits only callers with a ticket; set ARK_DIR to the "
                          "folder of a host that has joined its cluster"));
    }
    Visitor visitor(porter_.loop_.clock(), *proved_);
    if (const Status standing = visitor.CheckStanding(); !standing) return Refuse(standing.error());
    porter_.admit_(std::move(stream_), std::move(visitor));
    Leave();
  }

  void Refuse(const Error& why) {
    porter_.NoteRefusal(why);
    stream_->Start(*this);
    SendRefusal(*stream_, why);
    deadline_.Start(kFarewell);
  }

  void Leave() {
    gone_ = true;
    porter_.sweep_.Schedule();
  }

  // Nothing that a refused caller sends is read.
  MutableBytes ReceiveSpace() override { return {}; }
  void OnReceived(std::size_t /*bytes*/) override {}
  void OnClosed(const Error& /*why*/) override {}

  Porter& porter_;
  Result<Pass> proved_;
  bool gone_ = false;
  Deferred judge_;
  Timer deadline_;
  std::unique_ptr<Stream> stream_;
};

Porter::Porter(Loop& loop, Admit admit)
    : loop_(loop),
      admit_(std::move(admit)),
      sweep_(loop, [this] { waiting_.remove_if(std::mem_fn(&Arrival::gone)); }) {}

Porter::~Porter() = default;

void Porter::Receive(std::unique_ptr<Stream> accepted) {
  if (CurrentDataCredentials() == nullptr) return admit_(std::move(accepted), Visitor());
  if (waiting_.size() >= kWaitingMax) waiting_.pop_front();
  waiting_.emplace_back(*this, std::move(accepted));
}

void Porter::NoteRefusal(const Error& why) {
  if (loop_.Now() < next_complaint_) return;
  next_complaint_ = loop_.Now() + kComplaintPeriod;
  Log(LogLevel::kWarning, "refused a connection: {}", why.message());
}

}  // namespace ark
