#include "switch-ctl/rollout/explain.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "base/text/quantities.h"
#include "switch-ctl/rollout/compile.h"
#include "switch-ctl/rollout/plan.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/rules/selection.h"

namespace ark::gray {
namespace {

// An account may have more tenants than anybody reads through.
constexpr int kVerdictsMax = 100;

// Whose idea of the backends' health counts.
const Report* WitnessOf(const View& view, const Service& service) {
  const Backend* next = GraySwitch(*service.rules);
  const Report* conductor = view.ConductorOf(service);
  return conductor == nullptr && next != nullptr ? view.PrimaryOf(next->switch_name()) : conductor;
}

const char* HealthOf(const View& view, const Backend& backend, const ServiceReport& health) {
  if (!backend.switch_name().empty()) {
    const Report* primary = view.PrimaryOf(backend.switch_name());
    return primary != nullptr && primary->ready() ? "up" : "down";
  }
  if (backend.check().empty()) return "unchecked";
  if (std::ranges::count(health.up(), backend.name()) > 0) return "up";
  return std::ranges::count(health.down(), backend.name()) > 0 ? "down" : "unknown";
}

ServiceStatus StatusOf(const View& view, const Service& service) {
  const Rules& rules = *service.rules;
  const ServiceReport& health = ReportOn(WitnessOf(view, service), service.name());
  ServiceStatus status;
  *status.mutable_rollout() = service.rollout;
  status.set_version(rules.version());
  status.set_pending(Pending(view, service));
  if (service.under_way()) {
    status.set_note(health.note());
    status.set_widens_by_itself(service.stage().has_hold_ms() && CanWiden(service));
  }
  if (ServesCalls(rules)) status.set_account_header(rules.account_header());
  for (const Vip& vip : rules.vips()) status.add_vips(FormatIpv4(vip.address()));
  for (const Stage& stage : rules.stages()) *status.add_stages() = Summarize(stage);
  for (const bool gray : {false, true}) {
    for (const Backend& backend : gray ? rules.gray() : rules.stable()) {
      BackendStatus& each = *status.add_backends();
      each.set_name(backend.name());
      each.set_gray(gray);
      each.set_health(HealthOf(view, backend, health));
    }
  }
  const auto announces = [&](const std::string& name) {
    return ReportOn(view.PrimaryOf(name), service.name()).announced();
  };
  const Backend* next = GraySwitch(rules);
  const bool taken_over = next != nullptr && announces(next->switch_name());
  for (const std::string& name : rules.switches()) {
    if (announces(name)) {
      status.add_announced_by(name);
    } else if (taken_over && service.rollout.phase() == Rollout::COMPLETE) {
      status.add_retirable(name);
    }
  }
  if (taken_over) status.add_announced_by(next->switch_name());
  return status;
}

class Explainer {
 public:
  Explainer(const View& view, const Service& service)
      : view_(view),
        service_(service),
        rules_(*service.rules),
        witness_(WitnessOf(view, service)),
        pools_(PoolsOf(view, service, witness_ != nullptr ? *witness_ : Report())),
        selection_(rules_) {
    for (int index = 0; index < service.stages_in_force(); ++index) {
      const Stage& stage = rules_.stages(index);
      for (const Rule& rule : stage.rules()) selection_.Add(rule);
      if (stage.basis_points() != 0 || stage.everyone()) widest_ = &stage;
    }
  }

  const Selection& selection() const { return selection_; }

  // `subjects` are the ways in which rules might name one thing.
  Verdict Decide(std::string subject, const std::vector<Rule>& subjects,
                 std::optional<std::uint32_t> slot) const {
    Verdict verdict;
    verdict.set_subject(std::move(subject));
    verdict.set_version("gray");
    const Rule* rule = nullptr;
    for (const Rule& each : subjects) rule = rule != nullptr ? rule : selection_.Covering(each);
    if (rule != nullptr) {
      verdict.set_why("it is selected by " + Cite(Describe(*rule), rule->line()));
    } else if (widest_ == nullptr) {
      verdict.set_version("stable");
      verdict.set_why(service_.rollout.phase() == Rollout::ROLLED_BACK
                          ? "the rollout was rolled back"
                          : "no rule in force selects it");
    } else if (widest_->everyone() || widest_->basis_points() == kBasisPointsAll) {
      verdict.set_why(Cite("the stage selects everyone", widest_->line()));
    } else {
      const std::string share = Cite(FormatPercent(widest_->basis_points()), widest_->line());
      const bool inside = slot && *slot < SlotsOf(widest_->basis_points());
      verdict.set_version(!slot ? "either" : inside ? "gray" : "stable");
      verdict.set_why(!slot ? share + " of it goes to gray"
                            : fmt::format("its slot, {} of {}, is {} {}", *slot, kShareSlots,
                                          inside ? "within" : "outside", share));
    }
    if (verdict.version() != "stable" && pools_.gray.empty()) {
      verdict.set_version("stable");
      verdict.set_why(verdict.why() + ", but no gray backend is up");
    }
    return verdict;
  }

