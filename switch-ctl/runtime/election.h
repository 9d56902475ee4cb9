#pragma once

// One client's part in P4Runtime's arbitration, for as long as its stream lasts.
//
// The highest election id wins. The low half of ours is random. The high half is 0 on arrival, and
// is raised past the highest that the switch has seen only when there is no primary, or to take
// over. So a newcomer never displaces a working primary, and of two that bid at once, one wins.
//
// It has a thread, and its methods are safe on any other.

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "switch-ctl/runtime/channel.h"

namespace ark {

namespace p4 {
class Arbitration;
}

class Election {
 public:
  using Id = std::pair<std::uint64_t, std::uint64_t>;
  struct Standing {
    bool primary = false;
    Id id;
    // Changes whenever another client may have written.
    std::uint64_t term = 0;
  };

  // Both arguments must outlive it.
  Election(SwitchChannel& channel, const SwitchOptions& options);
  ~Election();

  // Waits for the switch's answer to the latest bid.
  Result<Standing> Await();
  void Outbid();
  bool primary() const;
  bool ended() const;

 private:
  void Listen();
  void Hear(const p4::Arbitration& notice);
  void Bid(std::uint64_t high);
  void BidHighest();

  const SwitchOptions& options_;
  const std::unique_ptr<SwitchChannel::Stream> stream_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Standing standing_;
  Id highest_;
  bool answered_ = false;
  bool closing_ = false;
  std::optional<Error> end_;
  std::thread listener_;
};

}  // namespace ark
