#include "ark-store/pacer.h"

#include <algorithm>
#include <vector>

#include "base/codec.h"

namespace ark {
namespace {

// Each costs a message for each turn. The threads of one host see much the same.
constexpr std::size_t kNeighboursMax = 8;
constexpr std::size_t kStrangersMax = 3;
constexpr Duration kServerPatience = 500ms;
constexpr Duration kRedialPause = 10s;
constexpr Duration kWaitMax = 2s;
constexpr Duration kTurnMax = 100ms;

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

std::uint32_t Micros(Duration time) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(time / 1us, UINT32_MAX));
}

// Spread over the list, in which one device's servers are next to each other.
std::vector<const Server*> ChooseServers(const ClusterMap& map, std::string_view address) {
  std::vector<const Server*> neighbours;
  std::vector<const Server*> strangers;
  for (const Server& server : map.servers) {
    if (!server.up) continue;
    (HostOf(server.address) == HostOf(address) ? neighbours : strangers).push_back(&server);
  }
  const auto& candidates = neighbours.empty() ? strangers : neighbours;
  std::vector<const Server*> chosen(
      std::min(candidates.size(), neighbours.empty() ? kStrangersMax : kNeighboursMax));
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    chosen[i] = candidates[i * candidates.size() / chosen.size()];
  }
  return chosen;
}

}  // namespace

Pacer::Pacer(std::string address, MapSource map)
    : address_(std::move(address)), map_(std::move(map)) {
  if (auto reactor = EpollReactor::Create()) {
    reactor_ = std::move(*reactor);
    network_.emplace(*reactor_);
  }
  Restart();
}

Duration Pacer::Restart() {
  turn_began_ = turn_ends_ = SystemClock().Now();
  return std::exchange(waited_, {});
}

bool Pacer::Step(bool behind) {
  if (reactor_ != nullptr && reactor_->Now() >= turn_ends_) reactor_->BlockOn(AwaitTurn(behind));
  return among_guests_;
}

Task<> Pacer::AwaitTurn(bool behind) {
  const BootTime ended = reactor_->Now();
  for (;;) {
    const Duration rested = reactor_->Now() - ended;
    const StoreTurnRequest request{Micros(ended - turn_began_), Micros(rested), behind ? 1U : 0U};
    const StoreTurn turn = co_await AskAll(request);
    if (turn.wait_us == 0 || rested >= kWaitMax) {
      turn_began_ = reactor_->Now();
      turn_ends_ = turn_began_ + turn.work_us * 1us;
      among_guests_ = turn.among_guests != 0 || turn.wait_us != 0;
      co_return;
    }
    const Duration wait = std::min<Duration>(turn.wait_us * 1us, kWaitMax - rested);
    waited_ += wait;
    co_await reactor_->Sleep(wait);
  }
}

Task<StoreTurn> Pacer::AskAll(StoreTurnRequest request) {
  StoreTurn strictest{.work_us = Micros(kTurnMax)};
  const std::shared_ptr<const ClusterMap> map = map_();
  if (map == nullptr) co_return strictest;
  auto known = std::exchange(links_, {});
  std::vector<std::pair<Link*, Task<Result<Frame>>>> calls;
  for (const Server* server : ChooseServers(*map, address_)) {
    Link& link = links_[server->id] = std::move(known[server->id]);
    if (std::exchange(link.incarnation, server->incarnation) != server->incarnation) {
      link.caller.reset();
      link.retry_at = {};
    }
    if (reactor_->Now() < link.retry_at) continue;
    if (link.caller == nullptr) {
      const Hello hello{.cluster = map->cluster, .server = server->id};
      const Pass pass = OwnPass(NeedsEncryption(Encryption::kAuto, server->address));
      link.caller = std::make_unique<Caller>(*reactor_, *network_, server->address, hello,
                                             kServerPatience, pass);
    }
    calls.emplace_back(&link, link.caller->Call({.op = Op::kStoreTurn}, BytesOf(request)));
  }
  for (const auto& call : calls) {
    const Result<Frame> reply = co_await call.second;
    const Result<StoreTurn> turn = reply ? reply->MetaAs<StoreTurn>() : reply.error();
    if (!turn) {
      call.first->caller.reset();
      call.first->retry_at = reactor_->Now() + kRedialPause;
      continue;
    }
    strictest.wait_us = std::max(strictest.wait_us, turn->wait_us);
    strictest.work_us = std::min(strictest.work_us, turn->work_us);
    strictest.among_guests |= turn->among_guests;
  }
  co_return strictest;
}

}  // namespace ark
