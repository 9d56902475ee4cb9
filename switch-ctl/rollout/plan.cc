#include "switch-ctl/rollout/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "base/text/quantities.h"
#include "switch-ctl/rollout/compile.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"

namespace ark::gray {
namespace {

constexpr int kDifferencesShownMax = 40;
// Leaves room for the steps of a rollout between the generations of two files.
constexpr int kGenerationShift = 16;

template <typename Part>
std::string Essence(Part part) {
  part.clear_line();
  return part.SerializeAsString();
}

// Each thing that the rules say, by its name for people, with whatever else there is to it.
std::map<std::string, std::string> Statements(const Rules& rules) {
  std::map<std::string, std::string> all;
  if (rules.service().empty()) return all;
  if (!rules.version().empty()) all["version " + Quote(rules.version())];
  for (const std::string& name : rules.switches()) all["switch " + Quote(name)];
  for (const Vip& vip : rules.vips()) all["VIP " + FormatIpv4(vip.address())];
  if (ServesPackets(rules)) all["hash"] = rules.hash().SerializeAsString();
  if (ServesCalls(rules)) all["account header " + Quote(rules.account_header())];
  all["health checks"] = Essence(rules.health());
  all["probing"] = Essence(rules.probing()) + std::to_string(rules.patience_ms());
  for (const Probe& probe : rules.probes()) all["probes"] += Essence(probe);
  for (const Backend& each : rules.stable()) all["stable " + Quote(each.name())] = Essence(each);
  for (const Backend& each : rules.gray()) all["gray " + Quote(each.name())] = Essence(each);
  for (const Account& each : rules.accounts()) all["account " + Quote(each.name())] = Essence(each);
  std::string before;
  for (const Stage& stage : rules.stages()) {
    const std::string name = "stage " + Quote(stage.name());
    all[name] = fmt::format("{} {} {} {} {}", std::exchange(before, name), stage.basis_points(),
                            stage.everyone(), stage.has_hold_ms(), stage.hold_ms());
    for (const Rule& rule : stage.rules()) all[name + ": " + Describe(rule)] = Essence(rule);
  }
  return all;
}

void ListDifferences(const Rules& old_rules, const Rules& new_rules, Plan& plan) {
  const auto before = Statements(old_rules);
  const auto after = Statements(new_rules);
  int count = 0;
  const auto add = [&](const char* sign, const std::string& what) {
    if (++count <= kDifferencesShownMax) plan.add_differences(sign + Tidy(what));
  };
  for (const auto& statement : before) {
    if (!after.contains(statement.first)) add("- ", statement.first);
  }
  for (const auto& [what, detail] : after) {
    const auto old = before.find(what);
    if (old == before.end()) {
      add("+ ", what);
    } else if (old->second != detail) {
      add("~ ", what);
    }
  }
  if (count > kDifferencesShownMax) {
    plan.add_differences(fmt::format("and {} more", count - kDifferencesShownMax));
  }
}

bool SameRollout(const Service& old, const Rules& rules) {
  return old.rollout.phase() != Rollout::STABLE && !rules.stages().empty() &&
         old.rules->version() == rules.version() &&
         std::ranges::any_of(rules.gray(), [&](const Backend& backend) {
           return std::ranges::count(old.rules->gray(), backend.name(), &Backend::name) > 0;
         });
}

// Each thing that the stage selects, in a form that compares across files.
std::vector<std::string> SelectorsOf(const Stage& stage) {
  std::vector<std::string> all;
  for (const Rule& rule : stage.rules()) all.push_back("rule " + Essence(rule));
  if (stage.basis_points() != 0) all.push_back(fmt::format("share {}", stage.basis_points()));
  if (stage.everyone()) all.emplace_back("everyone");
  return all;
}

// Whether stage `place` of `rules`, though it has the name of the one in force, stands elsewhere in
// the rollout. A name that is only the stage's number says little, so then its rules decide.
bool Displaced(const Service& old, const Rules& rules, int place) {
  const int was = static_cast<int>(old.rollout.stage());
  const bool numbered = old.stage().name() == std::to_string(was + 1);
  std::map<std::string, int> origins;
  for (int index = was; index < old.rules->stages_size(); ++index) {
    for (std::string& each : SelectorsOf(old.rules->stages(index))) {
      origins.emplace(std::move(each), index);
    }
  }
  bool recognised = !numbered;
  for (int index = 0; index < rules.stages_size(); ++index) {
    for (const std::string& each : SelectorsOf(rules.stages(index))) {
      const auto origin = origins.find(each);
      if (origin == origins.end()) continue;
      if (origin->second > was) {
        if (index < place || (numbered && index == place)) return true;
      } else if (numbered) {
        if (index != place) return true;
        recognised = true;
      }
    }
  }
  return !recognised &&
         (rules.stages_size() != old.rules->stages_size() || rules.stages(place).everyone());
}

// Both return the outcome in words.
Result<std::string> Continue(const Service& old, const Rules& rules, bool differs, Rollout& next) {
  const std::string& name = old.stage().name();
  const auto stage = std::ranges::find(rules.stages(), name, &Stage::name);
  const bool gone = stage == rules.stages().end();
  next.set_stage(gone ? 0 : static_cast<std::uint32_t>(stage - rules.stages().begin()));
  if (next.phase() == Rollout::ROLLED_BACK) {
    return std::string("the rollout stays rolled back; a new 'version' or --restart begins anew");
  }
  if (gone || (next.phase() == Rollout::COMPLETE && !stage->everyone())) {
    return Fault(rules, rules.stages(0).line(),
                 fmt::format("the rollout is at stage {}, which this file {}; keep that stage, or "
                             "begin anew with --restart",
                             Quote(name), gone ? "lacks" : "narrows"));
  }
  if (next.phase() == Rollout::COMPLETE) return std::string("the rollout stays complete");
  if (differs && Displaced(old, rules, static_cast<int>(next.stage()))) {
    return Fault(rules, stage->line(),
                 fmt::format("the rollout is at stage {}, which this file renumbers, or puts "
                             "behind a later stage's rules; keep the stages up to it, or begin "
                             "anew with --restart",
                             Quote(name)));
  }
  if (differs) next.set_phase(Rollout::PROBING);
  return fmt::format("the rollout stays at stage {}{}", Quote(name),
                     differs ? ", which is probed again" : "");
}

std::string Begin(const Service* old, const Rules& rules, Rollout& next) {
  next.set_stage(0);
  next.clear_reason();
  next.set_attempt(next.attempt() + 1);
  next.set_phase(rules.stages().empty() ? Rollout::STABLE : Rollout::PROBING);
  if (rules.stages().empty()) return "all traffic goes to the stable backends";
  return fmt::format("a rollout begins at stage {}{}", Quote(rules.stages(0).name()),
                     old != nullptr && old->stages_in_force() > 0
                         ? ", and all other traffic goes to the stable backends"
                         : "");
}

// Ids are dealt in rotation, so one that was just freed is not given another meaning while a switch
// may still hold it.
void AssignIds(const View& view, const Service* old, const Rules& rules, Head& head,
               Rollout& next) {
  std::set<std::uint32_t> services;
  std::set<std::uint32_t> hops;
  for (const auto& [name, service] : view.services) {
    services.insert(service.rollout.service_id());
    for (const Rollout::Hop& hop : service.rollout.hops()) hops.insert(hop.id());
  }
  if (old == nullptr) {
    auto id = static_cast<ServiceId>(head.changes());
    while (services.contains(id)) ++id;
    next.set_service_id(id);
  }
  std::map<std::string, std::uint32_t> known;
  for (const Rollout::Hop& hop : next.hops()) known[hop.backend()] = hop.id();
  next.clear_hops();
  if (!ServesPackets(rules)) return;
  for (const auto* pool : {&rules.stable(), &rules.gray()}) {
    for (const Backend& backend : *pool) {
      std::uint32_t& id = known[backend.name()];
      while (id == 0) {
        const bool wraps = head.last_hop() >= std::numeric_limits<NextHopId>::max();
        head.set_last_hop(wraps ? kFirstBackendHop
                                : std::max(head.last_hop() + 1, kFirstBackendHop));
        if (hops.insert(head.last_hop()).second) id = head.last_hop();
      }
      Rollout::Hop& hop = *next.add_hops();
      hop.set_backend(backend.name());
      hop.set_id(id);
    }
  }
}

// A sidecar's own packets are plain IP, from a port that no rule can name.
bool MaySelectSidecar(const Stage& stage) {
  return stage.everyone() || std::ranges::any_of(stage.rules(), [](const Rule& rule) {
           return rule.tenant() == 0 && (rule.kind() == Rule::TENANT ||
                                         rule.kind() == Rule::SHARD || rule.kind() == Rule::GUEST);
         });
}

bool LeadsToVip(const Rules& rules, const Probe& probe) {
  return std::ranges::any_of(rules.vips(), [&](const Vip& vip) {
    return probe.address().starts_with(FormatIpv4(vip.address()) + ":");
  });
}

// A stage that nothing can fail would pass, and widen, while it loses every packet.
Status CheckVerifiable(const Rules& rules) {
  if (rules.stages().empty()) return {};
  const bool selected = MaySelectSidecar(rules.stages(0));
  if (const Backend* next = GraySwitch(rules)) {
    // No health check crosses the cable between the switches.
    if (std::ranges::any_of(rules.probes(), [&](const Probe& probe) {
          return !probe.program().empty() || (selected && LeadsToVip(rules, probe));
        })) {
      return {};
    }
    return Fault(rules, next->line(),
                 fmt::format("nothing would try the way through switch {}; add a [[probe]] of the "
                             "VIP, with the sidecar's address as a guest of tenant 0 in the first "
                             "stage, or one that runs a program",
                             Quote(next->switch_name())));
  }
  // Stable backends answer a probe of the VIP that no stage selects.
  if (std::ranges::any_of(rules.probes(), [&](const Probe& probe) {
        return selected || !LeadsToVip(rules, probe);
      })) {
    return {};
  }
  for (const Backend& backend : rules.gray()) {
    if (!backend.check().empty()) continue;
    return Fault(rules, backend.line(),
                 fmt::format("nothing would try gray backend {}; give it a 'check', or add "
                             "'health.port' or a [[probe]] that reaches it",
                             Quote(backend.name())));
  }
  return {};
}

// For rules that make a drain's gray switch, `heir`, a home.
Status CheckHandedOver(const View& view, const Service& old, const Rules& rules,
                       const std::string& heir) {
  const auto announces = [&](const std::string& name) {
    return ReportOn(view.PrimaryOf(name), old.name()).announced();
  };
  const auto last = std::ranges::find_if(old.rules->switches(), announces);
  if (last == old.rules->switches().end() || std::ranges::any_of(rules.switches(), announces)) {
    return {};
  }
  return Fault(rules, rules.line(),
               fmt::format("this file drops switch {}, which announces the VIPs while {} does not; "
                           "wait until 'ark gray status' lists it as retirable, or name both",
                           Quote(*last), Quote(heir)));
}

// A switch deletes the VIPs as soon as the rules no longer name it, whatever the others still do.
Status CheckGraySwitchStays(const View& view, const Service& old, const Rules& rules) {
  const Backend* before = GraySwitch(*old.rules);
  if (before == nullptr) return {};
  const std::string& name = before->switch_name();
  const Backend* after = GraySwitch(rules);
  if (after != nullptr && after->switch_name() == name) return {};
  if (IsHome(rules, name) && !old.under_way()) return CheckHandedOver(view, old, rules, name);
  std::string obstacle = "run 'ark gray rollback --wait' first";
  if (old.stages_in_force() == 0) {
    obstacle = Pending(view, old);
    if (obstacle.empty() && ReportOn(view.PrimaryOf(name), old.name()).announced()) {
      obstacle = "it announces the VIPs until another switch does";
    }
  }
  if (obstacle.empty()) return {};
  return Fault(rules, rules.line(),
               fmt::format("this file drops gray switch {}, which may still get traffic: {}",
                           Quote(name), obstacle));
}

Status CheckRoom(const View& after, const Rules& rules, const std::string& switch_name,
                 bool was_there, Plan& plan) {
  const Report* sidecar = after.PrimaryOf(switch_name);
  if (sidecar == nullptr) {
    const auto any = std::ranges::find(after.sidecars, switch_name, &Report::switch_name);
    if (any != after.sidecars.end()) sidecar = &*any;
  }
  // One dead switch of several must not freeze the rules of the others. It checks them itself.
  if (sidecar == nullptr && was_there) return {};
  if (sidecar == nullptr) {
    return Fault(rules, rules.line(),
                 fmt::format("no sidecar runs for switch {}; correct the name, or start ark-switch "
                             "with it",
                             Quote(switch_name)));
  }
  for (const Route& route : sidecar->wiring().routes()) {
    const auto vip = std::ranges::find(rules.vips(), route.address(), &Vip::address);
    if (vip == rules.vips().end() || route.prefix_length() != 32) continue;
    return Fault(rules, vip->line(),
                 fmt::format("{} is the address of switch {} or of its neighbour",
                             FormatIpv4(vip->address()), Quote(switch_name)));
  }
  const TableSizes peak = PeakEntries(after, *sidecar);
  Plan::SwitchUse& use = *plan.add_switches();
  use.set_switch_name(switch_name);
  for (std::size_t index = 0; index < kSwitchTables; ++index) {
    const std::string name(NameOf(static_cast<SwitchTable>(index)));
    const auto known = std::ranges::find(sidecar->tables(), name, &TableUse::name);
    TableUse& table = *use.add_tables();
    table.set_name(name);
    table.set_size(known == sidecar->tables().end() ? kProgramTableSizes.at(index) : known->size());
    table.set_used(peak.at(index));
    if (table.used() <= table.size()) continue;
    return Error(ErrorCode::kNoSpace,
                 Fault(rules, rules.line(),
                       fmt::format("with all its stages, table {} of switch {} would need {} "
                                   "entries, and it holds {}; use fewer and wider rules",
                                   name, Quote(switch_name), table.used(), table.size()))
                     .message());
  }
  return {};
}

}  // namespace

Result<Change> MakePlan(const View& view, const std::shared_ptr<const Rules>& rules, bool restart,
                        const std::string& by, WallTime now) {
  ARK_TRY(CheckRules(*rules));
  ARK_TRY(CheckVerifiable(*rules));
  const Service* old = nullptr;
  for (const auto& [name, service] : view.services) {
    if (name == rules->service()) {
      old = &service;
    } else {
      ARK_TRY(CheckBeside(*rules, *service.rules));
    }
  }
  if (old == nullptr && view.services.size() >= kServicesMax) {
    return Fault(*rules, rules->line(), fmt::format("there are already {} services", kServicesMax));
  }
  if (old != nullptr) ARK_TRY(CheckGraySwitchStays(view, *old, *rules));

  Change change{.head = view.head};
  Plan& plan = change.plan;
  ListDifferences(old != nullptr ? *old->rules : Rules::default_instance(), *rules, plan);
  for (const Stage& stage : rules->stages()) *plan.add_stages() = Summarize(stage);
  const bool differs = !plan.differences().empty();
  plan.set_changes(differs || (restart && !rules->stages().empty()));

  Rollout& next = *plan.mutable_rollout();
  if (old != nullptr) next = old->rollout;
  next.set_service(rules->service());
  if (old != nullptr && !restart && SameRollout(*old, *rules)) {
    ARK_ASSIGN(*plan.mutable_outcome(), Continue(*old, *rules, differs, next));
  } else if (plan.changes()) {
    plan.set_outcome(Begin(old, *rules, next));
  } else {
    plan.set_outcome("all traffic stays with the stable backends");
  }
  change.head.set_changes(view.head.changes() + 1);
  if (plan.changes()) {
    next.set_generation(change.head.changes() << kGenerationShift);
    Record(next, fmt::format("applied by {}: {}", by, plan.outcome()), now);
  }
  AssignIds(view, old, *rules, change.head, next);

  View after = view;
  after.services[rules->service()] = {rules, next};
  for (const std::string& name : rules->switches()) {
    ARK_TRY(CheckRoom(after, *rules, name, old != nullptr && IsHome(*old->rules, name), plan));
  }
  if (const Backend* target = GraySwitch(*rules)) {
    ARK_TRY(CheckRoom(after, *rules, target->switch_name(), /*was_there=*/false, plan));
  }
  return change;
}

StageSummary Summarize(const Stage& stage) {
  StageSummary summary;
  summary.set_name(stage.name());
  summary.set_selects(Describe(stage));
  if (stage.has_hold_ms()) summary.set_hold_ms(stage.hold_ms());
  return summary;
}

}  // namespace ark::gray
