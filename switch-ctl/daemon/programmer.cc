#include "switch-ctl/daemon/programmer.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "switch-ctl/rollout/compile.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"

namespace ark::gray {
namespace {

constexpr Duration kLookInterval = 1s;
constexpr Duration kRetryInterval = 200ms;
// For each call of a look, and of the second that follows if it fails. A switch that hangs draws
// traffic for their sum.
constexpr Duration kLookLimit = 2s;
constexpr Duration kSecondLookLimit = 4s;

template <typename Test>
bool AnyOtherSidecar(const Situation& situation, Test test) {
  return std::ranges::any_of(situation.view->sidecars, [&](const Report& other) {
    return other.sidecar() != situation.own.sidecar() &&
           other.switch_name() == situation.own.switch_name() && test(other);
  });
}

bool HoldsVips(const SwitchTables& tables, const Rules& rules) {
  return ServesPackets(rules) && tables.vips.contains(rules.vips(0).address());
}

}  // namespace

Programmer::Programmer(ProgrammerOptions options, std::function<void(const SwitchState&)> tell)
    : options_(std::move(options)), tell_(std::move(tell)) {
  if (!options_.bird_socket.empty()) bird_.emplace(options_.bird_socket, options_.bird_include);
}

Result<std::unique_ptr<Programmer>> Programmer::Create(
    ProgrammerOptions options, std::function<void(const SwitchState&)> tell) {
  SwitchOptions device = options.device;
  std::unique_ptr<Programmer> programmer(new Programmer(std::move(options), std::move(tell)));
  device.on_change = [self = programmer.get()] { self->Offer(nullptr); };
  ARK_ASSIGN(programmer->reconciler_, Reconciler::Create(std::move(device)));
  return programmer;
}

void Programmer::Offer(std::shared_ptr<const Situation> situation) {
  const std::lock_guard lock(mutex_);
  if (situation != nullptr) offered_ = std::move(situation);
  news_ = true;
  changed_.notify_one();
}

std::shared_ptr<const Situation> Programmer::Await(Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [this] { return news_; });
  news_ = false;
  return offered_;
}

void Programmer::Run() {
  for (bool has_rules = false;;) {
    const bool urgent = has_rules && (Failing() || unclaimed_since_);
    const auto situation = Await(urgent ? kRetryInterval : kLookInterval);
    // An etcd that has been lost and made anew must not empty a switch that carries traffic.
    has_rules = situation != nullptr && situation->view->head.changes() != 0;
    if (!has_rules) {
      WatchWithoutRules();
      if (situation == nullptr) continue;
      state_.report.set_ready(false);
      switch_problem_ = "it has been given no rules yet";
      Tell(*situation);
      continue;
    }
    suspended_.clear();
    const BootTime began = SystemClock().Now();
    Look(*situation);
    if (MayWrite(*situation)) Program(situation);
    Tell(*situation);
    // Each failure to connect is news, which would otherwise bring the next attempt at once.
    const Duration took = SystemClock().Now() - began;
    if (Failing() && took < kRetryInterval) std::this_thread::sleep_for(kRetryInterval - took);
  }
}

Result<SwitchCounters> Programmer::ReadSwitch() {
  Result<SwitchCounters> counters = reconciler_->Look(kLookLimit);
  // One failure may be no more than a connection that broke, or a pause of this process.
  if (!counters) counters = reconciler_->Look(kSecondLookLimit);
  return counters;
}

// Bird goes on offering what it was last told, so that is held against the switch.
void Programmer::WatchWithoutRules() {
  if (!bird_) return;
  const Result<SwitchCounters> counters = ReadSwitch();
  const std::set<std::uint32_t> listed = bird_->Listed();
  std::set<std::uint32_t> known = std::exchange(suspended_, {});
  known.insert(listed.begin(), listed.end());
  std::set<std::uint32_t> held;
  for (const std::uint32_t vip : known) {
    (counters && counters->vips.contains(vip) ? held : suspended_).insert(vip);
    if (listed.contains(vip) == held.contains(vip)) continue;
    Log(LogLevel::kWarning, "{} is {}", FormatIpv4(vip),
        held.contains(vip) ? "announced again" : "withdrawn: the switch is not seen to hold it");
  }
  // Bird may know more than the file does, which matters only if the switch can serve none of it.
  const bool serves = counters && !counters->vips.empty();
  if (held == listed && serves && bird_problem_.empty()) return;
  const Status outcome = bird_->Announce(held, /*insist=*/held != listed);
  const std::string problem = outcome ? "" : outcome.error().message();
  if (std::exchange(bird_problem_, problem) != problem && !outcome) {
    Log(LogLevel::kWarning, "{}", problem);
  }
}

