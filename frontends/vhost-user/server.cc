#include "frontends/vhost-user/server.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <future>
#include <thread>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/epoll_reactor.h"
#include "base/log.h"
#include "base/random_id.h"
#include "base/text/quantities.h"
#include "client/claims/claims.h"
#include "frontends/vhost-user/paths.h"
#include "frontends/vhost-user/relay.h"
#include "proto/agent/grants.h"
#include "proto/agent/peer.h"
#include "proto/agent/socket.h"
#include "proto/history/point.h"

namespace ark::vhost {
namespace {

constexpr std::string_view kClaimsFolder = "claims";
// A guest that has lost its grant, or says nothing after connecting, lasts this many reviews.
constexpr Duration kReviewInterval = 2s;
constexpr int kStrikesMax = 4;
constexpr Duration kRetryDelay = 1s;
constexpr Duration kResolveLimit = 20s;
constexpr int kHoldingPollMs = 2;

Result<sockaddr_un> AddressOf(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("{} is longer than the {} bytes that a socket's path may have; use a "
                             "shorter name or ARK_DIR",
                             path, sizeof address.sun_path - 1));
  }
  path.copy(&address.sun_path[0], path.size());
  return address;
}

Result<ucred> PeerOf(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0) return peer;
  return Error::FromErrno(errno, "cannot tell who is at a socket's other end");
}

// Stands in for the tenure of a point's reader: a snapshot's name can pass to another instant.
Result<std::uint64_t> FingerprintOf(const Export& served) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  ARK_ASSIGN(const std::string reply,
             reactor->BlockOn(AskAgent(*reactor, served.ark_dir, AgentOp::kOpenPoint, served.name,
                                       kResolveLimit)));
  ARK_ASSIGN(const PointDescriptor point, DecodePoint(AsBytes(reply)));
  const auto instant = static_cast<std::uint64_t>(point.time.time_since_epoch().count());
  return (instant ^ (std::uint64_t{Crc32c(BytesOf(point.volume))} << 32)) | std::uint64_t{1} << 63;
}

bool IsTrusted(const ucred& peer) { return peer.uid == 0 || peer.uid == geteuid(); }

Result<std::string> AskForGrant(const std::string& ark_dir, const ucred& peer) {
  if (IsTrusted(peer)) return std::string();
  return AskOnBehalf(ark_dir, peer.uid, peer.pid, AgentOp::kListGrants, {});
}

// One connection of a guest. Once it has spoken it gets a daemon, and once that is ready, a relay.
struct Guest {
  Fd socket;
  ucred peer{};
  NbdClient process{};
  NbdClaim claim{};
  bool claimed = false;  // It has had the disk before, or has it now.
  bool spoke = false;
  bool writes = false;
  int strikes = 0;
  BootTime next_attempt{};
  std::unique_ptr<Backend> backend{};
  std::optional<Relay> relay{};
  std::future<Result<std::string>> review{};  // The agent's answer about its grant.

  // Whether its next message can be taken.
  bool heard() const { return relay ? !relay->holding() : !spoke; }
};

class Server {
 public:
  Server(Export served, PointName point, Fd listener, Fd signals)
      : served_(std::move(served)),
        point_(std::move(point)),
        folder_(FolderOf(served_.ark_dir)),
        listener_(std::move(listener)),
        signals_(std::move(signals)) {}

  void Run() {
    for (BootTime review = SystemClock().Now();;) {
      std::array<pollfd, 4> watched{
          {{signals_.get(), POLLIN}, {listener_.get(), POLLIN}, {-1}, {-1, POLLIN}}};
      int wait_ms = -1;
      if (guest_) {
        watched[2] = {guest_->socket.get(), static_cast<short>(guest_->heard() ? POLLIN : 0)};
        if (guest_->backend) watched[3].fd = guest_->backend->socket();
        const bool holding = guest_->relay && guest_->relay->holding();
        wait_ms = holding ? kHoldingPollMs : static_cast<int>(kRetryDelay / 1ms);
      }
      poll(watched.data(), watched.size(), wait_ms);
      if (watched[0].revents != 0) return;
      if (guest_) {
        Status going = Converse(*guest_, watched[2].revents != 0, watched[3].revents != 0);
        if (going && SystemClock().Now() >= review) {
          going = Review(*guest_);
          review = SystemClock().Now() + kReviewInterval;
        }
        if (!going) Dismiss(going.error());
      }
      if (watched[1].revents != 0) {
        if (const Status admitted = Admit(); !admitted) Complain(admitted.error().message());
      }
    }
  }

 private:
  // A failure may repeat every second, and anybody can connect.
  void Complain(const std::string& what) {
    const BootTime now = SystemClock().Now();
    if (now < complained_ + (what == complaint_ ? 60s : 100ms)) return;
    complained_ = now;
    complaint_ = what;
    Log(LogLevel::kWarning, "{}", what);
  }

  // Whether it may write. kDenied only if it is known to have no grant.
  Result<bool> CheckGrant(const Guest& guest) const {
    return JudgeGrant(guest, AskForGrant(served_.ark_dir, guest.peer));
  }

