#include "switch-ctl/daemon/sidecar.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "switch-ctl/daemon/probes.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/check.h"

namespace ark::gray {
namespace {

// How long a change made through another sidecar takes to arrive.
constexpr Duration kPollInterval = 250ms;
constexpr Duration kPendingInterval = 50ms;

}  // namespace

Sidecar::Sidecar(Reactor& reactor, KeyValueStore& etcd, SidecarOptions options)
    : reactor_(reactor),
      etcd_(etcd),
      store_(etcd),
      options_(std::move(options)),
      refreshing_(reactor),
      hurry_(reactor),
      reconsider_(reactor, [this] { Reconsider(); }) {
  tasks_.Spawn(KeepLease());
  tasks_.Spawn(Follow());
}

void Sidecar::Hurry() {
  hurried_ = true;
  hurry_.WakeAll();
}

void Sidecar::Hear(const SwitchState& state) {
  if (state.reroutings == reroutings_ &&
      state.report.SerializeAsString() == of_switch_.SerializeAsString()) {
    return;
  }
  if (std::exchange(reroutings_, state.reroutings) != state.reroutings) {
    for (auto& duty : duties_) duty.second.health.Forgive();
  }
  of_switch_ = state.report;
  reconsider_.Schedule();
}

Task<> Sidecar::KeepLease() {
  for (;;) {
    if (lease_ != 0) {
      const Status renewed = co_await etcd_.RenewLease(lease_);
      if (renewed.Is(ErrorCode::kNotFound)) lease_ = 0;
    }
    if (lease_ == 0) {
      const auto granted = co_await etcd_.GrantLease(options_.lease);
      lease_ = granted.value_or(0);
      published_.clear();
      if (granted) Hurry();
    }
    co_await reactor_.Sleep(lease_ == 0 ? kPollInterval : options_.lease / 4);
  }
}

Task<> Sidecar::Follow() {
  std::string problem;
  for (;;) {
    hurried_ = false;
    Status outcome = co_await Refresh();
    if (outcome) {
      RecordFailures();
      outcome = co_await Publish();
    }
    const std::string now = outcome ? "" : outcome.error().message();
    if (problem.empty() && !now.empty()) Log(LogLevel::kWarning, "{}; keeping the last rules", now);
    if (!problem.empty() && now.empty()) Log(LogLevel::kInfo, "following etcd again");
    problem = now;
    if (!hurried_) co_await hurry_.WaitFor(kPollInterval);
  }
}

// One at a time, so that an older view never replaces a newer one.
Task<Status> Sidecar::Refresh() {
  Turnstile::Turn turn(refreshing_);
  co_await turn.Wait();
  Result<View> view = co_await store_.Read(stored_);
  // The rules were replaced between reading their place and reading them.
  if (view.Is(ErrorCode::kStale)) view = co_await store_.Read(stored_);
  const bool news = view && (stored_ == nullptr || stored_->stamp != view->stamp);
  if (news) stored_ = std::make_shared<const View>(std::move(*view));
  if (std::exchange(fresh_, view.has_value()) != view.has_value() || news) Reconsider();
  if (!view) co_return view.error();
  co_return Status();
}

Task<Status> Sidecar::Publish() {
  const Report& identity = options_.identity;
  const auto stored = std::ranges::find(stored_->sidecars, identity.sidecar(), &Report::sidecar);
  const bool listed = stored != stored_->sidecars.end();
  if (listed && !published_.empty() && stored->instance() != identity.instance()) {
    options_.on_displaced();
  }
  const std::string report = situation_->own.SerializeAsString();
  if (lease_ == 0 || leaving_ || (listed && report == published_)) co_return Status();
  const KeyValueStore::Lease lease = lease_;
  published_.clear();
  ARK_CO_TRY(co_await store_.Publish(situation_->own, lease));
  if (lease == lease_) published_ = report;
  co_return Status();
}

Task<Status> Sidecar::Leave() {
  leaving_ = true;
  return store_.Withdraw(options_.identity.sidecar());
}

Report Sidecar::OwnReport(const View& view) const {
  Report own = of_switch_;
  own.clear_services();
  own.MergeFrom(options_.identity);
  for (const auto& [name, duty] : duties_) {
    const Service& service = view.services.at(name);
    ServiceReport& report = *own.add_services() = ReportOn(&of_switch_, name);
    report.set_service(name);
    duty.health.Describe(report);
    report.set_condemned(duty.condemned == service.rollout.generation());
    if (report.condemned() || duty.conducted == service.rollout.generation()) {
      report.set_note(duty.note);
    }
    if (ServesPackets(*service.rules)) continue;
    report.set_generation(service.rollout.generation());
    report.set_gray_in_use(!PoolsOf(view, service, own).gray.empty());
  }
  return own;
}

// Never called from a Duty's tasks, which it may destroy.
void Sidecar::Reconsider() {
  if (stored_ == nullptr) return;
  View view = *stored_;
  std::erase_if(duties_, [&](const auto& duty) {
    const auto service = view.services.find(duty.first);
    return service == view.services.end() || !Concerns(*service->second.rules, options_.identity);
  });
  Situation situation{.fresh = fresh_, .settled = true};
  for (const auto& [name, service] : view.services) {
    if (!Concerns(*service.rules, options_.identity)) continue;
    const auto duty = duties_.try_emplace(name, reactor_, [this] { reconsider_.Schedule(); }).first;
    duty->second.health.Follow(service.rules);
    situation.settled = situation.settled && duty->second.health.settled();
  }
  const std::string& own_name = options_.identity.sidecar();
  situation.own = OwnReport(view);
  std::erase_if(view.sidecars, [&](const Report& each) { return each.sidecar() == own_name; });
  view.sidecars.insert(view.sidecars.begin(), situation.own);
  situation.view = std::make_shared<const View>(std::move(view));
  if (situation_ == nullptr ||
      situation_->own.SerializeAsString() != situation.own.SerializeAsString()) {
    Hurry();
  }
  situation_ = std::make_shared<const Situation>(std::move(situation));
  options_.on_situation(situation_);

  for (auto& [name, duty] : duties_) {
    const Service& service = situation_->view->services.at(name);
    const bool condemned = duty.condemned == service.rollout.generation();
    const bool ours = !condemned && Conducts(*situation_->view, fresh_, service, situation_->own);
    const std::uint64_t generation = ours ? service.rollout.generation() : 0;
    if (std::exchange(duty.conducted, generation) == generation) continue;
    duty.conductor = {};
    if (!condemned) duty.note = Judge().Doubt(service);
    if (ours) duty.conductor = Conduct(name, duty);
    reconsider_.Schedule();
  }
}

Task<Finding> Sidecar::Examine(std::string name) {
  const auto inspect = [this, &name] {
    return Inspect(*situation_->view, situation_->view->services.at(name), situation_->own);
  };
  Finding before = inspect();
  if (before.kind == Finding::Kind::kUnknown || before.kind == Finding::Kind::kBad)
    co_return before;
  const Service service = situation_->view->services.at(name);
  const ProbeContext context{options_.probe_dir, name, service.stage().name(),
                             std::chrono::milliseconds(service.rules->probing().timeout_ms())};
  std::vector<Task<Status>> probes;
  for (const Probe& probe : service.rules->probes()) {
    probes.push_back(RunProbe(reactor_, probe, context));
  }
  Status outcome;
  for (const Task<Status>& probe : probes) {
    outcome = co_await probe;
    if (!outcome) break;
  }
  // The switch may have failed meanwhile, or have begun to steer round the gray backends.
  Finding after = inspect();
  if (outcome || after.kind == Finding::Kind::kUnknown) co_return after;
  after.kind = Finding::Kind::kBad;
  after.why = outcome.error().message();
  co_return after;
}

Task<> Sidecar::Conduct(std::string name, Duty& duty) {
  co_await reactor_.Yield();
  Judge judge;
  for (;;) {
    const Finding finding = co_await Examine(name);
    const Service service = situation_->view->services.at(name);
    const Judge::Action action = judge.Weigh(service, finding, reactor_.Now());
    if (std::exchange(duty.note, judge.Doubt(service)) != duty.note) reconsider_.Schedule();
    if (action == Judge::Action::kRollBack) {
      // This takes effect on its own switch at once, whether or not etcd can be told.
      duty.condemned = service.rollout.generation();
      reconsider_.Schedule();
      co_return;
    }
    if (action != Judge::Action::kWait) {
      const WallTime now = reactor_.clock().WallNow();
      const Result<Rollout> next = action == Judge::Action::kPass
                                       ? Pass(service, now)
                                       : Promote(service, /*force=*/false, "its schedule", now);
      ARK_CHECK(next.has_value());
      // Not in this task, which ends as soon as anybody reads the new record.
      tasks_.Spawn(Decree(service, *next));
    }
    Duration pause = std::chrono::milliseconds(service.rules->probing().interval_ms());
    if (finding.kind == Finding::Kind::kUnknown) pause = kPendingInterval;
    co_await reactor_.Sleep(pause);
  }
}

// After every read of etcd, until it has the rollback.
void Sidecar::RecordFailures() {
  for (const auto& [name, duty] : duties_) {
    const Service& service = situation_->view->services.at(name);
    if (duty.condemned != service.rollout.generation() || !service.under_way()) continue;
    const Result<Rollout> next = RollBack(service, duty.note, reactor_.clock().WallNow());
    ARK_CHECK(next.has_value());
    tasks_.Spawn(Decree(service, *next));
  }
}

Task<> Sidecar::Decree(Service service, Rollout next) {
  if (!decreeing_.insert(service.name()).second) co_return;
  // A failure must not hurry the loop, which would try again without a pause.
  const Status stored = co_await store_.Update(service, next);
  decreeing_.erase(service.name());
  if (!stored) co_return;
  Log(next.phase() == Rollout::ROLLED_BACK ? LogLevel::kWarning : LogLevel::kInfo,
      "service '{}': {}", service.name(), next.history().rbegin()->text());
  Hurry();
}

Task<Result<std::shared_ptr<const View>>> Sidecar::Current() {
  ARK_CO_TRY(co_await Refresh());
  co_return situation_->view;
}

Task<Status> Sidecar::Install(std::shared_ptr<const View> view, std::shared_ptr<const Rules> rules,
                              Change change) {
  Status stored = co_await store_.Install(view, rules, change);
  Hurry();
  co_return stored;
}

Task<Status> Sidecar::Update(Service service, Rollout next) {
  Status stored = co_await store_.Update(service, next);
  Hurry();
  co_return stored;
}

Task<Result<Rollout>> Sidecar::Remove(std::string service) {
  ARK_CO_ASSIGN(const auto view, co_await Current());
  ARK_CO_ASSIGN(const Service* found, view->Find(service));
  ARK_CO_TRY(co_await store_.Remove(view, *found));
  Hurry();
  co_return found->rollout;
}

}  // namespace ark::gray
