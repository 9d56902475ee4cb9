#include "switch-ctl/rollout/judge.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/check.h"

namespace ark::gray {
namespace {

using Kind = Finding::Kind;

// Failures count within this many times their limit of rounds, so that a version which fails only
// now and then is caught too.
constexpr std::size_t kWindowFactor = 4;

template <typename Pool>
int CountDown(const Pool& pool, const ServiceReport& health) {
  return static_cast<int>(std::ranges::count_if(pool, [&](const Backend& backend) {
    return std::ranges::count(health.down(), backend.name()) > 0;
  }));
}

}  // namespace

Finding Inspect(const View& view, const Service& service, const Report& conductor) {
  if (std::string pending = Pending(view, service); !pending.empty()) {
    return {Kind::kUnknown, std::move(pending)};
  }
  const Rules& rules = *service.rules;
  const ServiceReport& health = ReportOn(&conductor, service.name());
  const bool stable_lost = CountDown(rules.stable(), health) == rules.stable_size();
  const int down = CountDown(rules.gray(), health);
  if (const Backend* next = GraySwitch(rules)) {
    const ServiceReport& there = ReportOn(view.PrimaryOf(next->switch_name()), service.name());
    if (CountDown(rules.stable(), there) == rules.stable_size()) {
      return {stable_lost ? Kind::kUnknown : Kind::kBad,
              fmt::format("switch {} reaches no backend", Quote(next->switch_name()))};
    }
    if (CountDown(rules.stable(), there) > CountDown(rules.stable(), health)) {
      return {Kind::kImpaired,
              fmt::format("switch {} does not reach every backend", Quote(next->switch_name()))};
    }
  } else if (down == rules.gray_size()) {
    if (stable_lost) return {Kind::kUnknown, "no backend passes its health check"};
    return {Kind::kBad, "no gray backend passes its health check"};
  }
  // Until then, the probes would be answered by stable backends.
  const bool in_use =
      health.gray_in_use() && std::ranges::all_of(rules.switches(), [&](const std::string& name) {
        return ReportOn(view.PrimaryOf(name), service.name()).gray_in_use();
      });
  if (!in_use) return {Kind::kUnknown, "the gray backends are being checked"};
  for (const Backend& backend : rules.gray()) {
    if (backend.check().empty() || !backend.switch_name().empty() ||
        std::ranges::count(health.up(), backend.name()) > 0) {
      continue;
    }
    return {Kind::kImpaired, fmt::format("gray backend {} is not up", Quote(backend.name()))};
  }
  return {};
}

Result<Rollout> PromoteIfSound(const View& view, const Service& service, bool force,
                               const std::string& by, WallTime now) {
  ARK_ASSIGN(Rollout next, Promote(service, force, by, now));
  if (force) return next;
  std::string doubt = "no sidecar probes it";
  if (const Report* conductor = view.ConductorOf(service)) {
    doubt = Inspect(view, service, *conductor).why;
    if (doubt.empty()) doubt = ReportOn(conductor, service.name()).note();
  }
  if (doubt.empty()) return next;
  return Error(ErrorCode::kBusy,
               fmt::format("stage {} of service {} does not pass now: {}; wait, or use --force",
                           Quote(service.stage().name()), Quote(service.name()), doubt));
}

std::string Judge::Doubt(const Service& service) const {
  const bool lapsed = service.rollout.phase() == Rollout::PASSED &&
                      good_in_a_row_ < service.rules->probing().passes();
  return why_.empty() && lapsed ? "it is being probed again" : Tidy(why_);
}

Judge::Action Judge::Weigh(const Service& service, const Finding& finding, BootTime now) {
  const Cadence& cadence = service.rules->probing();
  why_ = finding.why;
  good_in_a_row_ = finding.kind == Kind::kGood ? good_in_a_row_ + 1 : 0;
  if (finding.kind == Kind::kUnknown) {
    held_since_.reset();
    if (!unknown_since_) unknown_since_ = now;
    const std::chrono::milliseconds patience(service.rules->patience_ms());
    return now - *unknown_since_ >= patience ? Action::kRollBack : Action::kWait;
  }
  unknown_since_.reset();
  failed_.push_back(finding.kind == Kind::kBad);
  if (failed_.size() > kWindowFactor * cadence.failures()) failed_.pop_front();
  if (failed_.back() && std::ranges::count(failed_, true) >= cadence.failures()) {
    return Action::kRollBack;
  }
  if (good_in_a_row_ < cadence.passes()) return Action::kWait;
  if (!held_since_) held_since_ = now;
  if (service.rollout.phase() == Rollout::PROBING) return Action::kPass;
  const Stage& stage = service.stage();
  const bool held =
      stage.has_hold_ms() && now - *held_since_ >= std::chrono::milliseconds(stage.hold_ms());
  return held && CanWiden(service) ? Action::kWiden : Action::kWait;
}

}  // namespace ark::gray