  Result<bool> JudgeGrant(const Guest& guest, const Result<std::string>& reply) const {
    const bool live = point_.kind == PointName::Kind::kLive;
    const ucred& peer = guest.peer;
    if (IsTrusted(peer)) return live;
    // The answer is about whichever process has the pid now.
    if (NbdClient::Of(peer.pid).birth != guest.process.birth || PeerHasEnded(guest.socket.get())) {
      return Error(ErrorCode::kDenied, guest.process.Describe() + " has ended");
    }
    if (!reply) return reply.error();
    ARK_ASSIGN(const std::vector<Grant> grants, DecodeGrants(*reply));
    if (grants.size() != 1) return Error(ErrorCode::kInvalid, "the agent has named no grant");
    const Reach reach = grants[0].ReachOf(point_);
    if (reach == Reach::kNone || (guest.writes && reach != Reach::kWrite)) {
      return grants[0].Refuse(Quote(served_.name));
    }
    if (reach == Reach::kPast && !guest.backend) {
      ARK_TRY(AskOnBehalf(served_.ark_dir, peer.uid, peer.pid, AgentOp::kOpenPoint, served_.name));
    }
    return reach == Reach::kWrite;
  }

  Status Admit() {
    Guest guest{.socket = Fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC))};
    if (!guest.socket.valid()) return {};
    // FindServer() only looks.
    if (char byte = 0; recv(guest.socket.get(), &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0) return {};
    ARK_ASSIGN(guest.peer, PeerOf(guest.socket));
    guest.process = NbdClient::Of(guest.peer.pid);
    if (guest_ && guest_->spoke) {
      return Error(ErrorCode::kBusy,
                   fmt::format("refusing {}: the disk is in use by {}", guest.process.Describe(),
                               guest_->process.Describe()));
    }
    ARK_TRY(FindClaim(guest));
    // The grant is checked again before each daemon.
    const Result<bool> granted = CheckGrant(guest);
    if (!granted && (granted.Is(ErrorCode::kDenied) || !guest.claimed)) return granted.error();
    guest_.emplace(std::move(guest));
    return {};
  }

  // Also clears away the claims of processes that have ended.
  Status FindClaim(Guest& guest) const {
    std::string name = served_.name;
    std::ranges::replace(name, '@', '+');
    guest.claim = {.volume = name, .client = guest.process, .tenure = RandomId()};
    ARK_ASSIGN(const std::vector<NbdClaim> claims, ListClaims(folder_, name, kClaimsFolder));
    for (const NbdClaim& claim : claims) {
      if (claim.tenure == 0) {
        return Error(
            ErrorCode::kCorrupt,
            fmt::format("cannot understand {}; stop its guest, and remove it", claim.path));
      }
      if (claim.client.pid == guest.process.pid && claim.client.birth == guest.process.birth) {
        guest.claim = claim;
        guest.claimed = true;
      } else if (claim.client.HasEnded()) {
        ARK_TRY(RemoveClaim(folder_, claim, kClaimsFolder));
      }
    }
    return {};
  }

  Status CheckSamePoint(const Guest& guest) const {
    if (point_.kind == PointName::Kind::kLive) return {};
    ARK_ASSIGN(const std::uint64_t fingerprint, FingerprintOf(served_));
    if (fingerprint == guest.claim.tenure) return {};
    return Error(ErrorCode::kFenced, "the name now means another point; restart the guest");
  }

  Status StartBackend(Guest& guest) const {
    ARK_ASSIGN(guest.writes, CheckGrant(guest));
    if (!guest.claimed && point_.kind != PointName::Kind::kLive) {
      ARK_ASSIGN(guest.claim.tenure, FingerprintOf(served_));
    }
    const Backend::Options options{guest.peer, guest.writes ? guest.claim.tenure : 0,
                                   guest.claimed};
    ARK_ASSIGN(guest.backend, Backend::Start(served_, options));
    return {};
  }

  // QEMU 7.2 never speaks again once a reconnection has been broken off. So a guest that has had
  // the disk is kept waiting for as long as there is hope.
  Status TryAgain(Guest& guest, const Error& why) {
    guest.backend.reset();
    if (!guest.claimed || why.code() == ErrorCode::kDenied || why.code() == ErrorCode::kFenced) {
      return why;
    }
    if (guest.writes && served_.is_superseded(guest.claim)) {
      return Error(
          ErrorCode::kFenced,
          "the volume has had another writer since, or has been removed; restart the guest");
    }
    Complain(fmt::format("{} waits for its disk: {}", guest.process.Describe(), why.message()));
    guest.next_attempt = SystemClock().Now() + kRetryDelay;
    return {};
  }

  // Until the guest has a relay.
  Status Prepare(Guest& guest, bool guest_speaks, bool backend_speaks) {
    if (guest_speaks) {
      char byte = 0;
      if (guest.spoke || recv(guest.socket.get(), &byte, 1, MSG_PEEK) != 1) return Left();
      guest.spoke = true;
    }
    if (guest.spoke && !guest.backend && SystemClock().Now() >= guest.next_attempt) {
      const Status started = StartBackend(guest);
      return started ? started : TryAgain(guest, started.error());
    }
    if (!backend_speaks) return {};
    if (!guest.backend->IsReady()) return TryAgain(guest, Ended(guest));
    if (const Status same = CheckSamePoint(guest); !same) return TryAgain(guest, same.error());
    // Not sooner: a tenure that has never had the volume could not be resumed.
    if (!guest.claimed) ARK_TRY(SaveClaim(folder_, guest.claim, kClaimsFolder));
    guest.claimed = true;
    guest.relay.emplace(guest.socket.get(), guest.backend->socket());
    return {};
  }

  Status Converse(Guest& guest, bool guest_speaks, bool backend_speaks) {
    if (!guest.relay) return Prepare(guest, guest_speaks, backend_speaks);
    if (backend_speaks && !guest.relay->FromBackend()) return Ended(guest);
    if (!guest_speaks) return guest.relay->Release();
    if (guest.relay->holding()) return Left();
    Status passed = guest.relay->FromGuest();
    if (!passed.Is(ErrorCode::kUnavailable)) return passed;
    // It has given up a disk that it was using, and will have no cache of it if it comes back.
    if (guest.relay->stopped()) ARK_TRY(RemoveClaim(folder_, guest.claim, kClaimsFolder));
    return Left();
  }

  static Error Ended(const Guest& guest) {
    return {ErrorCode::kIo, "qemu-storage-daemon " + guest.backend->Stop()};
  }
  static Error Left() { return {ErrorCode::kNotFound, "it has left"}; }

  // Judges the last answer and asks again. While the agent is away or hangs, the guest keeps what
  // it has, and its messages are relayed.
  Status Review(Guest& guest) const {
    Result<bool> granted = true;
    if (!guest.spoke) {
      granted = Error(ErrorCode::kDenied, "it says nothing");
    } else if (guest.review.valid()) {
      if (guest.review.wait_for(0s) != std::future_status::ready) return {};
      granted = JudgeGrant(guest, guest.review.get());
    }
    guest.strikes = granted.Is(ErrorCode::kDenied) ? guest.strikes + 1 : 0;
    if (guest.strikes >= kStrikesMax) return granted.error();
    if (guest.spoke && !IsTrusted(guest.peer)) {
      std::packaged_task<Result<std::string>()> asking(
          [ark_dir = served_.ark_dir, peer = guest.peer] { return AskForGrant(ark_dir, peer); });
      guest.review = asking.get_future();
      std::thread(std::move(asking)).detach();
    }
    return {};
  }

  // The daemon ends before the guest hears of it, and so before it can ask for another.
  void Dismiss(const Error& why) {
    if (!guest_) return;
    const std::string what =
        fmt::format("done with {}: {}", guest_->process.Describe(), why.message());
    if (why.code() != ErrorCode::kNotFound) {
      Complain(what);
    } else if (guest_->backend) {
      Log(LogLevel::kInfo, "{}", what);
    }
    guest_.reset();
  }

  Export served_;
  PointName point_;
  std::string folder_;
  Fd listener_;
  Fd signals_;
  std::optional<Guest> guest_;
  std::string complaint_;
  BootTime complained_;
};

}  // namespace

