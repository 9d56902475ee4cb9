#include "switch-ctl/daemon/health.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "switch-ctl/daemon/probes.h"

namespace ark::gray {
namespace {

// While a backend has no verdict, something is waiting for it.
constexpr Duration kFirstVerdictInterval = 200ms;

}  // namespace

void Health::Follow(const std::shared_ptr<const Rules>& rules) {
  if (rules == rules_) return;
  task_ = {};
  rules_ = rules;
  const std::map<std::string, Target> before = std::exchange(targets_, {});
  for (const auto* pool : {&rules->stable(), &rules->gray()}) {
    for (const Backend& backend : *pool) {
      if (backend.check().empty() || !backend.switch_name().empty()) continue;
      // By address, so that renaming a backend does not take it out.
      const auto old = std::ranges::find_if(
          before, [&](const auto& each) { return each.second.address == backend.check(); });
      targets_[backend.name()] = old != before.end() ? old->second : Target{backend.check()};
    }
  }
  task_ = Run();
}

void Health::Forgive() {
  task_ = {};
  for (auto& [name, target] : targets_) {
    if (target.up == false) target.up.reset();
    target.contrary = 0;
  }
  task_ = Run();
}

bool Health::settled() const {
  return std::ranges::all_of(targets_, [](const auto& each) { return each.second.up.has_value(); });
}

void Health::Describe(ServiceReport& report) const {
  for (const auto& [name, target] : targets_) {
    if (target.up) *(*target.up ? report.add_up() : report.add_down()) = name;
  }
}

bool Health::Take(const std::string& name, Target& target, bool passed,
                  const std::string& cause) const {
  target.contrary = target.up == passed ? 0 : target.contrary + 1;
  const Cadence& cadence = rules_->health();
  const std::uint32_t needed = !passed ? cadence.failures() : target.up ? cadence.passes() : 1;
  if (target.contrary < needed) return false;
  target.up = passed;
  target.contrary = 0;
  Log(passed ? LogLevel::kInfo : LogLevel::kWarning, "service '{}': backend '{}' is {}",
      rules_->service(), name, passed ? "up" : "down: " + cause);
  return true;
}

Task<> Health::Run() {
  const Duration interval = std::chrono::milliseconds(rules_->health().interval_ms());
  const Duration timeout = std::chrono::milliseconds(rules_->health().timeout_ms());
  co_await reactor_.Yield();
  while (!targets_.empty()) {
    const BootTime began = reactor_.Now();
    std::vector<Task<Status>> checks;
    for (const auto& each : targets_) {
      checks.push_back(Connects(reactor_, each.second.address, timeout));
    }
    std::vector<Status> results;
    for (const Task<Status>& check : checks) {
      Status result = co_await check;
      results.push_back(std::move(result));
    }
    bool news = false;
    auto result = results.begin();
    for (auto& each : targets_) {
      news |= Take(each.first, each.second, result->has_value(),
                   *result ? "" : result->error().message());
      ++result;
    }
    if (news) changed_();
    const Duration pause = settled() ? interval : std::min(interval, kFirstVerdictInterval);
    co_await reactor_.Sleep(std::max<Duration>(began + pause - reactor_.Now(), 1ms));
  }
}

}  // namespace ark::gray
