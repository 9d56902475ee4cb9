#include "frontends/nbdkit/door.h"

#define NBDKIT_API_VERSION 2

#include <fcntl.h>
#include <fmt/core.h>
#include <nbdkit-plugin.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>

#include "base/text/quantities.h"
#include "proto/agent/messages.h"
#include "proto/agent/peer.h"
#include "proto/agent/preview.h"
#include "proto/cluster_folder.h"

namespace ark::gateway {
namespace {

// nbdkit gives each connection 17 threads, and each of those a buffer for its largest request.
constexpr std::size_t kConnectionsMax = 2048;
constexpr std::size_t kGranteeConnectionsMax = 1024;
constexpr std::size_t kSpareConnections = 4;  // A holder also gets two for each disk.
constexpr std::size_t kUnknownConnectionsMax = 64;
// A connection that has opened nothing, or has lost its grant, lasts this many reviews.
constexpr Duration kReviewInterval = 2s;
constexpr int kStrikesMax = 4;

// The gateway's ends of one process's connections. They are copies, so that a descriptor which is
// closed and reused meanwhile cannot be mistaken.
std::vector<Fd> SocketsOf(pid_t pid) {
  namespace fs = std::filesystem;
  const auto is_its = [pid](int descriptor) {
    ucred peer{};
    socklen_t length = sizeof peer;
    sockaddr_un own{};
    socklen_t own_length = sizeof own - 1;
    return getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
           peer.pid == pid &&
           getsockname(descriptor, reinterpret_cast<sockaddr*>(&own), &own_length) == 0 &&
           own.sun_family == AF_UNIX &&
           std::string_view(&own.sun_path[0]).ends_with(kNbdSocketName);
  };
  std::vector<int> found;
  std::error_code error;
  for (fs::directory_iterator entry("/proc/self/fd", error); entry != fs::directory_iterator();
       entry.increment(error)) {
    const int descriptor = std::stoi(entry->path().filename());
    if (is_its(descriptor)) found.push_back(descriptor);
  }
  std::vector<Fd> sockets;
  for (const int descriptor : found) {
    Fd copy(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    if (is_its(copy.get())) sockets.push_back(std::move(copy));
  }
  return sockets;
}

void HangUpOn(const NbdClient& client, std::string_view why) {
  nbdkit_error("%s", fmt::format("hanging up on {}, which {}", client.Describe(), why).c_str());
  for (const Fd& socket : SocketsOf(client.pid)) shutdown(socket.get(), SHUT_RDWR);
}

Result<Grant> GrantOf(const std::string& ark_dir, uid_t user, const NbdClient& client) {
  const Result<std::string> reply =
      AskOnBehalf(ark_dir, user, client.pid, AgentOp::kListGrants, {});
  // The answer is about whichever process has the pid now.
  if (!client.birth.empty() && client.HasEnded()) {
    return Error(ErrorCode::kDenied, client.Describe() + " has ended");
  }
  if (!reply) return reply.error();
  ARK_ASSIGN(std::vector<Grant> grants, DecodeGrants(*reply));
  if (grants.size() != 1 || (client.birth.empty() && grants[0].kind != Grant::Kind::kUser)) {
    return Error(ErrorCode::kUnavailable, "cannot learn the grant of " + client.Describe());
  }
  return std::move(grants[0]);
}

}  // namespace

Door::Pass::Pass(Door& door, uid_t user, NbdClient client, bool trusted)
    : door_(door),
      user_(user),
      client_(std::move(client)),
      trusted_(trusted),
      reach_(trusted ? Reach::kWrite : Reach::kNone) {
  const std::lock_guard lock(door_.mutex_);
  door_.passes_.push_back(this);
}

Door::Pass::~Pass() {
  const std::lock_guard lock(door_.mutex_);
  door_.passes_.remove(this);
}

bool Door::Pass::MayList(const std::string& volume) const {
  return trusted_ || grant_->ReachOf({.volume = volume}) >= Reach::kRead;
}

Result<Grant> Door::Pass::FetchGrant() const { return GrantOf(door_.ark_dir_, user_, client_); }

Result<Reach> Door::Pass::Ask(const PointName& point) const {
  ARK_ASSIGN(const Grant grant, FetchGrant());
  const Reach reach = grant.ReachOf(point);
  const std::string name = FormatPoint(point);
  if (reach == Reach::kNone) return grant.Refuse(Quote(name));
  if (reach == Reach::kPast) {
    ARK_TRY(AskOnBehalf(door_.ark_dir_, user_, client_.pid, AgentOp::kOpenPoint, name));
  }
  return reach;
}

Result<bool> Door::Pass::Open(const PointName& point) {
  const bool live = point.kind == PointName::Kind::kLive;
  if (trusted_) return live;
  const Result<Reach> reach = Ask(point);
  if (!reach) {
    if (!reach.Is(ErrorCode::kDenied) || grant_->kind != Grant::Kind::kDomain) return reach.error();
    ARK_TRY(AskOnBehalf(door_.ark_dir_, user_, client_.pid, AgentOp::kPreview,
                        EncodeBody(std::uint64_t{0}, FormatPoint(point))));
  }
  const std::lock_guard lock(door_.mutex_);
  // A client may look at several exports before it chooses one.
  opened_ = point;
  reach_ = reach.value_or(Reach::kNone);
  return live && reach_ != Reach::kRead;
}

Status Door::Pass::Await(bool changes) {
  const BootTime deadline = SystemClock().Now() + kGrantPatience;
  const std::lock_guard turn(awaiting_);
  const PointName point = opened_.value_or(PointName());
  while (reach_ < Needed(changes)) {
    const Result<Reach> reach = Ask(point);
    if (reach) reach_ = *reach;
    if (reach_ >= Needed(changes)) break;
    if (SystemClock().Now() >= deadline) {
      return reach ? grant_->Refuse("writing " + Quote(point.volume)) : reach.error();
    }
    std::this_thread::sleep_for(kGrantRecheck);
  }
  return {};
}

void Door::Pass::HangUp(std::string_view why) const { HangUpOn(client_, why); }

Door::Door(std::string ark_dir, std::vector<std::int64_t> domain_users)
    : ark_dir_(std::move(ark_dir)), domain_users_(std::move(domain_users)) {
  std::thread([this] {
    for (;; std::this_thread::sleep_for(kReviewInterval)) Review();
  }).detach();
}

// Until the agent has answered, a process counts by itself if guests share its user, and otherwise
// with its user's others.
Status Door::CheckRoom(const Pass& pass) const {
  const bool by_user = pass.grant_ ? pass.grant_->kind == Grant::Kind::kUser
                                   : std::ranges::count(domain_users_, pass.user_) == 0;
  const auto alike = [&](const Pass* other) {
    return other->grant_.has_value() == pass.grant_.has_value() && other->user_ == pass.user_ &&
           (by_user || other->client_.pid == pass.client_.pid);
  };
  const auto untrusted = [](const Pass* other) { return !other->trusted_; };
  const auto refuse = [&pass](std::string_view who, std::size_t most) {
    return Error(ErrorCode::kBusy, fmt::format("refusing {}: {} may have at most {} connections",
                                               pass.client_.Describe(), who, most));
  };
  if (passes_.size() > kConnectionsMax) return refuse("the gateway", kConnectionsMax);
  if (pass.trusted_) return {};
  const std::size_t own_max =
      pass.grant_ ? kSpareConnections + 2 * pass.grant_->disks.size() : kUnknownConnectionsMax;
  if (std::cmp_greater(std::ranges::count_if(passes_, alike), own_max)) {
    return refuse(pass.grant_ ? pass.grant_->Describe() : "it", own_max);
  }
  if (std::cmp_greater(std::ranges::count_if(passes_, untrusted), kGranteeConnectionsMax)) {
    return refuse("the holders of grants", kGranteeConnectionsMax);
  }
  return {};
}

Result<std::shared_ptr<Door::Pass>> Door::Admit(uid_t user, pid_t pid) {
  const bool trusted = user == 0 || user == geteuid();
  auto pass = std::make_shared<Pass>(*this, user, NbdClient::Of(pid), trusted);
  {
    const std::lock_guard lock(mutex_);
    ARK_TRY(CheckRoom(*pass));
  }
  if (trusted) return pass;
  ARK_ASSIGN(Grant grant, pass->FetchGrant());
  if (grant.kind == Grant::Kind::kDomain && std::ranges::count(domain_users_, user) == 0) {
    return Error(
        ErrorCode::kDenied,
        fmt::format("user {} may not use this gateway; see 'ark libvirt setup --user'", user));
  }
  if (grant.kind != Grant::Kind::kUser &&
      std::ranges::any_of(SocketsOf(pid), PeerHasEnded, &Fd::get)) {
    return Error(ErrorCode::kDenied, fmt::format("process {} has ended", pid));
  }
  const std::lock_guard lock(mutex_);
  pass->grant_ = std::move(grant);
  ARK_TRY(CheckRoom(*pass));
  return pass;
}

// While the agent is away, every connection keeps what it has.
void Door::Review() {
  std::map<NbdClient, uid_t> clients;
  {
    const std::lock_guard lock(mutex_);
    for (const Pass* pass : passes_) {
      if (pass->grant_) clients.emplace(pass->client_, pass->user_);
    }
  }
  for (const auto& [client, user] : clients) {
    const Result<Grant> grant = GrantOf(ark_dir_, user, client);
    if (!grant && !grant.Is(ErrorCode::kDenied)) continue;
    std::string_view fault;
    std::unique_lock lock(mutex_);
    for (Pass* pass : passes_) {
      if (!pass->grant_ || pass->client_ != client) continue;
      const bool sound = pass->opened_ && grant && grant->ReachOf(*pass->opened_) >= pass->reach_;
      pass->strikes_ = sound ? 0 : pass->strikes_ + 1;
      if (pass->strikes_ < kStrikesMax) continue;
      fault = pass->opened_ ? "has lost its grant" : "has chosen no export";
      // Whatever comes of hanging up.
      pass->reach_ = Reach::kNone;
    }
    lock.unlock();
    if (!fault.empty()) HangUpOn(client, fault);
  }
}

}  // namespace ark::gateway
