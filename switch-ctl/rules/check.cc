#include "switch-ctl/rules/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "base/text/ascii.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/rules/selection.h"
#include "switch-ctl/runtime/tables.h"

namespace ark::gray {
namespace {

// Each of a pool's backends still gets a bucket or two.
constexpr int kPoolMax = kGroupBuckets / 2;
// Of VIPs, switches, stages and probes.
constexpr int kListMax = 128;
// Their routes fit the 4 MiB that a gRPC client takes in one message.
constexpr std::size_t kCallRulesMax = 5000;
constexpr std::size_t kTextBytesMax = 256;
constexpr std::uint64_t kHourMs = 3'600'000;

bool IsPlain(std::string_view text, std::size_t bytes_max = kTextBytesMax) {
  return text.size() <= bytes_max &&
         std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

// The characters that gRPC allows in a header's name, and that it can route by.
bool IsToken(std::string_view text) {
  return !text.empty() && text.size() <= kNameBytesMax && !text.ends_with("-bin") &&
         std::ranges::all_of(text, [](char c) {
           return IsLetter(c) || IsDigit(c) || c == '-' || c == '_' || c == '.';
         });
}

bool IsUnicast(std::uint32_t address) { return address >> 24 != 0 && address >> 28 < 0xe; }

std::vector<const Backend*> BackendsOf(const Rules& rules) {
  std::vector<const Backend*> all;
  for (const Backend& backend : rules.stable()) all.push_back(&backend);
  for (const Backend& backend : rules.gray()) all.push_back(&backend);
  return all;
}

class Checker {
 public:
  explicit Checker(const Rules& rules) : rules_(rules), selection_(rules) {}

  Status Check() {
    ARK_TRY(CheckService());
    ARK_TRY(CheckCadence(rules_.health()));
    ARK_TRY(CheckCadence(rules_.probing()));
    if (rules_.patience_ms() < 100 || rules_.patience_ms() > 24 * kHourMs) {
      return At(rules_.probing(), "'patience' must be from 100ms to 24h");
    }
    for (const Backend& backend : rules_.stable()) ARK_TRY(CheckBackend(backend, /*gray=*/false));
    for (const Backend& backend : rules_.gray()) ARK_TRY(CheckBackend(backend, /*gray=*/true));
    ARK_TRY(CheckAccounts());
    for (const Stage& stage : rules_.stages()) ARK_TRY(CheckStage(stage));
    for (const Probe& probe : rules_.probes()) ARK_TRY(CheckProbe(probe));
    return {};
  }

 private:
  template <typename Part, typename... Args>
  Error At(const Part& part, fmt::format_string<Args...> format, Args&&... args) const {
    return Fault(rules_, part.line(), fmt::format(format, std::forward<Args>(args)...));
  }

  template <typename Part>
  Status Named(const Part& part, const std::string& name, std::string_view kind) const {
    const Status named = CheckName(name, kind);
    if (!named) return At(part, "{}", named.error().message());
    return {};
  }

  // `what` may be said only once in the file.
  template <typename Part>
  Status Once(const Part& part, const std::string& what) {
    const auto [first, fresh] = said_.emplace(what, part.line());
    if (!fresh) return At(part, "{} is already on line {}", what, first->second);
    return {};
  }

  template <typename Part>
  Status CheckEndpoint(const Part& part, const std::string& endpoint) const {
    if (endpoint.empty() || ParseEndpoint(endpoint) == endpoint) return {};
    return At(part, "{} is not a numeric HOST:PORT", Quote(endpoint));
  }

  Status CheckService() {
    ARK_TRY(Named(rules_, rules_.service(), "service"));
    if (!IsPlain(rules_.version())) return At(rules_, "the version must be short, plain text");
    if (!IsToken(rules_.account_header())) {
      return At(rules_, "{} cannot be the name of a header", Quote(rules_.account_header()));
    }
    if (std::max({rules_.vips_size(), rules_.switches_size(), rules_.stages_size(),
                  rules_.probes_size()}) > kListMax) {
      return At(rules_, "a service has at most {} VIPs, switches, stages and probes", kListMax);
    }
    if (rules_.stable().empty()) return At(rules_, "the service has no [[stable]] backend");
    if (std::max(rules_.stable_size(), rules_.gray_size()) > kPoolMax) {
      return At(rules_, "a service has at most {0} stable and {0} gray backends", kPoolMax);
    }
    if (rules_.vips().empty() != rules_.switches().empty()) {
      return At(rules_, "give both 'vip' and the 'switch' that serves it, or neither");
    }
    if (!ServesPackets(rules_) && !ServesCalls(rules_)) {
      return At(rules_, "there is nothing to steer: give a 'vip', or an 'api' for each backend");
    }
    for (const std::string& name : rules_.switches()) {
      ARK_TRY(Named(rules_, name, "switch"));
      ARK_TRY(Once(rules_, "switch " + Quote(name)));
    }
    for (const Vip& vip : rules_.vips()) {
      const std::string address = FormatIpv4(vip.address());
      if (!IsUnicast(vip.address())) return At(vip, "{} is not a host's address", address);
      ARK_TRY(Once(vip, "address " + address));
    }
    return {};
  }

  Status CheckCadence(const Cadence& cadence) const {
    if (std::min(cadence.interval_ms(), cadence.timeout_ms()) < 10 ||
        std::max(cadence.interval_ms(), cadence.timeout_ms()) > kHourMs) {
      return At(cadence, "'interval' and 'timeout' must be from 10ms to 1h");
    }
    if (std::min(cadence.passes(), cadence.failures()) < 1 ||
        std::max(cadence.passes(), cadence.failures()) > 1000) {
      return At(cadence, "'passes' and 'failures' must be from 1 to 1000");
    }
    return {};
  }

  Status CheckLinks(const Backend& backend, bool gray) const {
    std::set<std::string> needed(rules_.switches().begin(), rules_.switches().end());
    const Backend* next = GraySwitch(rules_);
    if (next != nullptr && !gray) needed.insert(next->switch_name());
    if (backend.links_size() > kListMax + 1) return At(backend, "too many ports");
    for (const Link& link : backend.links()) {
      if (link.port() > kSwitchPortMax || link.port() == kSwitchCpuPort) {
        return At(backend, "no backend can be on port {}: they go up to {}, and {} is the CPU's",
                  link.port(), kSwitchPortMax, kSwitchCpuPort);
      }
    }
    for (const std::string& name : needed) {
      if (PortOf(backend, name)) continue;
      return At(backend, "backend {} needs a 'switch-port' for switch {}", Quote(backend.name()),
                Quote(name));
    }
    if (backend.mac() == 0 || backend.mac() >> 48 != 0 || (backend.mac() >> 40 & 1) != 0) {
      return At(backend, "backend {} needs a unicast 'mac'", Quote(backend.name()));
    }
    return {};
  }

  Status CheckGraySwitch(const Backend& backend, bool gray) const {
    if (!gray || rules_.gray_size() != 1 || !ServesPackets(rules_) || ServesCalls(rules_)) {
      return At(backend,
                "a switch must be the only [[gray]] backend, of a service with a 'vip' and no "
                "'api'; the service's own 'switch' goes above the first table");
    }
    if (IsHome(rules_, backend.switch_name())) {
      return At(backend, "switch {} cannot be drained into itself", Quote(backend.switch_name()));
    }
    return Named(backend, backend.switch_name(), "switch");
  }

  Status CheckBackend(const Backend& backend, bool gray) {
    const bool is_switch = !backend.switch_name().empty();
    if (is_switch) ARK_TRY(CheckGraySwitch(backend, gray));
    if (backend.api().empty() == ServesCalls(rules_)) {
      return At(backend, "either every backend has an 'api', or none");
    }
    if (backend.address() != 0 || (ServesPackets(rules_) && !is_switch)) {
      if (!IsUnicast(backend.address())) return At(backend, "the backend needs a host's 'address'");
    }
    if (backend.name().empty() || !IsPlain(backend.name(), kNameBytesMax)) {
      return At(backend, "a backend's name must be short, plain text");
    }
    ARK_TRY(CheckEndpoint(backend, backend.api()));
    ARK_TRY(CheckEndpoint(backend, backend.check()));
    if (ServesPackets(rules_)) {
      ARK_TRY(CheckLinks(backend, gray));
      if (backend.address() != 0)
        ARK_TRY(Once(backend, "address " + FormatIpv4(backend.address())));
    }
    if (ServesCalls(rules_)) ARK_TRY(Once(backend, "api " + backend.api()));
    return Once(backend, "backend " + Quote(backend.name()));
  }

  Status CheckAccounts() {
    std::map<std::uint32_t, const Account*> owners;
    for (const Account& account : rules_.accounts()) {
      ARK_TRY(CheckAccountName(account, account.name()));
      ARK_TRY(Once(account, "account " + Quote(account.name())));
      for (const std::uint32_t tenant : account.tenants()) {
        const auto [owner, fresh] = owners.emplace(tenant, &account);
        if (!fresh) {
          return At(account, "tenant {} already belongs to account {} on line {}", tenant,
                    Quote(owner->second->name()), owner->second->line());
        }
        if (++count_ > kRulesMax) return At(account, "more than {} rules", kRulesMax);
      }
    }
    return {};
  }

  template <typename Part>
  Status CheckAccountName(const Part& part, const std::string& name) const {
    if (!name.empty() && IsPlain(name, kNameBytesMax)) return {};
    return At(part, "{} cannot be an account: a header takes only short ASCII text", Quote(name));
  }

  Status CheckCallRule(const Rule& rule) {
    if (ServesCalls(rules_) && ++call_rules_ > kCallRulesMax) {
      return At(rule, "more than {} accounts, headers and cookies", kCallRulesMax);
    }
    if (rule.kind() == Rule::ACCOUNT) {
      const Account* account = selection_.FindAccount(rule.name());
      if (!ServesCalls(rules_) && (account == nullptr || account->tenants().empty())) {
        return At(rule, "[accounts] gives no tenants for {}", Quote(rule.name()));
      }
      return CheckAccountName(rule, rule.name());
    }
    if (!ServesCalls(rules_)) {
      return At(rule, "{} selects calls, but the backends have no 'api'", Describe(rule));
    }
    if (!IsToken(rule.name()) || rule.value().empty() || !IsPlain(rule.value()) ||
        (rule.kind() == Rule::COOKIE && rule.value().find_first_of(";, ") != std::string::npos)) {
      return At(rule, "{} needs a name of letters, digits, '.', '_' and '-', and one ASCII value",
                Describe(rule));
    }
    if (rule.kind() == Rule::HEADER && rule.name() == rules_.account_header()) {
      return At(rule, "that header names the account: list {} under 'accounts'",
                Quote(rule.value()));
    }
    return {};
  }

  Status CheckRule(const Rule& rule) {
    if (++count_ > kRulesMax) return At(rule, "more than {} rules", kRulesMax);
    if (!Rule::Kind_IsValid(rule.kind())) {
      return At(rule, "this kind of rule is of a newer release; upgrade ark-switch");
    }
    if (rule.kind() >= Rule::ACCOUNT) return CheckCallRule(rule);
    if (!ServesPackets(rules_)) {
      return At(rule, "{} selects packets, but the service has no 'vip'", Describe(rule));
    }
    if ((rule.kind() == Rule::SHARD && rule.tenant() >= kTenantShards) ||
        (rule.kind() == Rule::GUEST && (rule.source() & ~PrefixMask(rule.prefix_length())) != 0) ||
        rule.prefix_length() > 32 || (rule.source_port() | rule.destination_port()) > 65535) {
      return At(rule, "{} is out of range", Describe(rule));
    }
    if (rule.kind() == Rule::FLOW && rule.tenant() == 0 &&
        std::ranges::count(rules_.vips(), rule.destination(), &Vip::address) == 0) {
      return At(rule,
                "a flow with no tenant is plain IP, so it must lead to a VIP; for one in a tunnel, "
                R"(write {{ tenant = 7, tcp = "..." }})");
    }
    return {};
  }

  Status CheckStage(const Stage& stage) {
    ARK_TRY(Named(stage, stage.name(), "stage"));
    ARK_TRY(Once(stage, "stage " + Quote(stage.name())));
    if (rules_.gray().empty()) return At(stage, "there is no [[gray]] backend to send anything to");
    if (everything_ != nullptr && (everything_->everyone() || !stage.everyone())) {
      return At(stage, "stage {} on line {} has already selected everyone",
                Quote(everything_->name()), everything_->line());
    }
    const bool selects = !stage.rules().empty() || stage.basis_points() != 0;
    if (selects == stage.everyone()) {
      return At(stage, "stage {} {}", Quote(stage.name()),
                selects ? "selects everyone, which overlaps its other rules"
                        : "selects nothing: give it guests, tenants, accounts or a percent, say");
    }
    if (stage.basis_points() != 0 &&
        (stage.basis_points() <= share_ || stage.basis_points() > kBasisPointsAll)) {
      return At(stage, "a stage only widens: give more than {}, up to 100%", FormatPercent(share_));
    }
    if (stage.hold_ms() > kHourMs * 24 * 365) return At(stage, "'hold' is longer than a year");
    share_ = std::max(share_, stage.basis_points());
    if (stage.everyone() || share_ == kBasisPointsAll) everything_ = &stage;

    // A wide rule may follow a narrow one in a later stage, which is how a rollout widens.
    for (const Rule& rule : stage.rules()) {
      ARK_TRY(CheckRule(rule));
      selection_.Add(rule);
    }
    for (const Rule& rule : stage.rules()) {
      if (const Rule* wider = selection_.Covering(rule)) {
        return At(rule, "{} overlaps {} on line {}, which already selects it", Describe(rule),
                  Describe(*wider), wider->line());
      }
    }
    return {};
  }

  Status CheckProbe(const Probe& probe) const {
    if (probe.address().empty() == probe.program().empty()) {
      return At(probe, "a probe has exactly one of 'tcp', 'http' and 'program'");
    }
    if (probe.ByteSizeLong() > 8192) return At(probe, "the probe is longer than 8 KiB");
    if (!probe.program().empty()) {
      if (!CheckName(probe.program(0))) {
        return At(probe,
                  R"({} is not the name of a file in the sidecar's probe-dir; write, say, )"
                  R"(program = ["ping-guest", "10.0.0.5"])",
                  Quote(probe.program(0)));
      }
      if (!probe.send().empty() || !probe.expect().empty()) {
        return At(probe, "a program answers by its exit status: remove 'send' and 'expect'");
      }
    }
    if (!probe.http_path().empty() && (!probe.send().empty() || !IsPlain(probe.http_path(), 2048) ||
                                       probe.http_path().find(' ') != std::string::npos)) {
      return At(probe, "an HTTP probe takes no 'send', and its URL only ASCII without spaces");
    }
    return CheckEndpoint(probe, probe.address());
  }

  const Rules& rules_;
  Selection selection_;
  std::map<std::string, std::uint32_t> said_;
  std::size_t count_ = 0;
  std::size_t call_rules_ = 0;
  std::uint32_t share_ = 0;
  const Stage* everything_ = nullptr;
};

// One route leads to an address, whichever services it serves.
bool WiredAlike(const Backend& one, const Backend& other, const Rules& rules) {
  return std::ranges::all_of(rules.switches(), [&](const std::string& name) {
    return !PortOf(other, name) ||
           (PortOf(one, name) == PortOf(other, name) && one.mac() == other.mac());
  });
}

}  // namespace

Status CheckRules(const Rules& rules) { return Checker(rules).Check(); }

Status CheckBeside(const Rules& rules, const Rules& other) {
  const auto clash = [&](std::uint32_t line, std::uint32_t address, std::string_view how,
                         std::uint32_t its_line) {
    return Fault(rules, line,
                 fmt::format("{} {} service {} ({}:{})", FormatIpv4(address), how,
                             Quote(other.service()), other.file(), its_line));
  };
  for (const Vip& theirs : other.vips()) {
    const auto vip = std::ranges::find(rules.vips(), theirs.address(), &Vip::address);
    if (vip != rules.vips().end()) {
      return clash(vip->line(), vip->address(), "is already a VIP of", theirs.line());
    }
    for (const Backend* backend : BackendsOf(rules)) {
      if (backend->address() != theirs.address()) continue;
      return clash(backend->line(), backend->address(), "is a VIP of", theirs.line());
    }
  }
  const bool neighbours = std::ranges::any_of(
      rules.switches(), [&](const std::string& name) { return IsHome(other, name); });
  for (const Backend* theirs : BackendsOf(other)) {
    const auto vip = std::ranges::find(rules.vips(), theirs->address(), &Vip::address);
    if (vip != rules.vips().end()) {
      return clash(vip->line(), vip->address(), "is a backend of", theirs->line());
    }
    if (!neighbours || theirs->address() == 0) continue;
    for (const Backend* backend : BackendsOf(rules)) {
      if (backend->address() != theirs->address() || WiredAlike(*backend, *theirs, rules)) continue;
      return clash(backend->line(), backend->address(), "has another port or MAC address in",
                   theirs->line());
    }
  }
  return {};
}

Error Fault(const Rules& rules, std::uint32_t line, std::string_view message) {
  return {ErrorCode::kInvalid, fmt::format("{}:{}: {}", rules.file(), line, message)};
}

bool ServesPackets(const Rules& rules) { return !rules.vips().empty(); }

bool ServesCalls(const Rules& rules) {
  return !rules.stable().empty() && !rules.stable(0).api().empty();
}

const Backend* GraySwitch(const Rules& rules) {
  return rules.gray_size() == 1 && !rules.gray(0).switch_name().empty() ? &rules.gray(0) : nullptr;
}

bool IsHome(const Rules& rules, const std::string& switch_name) {
  return std::ranges::count(rules.switches(), switch_name) > 0;
}

std::optional<std::uint32_t> PortOf(const Backend& backend, const std::string& switch_name) {
  for (const Link& link : backend.links()) {
    if (link.switch_name().empty() || link.switch_name() == switch_name) return link.port();
  }
  return std::nullopt;
}

}  // namespace ark::gray