// The counters come with the VIPs that the switch holds, for a standby too.
void Programmer::Look(const Situation& situation) {
  Result<SwitchCounters> counters = ReadSwitch();
  seen_empty_ = counters
                    ? counters->vips.empty()
                    : !counters.Is(ErrorCode::kTimedOut) && !counters.Is(ErrorCode::kUnavailable);
  state_.counters = counters ? std::move(*counters) : SwitchCounters();
  const bool lost = std::ranges::any_of(
      tables_.vips, [this](const auto& vip) { return !state_.counters.vips.contains(vip.first); });
  const bool was_ready = state_.report.ready();
  if (was_ready && (lost || !counters)) {
    state_.report.set_ready(false);
    switch_problem_ = counters ? "it has lost its entries" : counters.error().message();
    next_audit_ = {};
  }
  // The two may share a bird, and it may be only this one that cannot reach the switch.
  const bool vouched = !counters && !writing_ && situation.fresh &&
                       AnyOtherSidecar(situation, std::mem_fn(&Report::ready));
  if (!vouched) Announce(situation);
  // Mending may take long, and others steer by this.
  if (was_ready && !state_.report.ready()) Tell(situation);
}

void Programmer::Announce(const Situation& situation) {
  if (!bird_) return;
  std::set<std::uint32_t> vips;
  for (const auto& [name, service] : situation.view->services) {
    if (!ShouldAnnounce(*situation.view, service, situation.own)) continue;
    for (const Vip& vip : service.rules->vips()) {
      if (state_.counters.vips.contains(vip.address())) vips.insert(vip.address());
    }
  }
  Status outcome = bird_->Announce(vips, /*insist=*/writing_);
  if (outcome && !vips.empty()) {
    const Result<bool> has_peer = bird_->HasPeer();
    if (!has_peer) outcome = has_peer.error();
    if (has_peer == false) outcome = Error(ErrorCode::kUnavailable, "bird has no BGP session");
  }
  bird_problem_ = outcome ? "" : outcome.error().message();
  if (!outcome) vips.clear();
  for (const std::uint32_t vip : vips) {
    if (!announced_.contains(vip)) Log(LogLevel::kInfo, "{} is announced", FormatIpv4(vip));
  }
  for (const std::uint32_t vip : announced_) {
    if (!vips.contains(vip)) Log(LogLevel::kInfo, "{} is no longer announced", FormatIpv4(vip));
  }
  announced_ = std::move(vips);
}

// A switch that carries traffic is not touched by a newcomer that may know less than it holds.
bool Programmer::MayWrite(const Situation& situation) {
  settled_once_ = settled_once_ || situation.settled;
  if (writing_ || seen_empty_ || (settled_once_ && situation.fresh)) return true;
  switch_problem_ = situation.fresh ? "the backends are being checked" : "etcd does not answer";
  unclaimed_since_.reset();
  return false;
}

void Programmer::Program(const std::shared_ptr<const Situation>& situation) {
  bool same = true;
  if (std::exchange(compiled_, situation) != situation) {
    SwitchTables tables = Compile(*situation->view, situation->own);
    same = tables == tables_;
    rerouting_ |= tables.routes != tables_.routes || tables.next_hops != tables_.next_hops;
    tables_ = std::move(tables);
  }
  const bool audit = SystemClock().Now() >= next_audit_;
  Result<ReconcileReport> done = ReconcileReport();
  if (!same || audit || !state_.report.ready() || !reconciler_->primary()) {
    done = reconciler_->Reconcile(tables_, audit);
  }
  state_.report.set_primary(reconciler_->primary());
  state_.report.set_standby(done.Is(ErrorCode::kBusy));
  if (done) {
    if (audit) next_audit_ = SystemClock().Now() + options_.audit_interval;
    return Succeed(*situation, *done);
  }
  state_.report.set_ready(false);
  if (done.Is(ErrorCode::kBusy)) return StandBy(*situation);
  unclaimed_since_.reset();
  switch_problem_ = done.error().message();
}