Status Serve(const Export& served) {
  ARK_ASSIGN(PointName point, ParsePoint(served.name, TimeContext::Current()));
  const std::string folder = FolderOf(served.ark_dir);
  const std::string path = SocketPath(served.ark_dir, served.name);
  ARK_ASSIGN(const sockaddr_un address, AddressOf(path));
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      chmod(folder.c_str(), 0711) != 0) {
    return Error::FromErrno(errno, "cannot create " + folder);
  }
  const std::string lock_path = fmt::format("{}/{}.lock", folder, served.name);
  const Fd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!lock.valid()) return Error::FromErrno(errno, "cannot create " + lock_path);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return Error(ErrorCode::kBusy, "another process is serving " + path);
  }
  unlink(path.c_str());
  Fd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // Who may use it is decided by who the peer is.
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path.c_str(), 0666) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return Error::FromErrno(errno, "cannot listen on " + path);
  }
  sigset_t ending;
  sigemptyset(&ending);
  for (const int number : {SIGTERM, SIGINT}) sigaddset(&ending, number);
  Fd signals(signalfd(-1, &ending, SFD_CLOEXEC));
  if (!signals.valid()) return Error::FromErrno(errno, "cannot wait for signals");
  Log(LogLevel::kInfo, "serving '{}' on {}", served.name, path);
  Server(served, std::move(point), std::move(listener), std::move(signals)).Run();
  unlink(path.c_str());
  return {};
}

// To whoever connects, the kernel names the process that listens.
Result<std::optional<pid_t>> FindServer(const std::string& ark_dir, const std::string& name) {
  const std::string path = SocketPath(ark_dir, name);
  ARK_ASSIGN(const sockaddr_un address, AddressOf(path));
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno == ENOENT || errno == ECONNREFUSED) return std::optional<pid_t>();
    return Error::FromErrno(errno, "cannot reach " + path);
  }
  ARK_ASSIGN(const ucred server, PeerOf(probe));
  return std::optional(server.pid);
}

}  // namespace ark::vhost
