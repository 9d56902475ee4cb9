#include "client/chunk/cluster_client.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "base/codec.h"

namespace ark {
namespace {

// Longer than the manager needs to replace a hung server, which is the quicker way out.
constexpr Duration kPatience = 2500ms;
constexpr Duration kRedialPause = 20ms;
constexpr Duration kRetryPauseMax = 50ms;
// A hung server says nothing, so a client that waits this long asks the others for news.
constexpr Duration kProgressPeriod = 100ms;
constexpr Duration kSeekPause = 5ms;
constexpr Duration kWantPause = 200ms;
constexpr Duration kDirectRetryPeriod = 5s;
constexpr std::size_t kLatenciesMax = 256;

}  // namespace

ClusterClient::ClusterClient(Loop& loop, Network& network, ClusterMap map,
                             std::function<void()> want_map, Keyring* keyring)
    : loop_(loop),
      network_(network),
      map_(std::move(map)),
      want_map_(std::move(want_map)),
      keyring_(keyring),
      map_changed_(loop),
      progress_(loop, [this] { CheckProgress(); }) {}

ClusterClient::~ClusterClient() = default;

void ClusterClient::OfferMap(ClusterMap map) {
  if (map.cluster != map_.cluster || map.version <= map_.version) return;
  // A writer that moved to an older connection would be refused there, for its lower session.
  const bool rerouted = std::ranges::any_of(map_.pools, [&map](const Pool& pool) {
    return map.FindPool(pool.id) != nullptr && map.EncryptionOf(pool.id) != pool.encryption;
  });
  map_ = std::move(map);
  for (auto& [route, link] : links_) {
    const Server* server = map_.FindServer(route.server);
    if (server == nullptr || !server->up || server->incarnation != link.incarnation) {
      link.caller->Close(Error(ErrorCode::kUnavailable, "the server is down or has restarted"));
      link.dialer->Forget();
    } else if (rerouted) {
      link.caller->Close(Error(ErrorCode::kUnavailable, "a pool's encryption has changed"));
      link.dialer->Forget();
    }
  }
  map_changed_.WakeAll();
}

std::unique_ptr<Caller> ClusterClient::Dial(Route route, std::uint8_t flags, Network& network,
                                            const std::string& address, std::string_view note) {
  Pass pass = OwnPass(route.encrypted);
  if (const Ticket* ticket = keyring_ != nullptr ? keyring_->Find({}, {}) : nullptr) {
    pass.ticket = *ticket;
  }
  const Hello hello{.cluster = map_.cluster, .server = route.server, .session = ++last_session_};
  return std::make_unique<Caller>(loop_, network, address, hello, kPatience, pass, flags, note);
}

// Every other attempt is direct.
const Server* ClusterClient::ChooseRelay(const Server& server, std::size_t failures) const {
  // A relay is reached over TCP.
  if (failures % 2 == 0 || !server.up || (rdma_ != nullptr && !rdma_->fallback)) return nullptr;
  for (std::size_t step = 0; step < map_.servers.size(); ++step) {
    const Server& other = map_.servers[(failures / 2 + step) % map_.servers.size()];
    if (other.up && other.id != server.id) return &other;
  }
  return nullptr;
}

// A question about no volume takes whichever connection there is.
ClusterClient::Route ClusterClient::RouteTo(const Server& server, VolumeId volume) const {
  if (volume == VolumeId()) {
    const auto any = links_.lower_bound({server.id});
    if (any != links_.end() && any->first.server == server.id) return any->first;
  }
  return {server.id, NeedsEncryption(map_.EncryptionOf(PoolOf(volume)), server.address)};
}

ClusterClient::Link& ClusterClient::LinkTo(const Server& server, Route route) {
  Link& link = links_[route];
  if (link.caller != nullptr && !link.caller->broken()) return link;
  if (link.caller == nullptr || link.incarnation != server.incarnation) {
    link.failures = 0;
    link.dialer = std::make_unique<Dialer>(
        loop_, network_, rdma_, std::bind_front(&ClusterClient::Dial, this, route, std::uint8_t{0}),
        [&link] { link.caller->Close(Error(ErrorCode::kUnavailable, "RDMA works again")); });
  } else if (loop_.Now() - link.opened < kRedialPause) {
    return link;
  } else {
    link.failures = link.caller->greeted() || link.dialer->on_rdma() ? 0 : link.failures + 1;
    if (link.caller->refused() && keyring_ != nullptr) keyring_->NoteRefusal();
  }
  const Server* relay = ChooseRelay(server, link.failures);
  link.caller = relay != nullptr ? Dial(route, kFlagRelay, network_, relay->address, {})
                                 : link.dialer->Redial(server, link.caller.get());
  link.incarnation = server.incarnation;
  link.opened = loop_.Now();
  link.relayed = relay != nullptr;
  if (link.relayed && !std::exchange(link.probing, true)) tasks_.Spawn(ReturnToDirect(route));
  return link;
}

Task<> ClusterClient::ReturnToDirect(Route route) {
  Link& link = links_[route];
  while (link.relayed && !link.caller->broken()) {
    co_await loop_.Sleep(kDirectRetryPeriod);
    const Server* server = map_.FindServer(route.server);
    if (server == nullptr) break;
    const std::unique_ptr<Caller> probe = Dial(route, 0, network_, server->address, {});
    const Result<Frame> pong = co_await probe->Call({.op = Op::kPing});
    if (pong && link.relayed) {
      link.caller->Close(Error(ErrorCode::kUnavailable, "the direct path works again"));
    }
  }
  link.probing = false;
}

Task<Result<Frame>> ClusterClient::Call(ServerId server_id, FrameHeader header, Bytes meta,
                                        const Buffer& data) {
  const Server* server = map_.FindServer(server_id);
  if (server == nullptr) co_return Error(ErrorCode::kUnavailable, "no server holds this shard yet");
  Link& link = LinkTo(*server, RouteTo(*server, header.volume));
  const Ticket* ticket = keyring_ != nullptr && header.volume != VolumeId()
                             ? keyring_->Find(header.volume, header.writer_epoch)
                             : nullptr;
  if (ticket != nullptr) link.caller->Show(*ticket);
  if (auto& latencies = latencies_us_[server_id][header.op == Op::kRead ? 1 : 0];
      !latencies.empty()) {
    header.latency_us = latencies.back();
    latencies.pop_back();
  }
  if (!progress_.running()) progress_.Start(kProgressPeriod);

  struct Counted {
    explicit Counted(Link& counted) : link(counted) {
      if (link.calls++ == 0) link.progressed = true;
    }
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() { --link.calls; }
    Link& link;
  } const counted(link);
  Result<Frame> reply = co_await link.caller->Call(header, meta, data);
  link.progressed = true;
  if (reply.Is(ErrorCode::kDenied) && ticket != nullptr) {
    link.caller->ForgetShown();
    keyring_->NoteRefusal();
    co_return Error(ErrorCode::kUnavailable, reply.error().message());
  }
  if (reply.Is(ErrorCode::kStale)) tasks_.Spawn(AskForMap(server_id));
  co_return reply;
}

Task<> ClusterClient::AwaitRetry(std::uint64_t version, int attempt) {
  if (map_.version > version) co_return;
  SeekMap();
  co_await map_changed_.WaitFor(
      std::min<Duration>(1ms * (1 << std::min(attempt, 8)), kRetryPauseMax));
}

void ClusterClient::NoteLatency(ServerId server, Op op, Duration latency) {
  auto& latencies = latencies_us_[server][op == Op::kRead ? 1 : 0];
  if (latencies.size() >= kLatenciesMax) return;
  latencies.push_back(static_cast<std::uint32_t>(
      std::clamp<std::int64_t>(latency / 1us, 1, std::numeric_limits<std::uint32_t>::max())));
}

void ClusterClient::SeekMap() {
  const BootTime now = loop_.Now();
  if (now < next_seek_) return;
  next_seek_ = now + kSeekPause;
  // Servers that the map calls down are asked too: the map may be what is wrong.
  for (std::size_t tried = 0; tried < map_.servers.size(); ++tried) {
    const ServerId id = map_.servers[next_to_ask_++ % map_.servers.size()].id;
    if (asking_.contains(id)) continue;
    tasks_.Spawn(AskForMap(id));
    break;
  }
  if (want_map_ && now >= next_want_) {
    next_want_ = now + kWantPause;
    want_map_();
  }
}

Task<> ClusterClient::AskForMap(ServerId server) {
  if (!asking_.insert(server).second) co_return;
  const Result<Frame> reply = co_await Call(server, {.op = Op::kGetMap, .sequence = map_.version});
  asking_.erase(server);
  if (!reply || reply->meta.empty()) co_return;
  if (Result<ClusterMap> map = DecodeMap(AsText(reply->meta.bytes()))) OfferMap(std::move(*map));
}

void ClusterClient::CheckProgress() {
  bool busy = false;
  bool stuck = false;
  for (auto& [route, link] : links_) {
    // A question about the map is no reason to ask another.
    const bool waiting = link.calls > asking_.count(route.server);
    busy = busy || waiting;
    stuck = (!std::exchange(link.progressed, false) && waiting) || stuck;
  }
  if (busy) progress_.Start(kProgressPeriod);
  if (stuck) SeekMap();
}

}  // namespace ark