  Verdict OfPackets(const Question& question, std::uint32_t tenant) const {
    const bool whole = question.has_flow();
    Rule subject = question.flow();
    subject.set_kind(whole ? Rule::FLOW : question.has_guest() ? Rule::GUEST : Rule::TENANT);
    subject.set_tenant(tenant);
    subject.set_prefix_length(32);
    if (!whole) subject.set_source(question.guest());
    std::vector<Rule> subjects{subject};
    if (whole && question.udp()) {
      // Rules for flows are for TCP alone.
      subjects[0].set_kind(Rule::GUEST);
      if (tenant != 0) subjects.emplace_back(Rule(subjects[0])).set_source(subject.destination());
    }
    // Less than a whole flow settles the hash too, if the hash takes no more.
    const Hash& hash = rules_.hash();
    const bool hashable = whole || (!hash.source() && !hash.destination() && !hash.ports());
    if (!hashable || witness_ == nullptr) return Decide(Describe(subject), subjects, std::nullopt);

    if (!tables_) tables_ = Compile(view_, *witness_);
    const PacketFlow flow{tenant, subject.source(), subject.destination(),
                          static_cast<std::uint16_t>(subject.source_port()),
                          static_cast<std::uint16_t>(subject.destination_port())};
    const Steering way = *Steer(*tables_, rules_.vips(0).address(), flow, whole && !question.udp());
    Verdict verdict = Decide(Describe(subject), subjects, way.slot);
    for (const Rollout::Hop& hop : service_.rollout.hops()) {
      if (whole && hop.id() == way.next_hop) verdict.set_backend(hop.backend());
    }
    return verdict;
  }

 private:
  std::string Cite(const std::string& what, std::uint32_t line) const {
    return fmt::format("{} ({}:{})", what, rules_.file(), line);
  }

  const View& view_;
  const Service& service_;
  const Rules& rules_;
  const Report* witness_;
  const Pools pools_;
  Selection selection_;
  const Stage* widest_ = nullptr;
  mutable std::optional<SwitchTables> tables_;
};

// The one that is named, or else the one that has the VIP that is asked about.
Result<const Service*> ServiceOf(const View& view, const Question& question) {
  std::uint32_t vip = question.vip();
  if (vip == 0 && question.tenant() == 0) vip = question.flow().destination();
  if (vip == 0) return view.Find(question.service());
  for (const auto& [name, service] : view.services) {
    if (!question.service().empty() && name != question.service()) continue;
    if (std::ranges::count(service.rules->vips(), vip, &Vip::address) > 0) return &service;
  }
  return Error(
      ErrorCode::kNotFound,
      fmt::format("{} is not a VIP{}; for a flow in a tunnel, give --tenant", FormatIpv4(vip),
                  question.service().empty() ? "" : " of " + Quote(question.service())));
}

}  // namespace

Result<Overview> Survey(const View& view, const std::string& service) {
  if (!service.empty()) ARK_TRY(view.Find(service));
  Overview overview;
  for (const auto& [name, each] : view.services) {
    if (service.empty() || name == service) *overview.add_services() = StatusOf(view, each);
  }
  for (const Report& sidecar : view.sidecars) {
    Report& shown = *overview.add_sidecars() = sidecar;
    shown.set_primary(view.PrimaryOf(sidecar.switch_name()) == &sidecar);
  }
  std::sort(overview.mutable_sidecars()->begin(), overview.mutable_sidecars()->end(),
            [](const Report& a, const Report& b) { return a.sidecar() < b.sidecar(); });
  return overview;
}

Result<Answer> Explain(const View& view, const Question& question) {
  ARK_ASSIGN(const Service* service, ServiceOf(view, question));
  const Rules& rules = *service->rules;
  const auto lacks = [&](std::string_view what) {
    return Error(ErrorCode::kInvalid, fmt::format("service {} {}", Quote(service->name()), what));
  };
  const Explainer explainer(view, *service);
  Answer answer;
  answer.set_service(service->name());
  if (question.packet()) {
    if (!ServesPackets(rules)) return lacks("has no VIP, so it steers no packets");
    *answer.add_verdicts() = explainer.OfPackets(question, question.tenant());
    return answer;
  }

  std::vector<Rule> subjects;
  std::string account = question.account();
  for (const Rule& pair : question.metadata()) {
    if (pair.kind() != Rule::HEADER && pair.kind() != Rule::COOKIE) continue;
    if (!ServesCalls(rules)) return lacks("has no 'api', so it routes no calls");
    if (pair.kind() == Rule::HEADER && pair.name() == rules.account_header())
      account = pair.value();
    subjects.push_back(pair);
  }
  if (!account.empty()) {
    subjects.emplace_back().set_kind(Rule::ACCOUNT);
    subjects.back().set_name(account);
  }
  if (ServesCalls(rules)) {
    *answer.add_verdicts() = explainer.Decide(
        account.empty() ? "the call" : "a call of account " + Quote(account), subjects, {});
  }
  const Account* known = explainer.selection().FindAccount(account);
  if (known != nullptr && ServesPackets(rules)) {
    for (const std::uint32_t tenant : known->tenants()) {
      if (answer.verdicts_size() == kVerdictsMax) break;
      *answer.add_verdicts() = explainer.OfPackets(Question(), tenant);
    }
  }
  if (answer.verdicts().empty()) return lacks("lists no tenants for account " + Quote(account));
  return answer;
}

}  // namespace ark::gray
