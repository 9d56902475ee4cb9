#include "switch-ctl/rollout/view.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "base/text/quantities.h"
#include "switch-ctl/rules/check.h"

namespace ark::gray {
namespace {

bool IsUp(const Backend& backend, const ServiceReport& health) {
  return backend.check().empty() || std::ranges::count(health.up(), backend.name()) > 0;
}

// It must hold the VIPs, and reach a backend, before anything is sent its way.
bool CanTakeTraffic(const View& view, const Service& service, const std::string& switch_name) {
  const Report* primary = view.PrimaryOf(switch_name);
  const ServiceReport& report = ReportOn(primary, service.name());
  return primary != nullptr && primary->ready() && report.generation() != 0 &&
         std::ranges::any_of(service.rules->stable(),
                             [&](const Backend& backend) { return IsUp(backend, report); });
}

bool Announces(const View& view, const Service& service, const std::string& switch_name) {
  return ReportOn(view.PrimaryOf(switch_name), service.name()).announced();
}

}  // namespace

bool Service::under_way() const {
  return rollout.phase() == Rollout::PROBING || rollout.phase() == Rollout::PASSED;
}

int Service::stages_in_force() const {
  return under_way() || rollout.phase() == Rollout::COMPLETE ? static_cast<int>(rollout.stage()) + 1
                                                             : 0;
}

Result<const Service*> View::Find(const std::string& name) const {
  if (name.empty() && services.size() == 1) return &services.begin()->second;
  if (const auto found = services.find(name); found != services.end()) return &found->second;
  if (services.empty()) {
    return Error(ErrorCode::kNotFound, "there is no service; add one with 'ark gray apply FILE'");
  }
  std::vector<std::string> names;
  for (const auto& service : services) names.push_back(service.first);
  return Error(ErrorCode::kNotFound,
               fmt::format("{}; name one of {}",
                           name.empty() ? "there are several services"
                                        : "there is no service " + Quote(name),
                           fmt::join(names, ", ")));
}

// One that died as the primary is listed until its lease ends, but behind its successor.
const Report* View::PrimaryOf(const std::string& switch_name) const {
  const auto found = std::ranges::find_if(sidecars, [&](const Report& sidecar) {
    return sidecar.primary() && sidecar.switch_name() == switch_name;
  });
  return found == sidecars.end() ? nullptr : &*found;
}

const Report* View::ConductorOf(const Service& service) const {
  for (const std::string& name : service.rules->switches()) {
    if (const Report* primary = PrimaryOf(name)) return primary;
  }
  if (ServesPackets(*service.rules)) {
    if (!service.under_way()) return nullptr;
    // Nothing can be probed, but somebody has to lose patience.
    const auto rank = [&](const Report& sidecar) {
      return std::tuple(!Concerns(*service.rules, sidecar),
                        !IsHome(*service.rules, sidecar.switch_name()), sidecar.sidecar());
    };
    const auto nearest = std::ranges::min_element(sidecars, {}, rank);
    return nearest != sidecars.end() && Concerns(*service.rules, *nearest) ? &*nearest : nullptr;
  }
  // One that runs on a switch is the least likely to reach the instances of an API.
  const auto first = std::ranges::min_element(sidecars, {}, [](const Report& sidecar) {
    return std::pair(!sidecar.switch_name().empty(), sidecar.sidecar());
  });
  return first == sidecars.end() ? nullptr : &*first;
}

const ServiceReport& ReportOn(const Report* report, const std::string& service) {
  if (report == nullptr) return ServiceReport::default_instance();
  const auto found = std::ranges::find(report->services(), service, &ServiceReport::service);
  return found == report->services().end() ? ServiceReport::default_instance() : *found;
}

bool Conducts(const View& view, bool fresh, const Service& service, const Report& sidecar) {
  // In a stale view, the sidecar that has displaced this one is still a standby.
  if (!fresh && !sidecar.primary() && ServesPackets(*service.rules)) return false;
  const Report* conductor = view.ConductorOf(service);
  return service.under_way() && conductor != nullptr && conductor->sidecar() == sidecar.sidecar();
}

bool Concerns(const Rules& rules, const Report& sidecar) {
  const Backend* next = GraySwitch(rules);
  return IsHome(rules, sidecar.switch_name()) ||
         (next != nullptr && next->switch_name() == sidecar.switch_name()) || ServesCalls(rules);
}

Pools PoolsOf(const View& view, const Service& service, const Report& sidecar) {
  const ServiceReport& health = ReportOn(&sidecar, service.name());
  Pools pools;
  for (const Backend& backend : service.rules->stable()) {
    if (IsUp(backend, health)) pools.stable.push_back(&backend);
  }
  if (pools.stable.empty()) {
    for (const Backend& backend : service.rules->stable()) pools.stable.push_back(&backend);
  }
  if (service.stages_in_force() == 0 || health.condemned()) return pools;
  for (const Backend& backend : service.rules->gray()) {
    const std::string& next = backend.switch_name();
    const bool fit = next.empty()
                         ? IsUp(backend, health)
                         : next != sidecar.switch_name() && CanTakeTraffic(view, service, next);
    if (fit) pools.gray.push_back(&backend);
  }
  return pools;
}

bool ShouldAnnounce(const View& view, const Service& service, const Report& sidecar) {
  const Rules& rules = *service.rules;
  const Backend* next = GraySwitch(rules);
  const bool drained = next != nullptr && service.rollout.phase() == Rollout::COMPLETE;
  if (IsHome(rules, sidecar.switch_name())) {
    return !drained || !Announces(view, service, next->switch_name());
  }
  if (next == nullptr || next->switch_name() != sidecar.switch_name()) return false;
  return drained || (Announces(view, service, next->switch_name()) &&
                     std::ranges::none_of(rules.switches(), [&](const std::string& name) {
                       return Announces(view, service, name);
                     }));
}

std::string Pending(const View& view, const Service& service) {
  const Rules& rules = *service.rules;
  std::vector<std::string> switches(rules.switches().begin(), rules.switches().end());
  if (const Backend* next = GraySwitch(rules); next != nullptr && service.stages_in_force() > 0) {
    // Once it announces the VIPs alone, the old switches may be gone.
    if (service.rollout.phase() == Rollout::COMPLETE &&
        Announces(view, service, next->switch_name())) {
      std::erase_if(switches, [&](const std::string& name) { return !view.PrimaryOf(name); });
    }
    switches.push_back(next->switch_name());
  }
  const std::uint64_t generation = service.rollout.generation();
  for (const std::string& name : switches) {
    const Report* primary = view.PrimaryOf(name);
    if (primary != nullptr && primary->ready() &&
        ReportOn(primary, service.name()).generation() == generation) {
      continue;
    }
    const auto any = std::ranges::find(view.sidecars, name, &Report::switch_name);
    if (any == view.sidecars.end()) return fmt::format("switch {} has no sidecar", Quote(name));
    const std::string& problem = (primary != nullptr ? *primary : *any).problem();
    return fmt::format("switch {} {}", Quote(name),
                       problem.empty() ? "is being programmed" : "is not ready: " + problem);
  }
  if (ServesPackets(rules)) return {};
  const Report* conductor = view.ConductorOf(service);
  if (ReportOn(conductor, service.name()).generation() != generation) {
    return "the routes are being sent";
  }
  return {};
}

}  // namespace ark::gray
