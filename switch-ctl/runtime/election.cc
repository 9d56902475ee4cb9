#include "switch-ctl/runtime/election.h"

#include <algorithm>
#include <limits>

#include "base/random_id.h"
#include "switch-ctl/runtime/p4runtime.pb.h"

namespace ark {

Election::Election(SwitchChannel& channel, const SwitchOptions& options)
    : options_(options), stream_(channel.Open("/p4.v1.P4Runtime/StreamChannel")) {
  standing_.id.second = RandomId();
  Bid(0);
  listener_ = std::thread([this] { Listen(); });
}

Election::~Election() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  stream_->Cancel();
  listener_.join();
}

Result<Election::Standing> Election::Await() {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, options_.call_limit, [this] { return answered_ || end_; })) {
    return Error(ErrorCode::kTimedOut, "no answer in time");
  }
  if (end_) return *end_;
  return standing_;
}

void Election::Outbid() {
  const std::lock_guard lock(mutex_);
  if (!end_ && !standing_.primary) BidHighest();
}

bool Election::primary() const {
  const std::lock_guard lock(mutex_);
  return standing_.primary;
}

bool Election::ended() const {
  const std::lock_guard lock(mutex_);
  return end_.has_value();
}

void Election::Listen() {
  p4::StreamMessage message;
  while (stream_->Read(message)) {
    if (!message.has_arbitration()) continue;
    std::unique_lock lock(mutex_);
    const bool was_primary = standing_.primary;
    if (!end_) Hear(message.arbitration());
    const bool tell = standing_.primary != was_primary;
    lock.unlock();
    changed_.notify_all();
    if (tell && options_.on_change) options_.on_change();
  }
  std::unique_lock lock(mutex_);
  SwitchAnswer answer = stream_->Finish();
  if (answer.ok()) answer = {SwitchCode::kUnavailable, "the switch ended the stream"};
  if (!end_) end_ = answer.ToError();
  standing_.primary = false;
  // A connection that never worked is no news, and a caller that reconnects on news would spin.
  const bool tell = standing_.term != 0 && !closing_;
  lock.unlock();
  changed_.notify_all();
  if (tell && options_.on_change) options_.on_change();
}

void Election::Hear(const p4::Arbitration& notice) {
  const Id named{notice.election_id().high(), notice.election_id().low()};
  const auto code = static_cast<SwitchCode>(notice.status().code());
  highest_ = std::max(highest_, named);
  // Sent before the switch saw our latest bid, whose answer is still to come.
  if (!answered_ && notice.has_election_id() && named < standing_.id) return;
  const bool won = code == SwitchCode::kOk;
  if (code == SwitchCode::kNotFound || (won && standing_.id.first == 0)) {
    BidHighest();
    return;
  }
  if (!answered_ || won != standing_.primary) ++standing_.term;
  standing_.primary = won;
  answered_ = true;
}

void Election::Bid(std::uint64_t high) {
  standing_.id.first = high;
  standing_.primary = false;
  answered_ = false;
  p4::StreamMessage message;
  p4::Arbitration& bid = *message.mutable_arbitration();
  bid.set_device_id(options_.device_id);
  bid.mutable_election_id()->set_high(high);
  bid.mutable_election_id()->set_low(standing_.id.second);
  // The listener learns of a failure, with its cause.
  stream_->Write(message);
}

void Election::BidHighest() {
  if (highest_.first < std::numeric_limits<std::uint64_t>::max()) {
    Bid(std::max(highest_.first, standing_.id.first) + 1);
    return;
  }
  end_ = Error(ErrorCode::kOutOfRange,
               "a client has used the highest election id; restart the switch's P4Runtime server");
  stream_->Cancel();
}

}  // namespace ark
