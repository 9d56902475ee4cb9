#include "manager/manager.h"

#include "base/log.h"
#include "manager/leader.h"

namespace ark {
namespace {

constexpr Duration kLeaseLifetime = 3s;
constexpr Duration kRenewInterval = 1s;
// The lease outlives the key only if a namesake took over, which is rare and never unsafe.
constexpr unsigned kRenewalsPerCheck = 4;
constexpr Duration kRetryDelay = 100ms;
constexpr Duration kStandbyInterval = 500ms;

}  // namespace

Manager::Manager(Loop& loop, KeyValueStore& store, ManagerOptions options,
                 std::function<void()> on_change)
    : loop_(loop),
      store_(store),
      options_(std::move(options)),
      on_change_(std::move(on_change)),
      not_leading_(ErrorCode::kBehind, fmt::format("manager '{}' is starting", options_.name)),
      running_(Run()) {}

Manager::~Manager() = default;

Task<> Manager::Run() {
  co_await loop_.Yield();
  for (;;) {
    const Error why = co_await Campaign();
    // A slow etcd is worth waiting for; any other trouble with it should reach users at once.
    const bool passing = why.code() == ErrorCode::kBehind || why.code() == ErrorCode::kStale ||
                         why.code() == ErrorCode::kTimedOut || why.code() == ErrorCode::kNotFound;
    const Error told(passing ? ErrorCode::kBehind : ErrorCode::kUnavailable,
                     fmt::format("manager '{}' is not leading: {}", options_.name, why.message()));
    if (leader_ || told.message() != not_leading_.message()) {
      Log(LogLevel::kInfo, "{}", told.message());
    }
    not_leading_ = told;
    if (leader_) {
      std::exchange(leader_, nullptr)->Resign(told);
      on_change_();
    }
    const bool hurry = why.code() == ErrorCode::kUnavailable || why.code() == ErrorCode::kStale;
    const Duration delay = hurry ? kRetryDelay : kStandbyInterval;
    co_await loop_.Sleep(delay);
  }
}

Task<Error> Manager::Campaign() {
  ARK_CO_ASSIGN(const auto found, co_await store_.List(kLeaderKey));
  KeyValueStore::Revision seen = 0;
  if (!found.empty()) {
    v1::LeaderRecord holder;
    ARK_CO_TRY(DecodeValue(kLeaderKey, found[0].value, holder));
    // Only at first, so that two live managers with one name do not depose each other for ever.
    const bool predecessor = holder.name() == options_.name && !has_campaigned_;
    if (holder.instance() != options_.instance && !predecessor) {
      has_campaigned_ = true;
      co_return Error(ErrorCode::kBehind,
                      fmt::format("the leader is '{}' at {}", holder.name(), holder.address()));
    }
    seen = found[0].modified;
  }
  not_leading_ = Error(ErrorCode::kBehind, fmt::format("manager '{}' is starting", options_.name));

  const BootTime asked = loop_.Now();
  ARK_CO_ASSIGN(const KeyValueStore::Lease lease, co_await store_.GrantLease(kLeaseLifetime));
  v1::LeaderRecord self;
  self.set_name(options_.name);
  self.set_address(options_.address);
  self.set_instance(options_.instance);
  KeyValueStore::Transaction claim{{{kLeaderKey, seen}}, {{kLeaderKey, EncodeValue(self), lease}}};
  ARK_CO_ASSIGN(const KeyValueStore::Revision term, co_await store_.Commit(std::move(claim)));
  has_campaigned_ = true;

  // Read only now: no earlier leader's transaction can succeed any more.
  ARK_CO_ASSIGN(const auto entries, co_await store_.List(kRecordPrefix));
  ARK_CO_ASSIGN(Records records, Records::Load(entries));
  leader_ = std::make_shared<Leader>(loop_, store_, options_, term, std::move(records), on_change_);
  leader_->set_lease_ends(asked + kLeaseLifetime);
  Log(LogLevel::kInfo, "leading from revision {}", leader_->records().head.revision());
  on_change_();
  co_return co_await KeepLease(lease);
}

Task<Error> Manager::KeepLease(KeyValueStore::Lease lease) {
  for (unsigned round = 1;; ++round) {
    const BootTime renew_at = leader_->lease_ends() - kLeaseLifetime + kRenewInterval;
    co_await leader_->AwaitResignation(std::max(renew_at - loop_.Now(), kRetryDelay));
    ARK_CO_TRY(leader_->standing());

    const BootTime asked = loop_.Now();
    Status renewed = co_await store_.RenewLease(lease);
    if (renewed && round % kRenewalsPerCheck == 0) renewed = co_await CheckStillElected();
    if (renewed) {
      leader_->set_lease_ends(asked + kLeaseLifetime);
    } else if (!OutcomeUnknown(renewed) || loop_.Now() >= leader_->lease_ends()) {
      co_return renewed.error();
    }
  }
}

Task<Status> Manager::CheckStillElected() {
  const KeyValueStore::Revision term = leader_->term();
  ARK_CO_ASSIGN(const auto found, co_await store_.List(kLeaderKey));
  if (found.empty() || found[0].modified != term) {
    co_return Error(ErrorCode::kStale, "it was deposed");
  }
  co_return Status();
}

Status Manager::Leading() const {
  if (!leader_) return not_leading_;
  if (!leader_->ready() || !leader_->standing() || loop_.Now() >= leader_->lease_ends()) {
    return Error(ErrorCode::kBehind,
                 fmt::format("manager '{}' is waiting for etcd", options_.name));
  }
  return {};
}

Result<std::shared_ptr<Leader>> Manager::AsLeader() const {
  ARK_TRY(Leading());
  return leader_;
}

// A snapshot is true of its revision however old it is, so this need not mind the lease.
std::shared_ptr<const ClusterState> Manager::state() const {
  return leader_ ? leader_->state() : nullptr;
}

Status Manager::Report(const ServerReport& report) {
  ARK_TRY(Leading());
  return leader_->Report(report);
}

Status Manager::Report(const v1::AgentHeartbeat& heartbeat) {
  ARK_TRY(Leading());
  return leader_->Report(heartbeat);
}

Status Manager::Report(const v1::StoreHeartbeat& heartbeat) {
  ARK_TRY(Leading());
  return leader_->Report(heartbeat);
}

void Manager::ConnectionLost(ServerId server, std::uint64_t incarnation) {
  if (Leading()) leader_->ConnectionLost(server, incarnation);
}

void Manager::AgentLost(const std::string& agent) {
  if (leader_) leader_->AgentLost(agent);
}

void Manager::StoreLost(std::uint32_t store) {
  if (leader_) leader_->StoreLost(store);
}

std::uint64_t Manager::ProbeOf(const std::string& agent) const {
  if (!leader_) return 0;
  const auto found = leader_->agents().find(agent);
  return found == leader_->agents().end() ? 0 : found->second.probe;
}

}  // namespace ark