void Programmer::Succeed(const Situation& situation, const ReconcileReport& done) {
  if (!std::exchange(writing_, true)) Log(LogLevel::kInfo, "this is the switch's primary");
  if (done.loaded_program) Log(LogLevel::kInfo, "loaded the program into the switch");
  if (done.other_program && !state_.report.ready()) {
    Log(LogLevel::kWarning, "the switch runs another program than --device-config; keeping it");
  }
  if (done.drifted != 0) Log(LogLevel::kWarning, "mended {} entries of the switch", done.drifted);
  if (done.updates() != 0) {
    Log(LogLevel::kInfo, "sent the switch {} updates in {} writes", done.updates(), done.writes);
  }
  if (std::exchange(rerouting_, false) || !state_.report.ready() || done.drifted != 0) {
    ++state_.reroutings;
  }
  state_.totals.inserted += done.inserted;
  state_.totals.modified += done.modified;
  state_.totals.deleted += done.deleted;
  state_.totals.writes += done.writes;
  state_.totals.drifted += done.drifted;
  state_.report.set_ready(true);
  switch_problem_.clear();
  unclaimed_since_.reset();

  state_.report.clear_services();
  for (const auto& [name, service] : situation.view->services) {
    if (!HoldsVips(tables_, *service.rules)) continue;
    ServiceReport& report = *state_.report.add_services();
    report.set_service(name);
    report.set_generation(service.rollout.generation());
    report.set_gray_in_use(!PoolsOf(*situation.view, service, situation.own).gray.empty());
  }
  if (done.updates() != 0) Look(situation);
}

// The switch hands over by itself when the primary's connection ends. This is for a primary that
// hangs or has lost etcd, and whose report has therefore expired.
void Programmer::StandBy(const Situation& situation) {
  if (std::exchange(writing_, false)) Log(LogLevel::kWarning, "another client is now the primary");
  switch_problem_.clear();
  state_.report.clear_services();
  if (!situation.fresh || AnyOtherSidecar(situation, std::not_fn(&Report::standby))) {
    return unclaimed_since_.reset();
  }
  const BootTime now = SystemClock().Now();
  if (!unclaimed_since_) unclaimed_since_ = now;
  if (now - *unclaimed_since_ < options_.takeover_delay) return;
  Log(LogLevel::kWarning, "no living sidecar is the switch's primary, so this one takes over");
  unclaimed_since_ = now;
  if (const Status taken = reconciler_->TakeOver(); !taken) {
    switch_problem_ = taken.error().message();
  }
}

void Programmer::Tell(const Situation& situation) {
  Report& report = state_.report;
  const std::string problem = Tidy(switch_problem_.empty() ? bird_problem_ : switch_problem_);
  if (problem != report.problem() && !problem.empty()) {
    Log(LogLevel::kWarning, "switch '{}': {}", situation.own.switch_name(), problem);
  }
  report.set_problem(problem);
  report.clear_tables();
  const TableSizes sizes = reconciler_->sizes();
  const TableSizes used = CountEntries(tables_);
  for (std::size_t index = 0; index < kSwitchTables; ++index) {
    TableUse& table = *report.add_tables();
    table.set_name(std::string(NameOf(static_cast<SwitchTable>(index))));
    table.set_size(sizes.at(index));
    table.set_used(used.at(index));
  }
  for (ServiceReport& each : *report.mutable_services()) {
    const auto service = situation.view->services.find(each.service());
    each.set_announced(service != situation.view->services.end() &&
                       std::ranges::any_of(service->second.rules->vips(), [this](const Vip& vip) {
                         return announced_.contains(vip.address());
                       }));
  }
  tell_(state_);
}

}  // namespace ark::gray
