#include "switch-ctl/rules/rules_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "base/flags/config_file.h"
#include "base/flags/toml_file.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/runtime/tables.h"

namespace ark::gray {
namespace {

// Room for kRulesMax rules with a comment each.
constexpr std::size_t kFileBytesMax = 64 * kMiB;
constexpr std::uint32_t kAny = std::numeric_limits<std::uint32_t>::max();

using Node = toml::node;
using Visit = std::function<Status(const Node&)>;

std::uint32_t LineOf(const Node& node) { return std::max(node.source().begin.line, 1U); }

// Wherever a list may stand, so may its only element.
Status Each(const Node* node, const Visit& visit) {
  if (node == nullptr) return {};
  if (!node->is_array()) return visit(*node);
  for (const Node& element : *node->as_array()) ARK_TRY(visit(element));
  return {};
}

Cadence MakeCadence(Duration interval, Duration timeout, std::uint32_t passes) {
  Cadence cadence;
  cadence.set_interval_ms(interval / 1ms);
  cadence.set_timeout_ms(timeout / 1ms);
  cadence.set_passes(passes);
  cadence.set_failures(3);
  return cadence;
}

// Turns TOML into Rules. What the rules mean together is for CheckRules().
class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path) {}

  Result<Rules> Read(const toml::table& top) {
    ARK_TRY(Table(top, "the file",
                  {"service", "version", "switch", "vip", "hash", "account-header", "health",
                   "probing", "stable", "gray", "accounts", "guests", "stage", "probe"}));
    rules_.set_file(path_);
    ARK_ASSIGN(const Node* service, Required(top, "service"));
    rules_.set_line(LineOf(*service));
    ARK_ASSIGN(*rules_.mutable_service(), Text(*service));
    if (top["version"].is_floating_point()) {
      return At(*top.get("version"), "put the version in quotes, or 1.10 would be taken for 1.1");
    }
    ARK_ASSIGN(*rules_.mutable_version(), TextOr(top, "version", ""));
    ARK_ASSIGN(const std::string header, TextOr(top, "account-header", kAccountHeader));
    rules_.set_account_header(Lowercase(header));
    ARK_TRY(ReadPlacement(top));
    ARK_TRY(ReadCadences(top));
    ARK_TRY(Each(top.get("stable"),
                 [&](const Node& node) { return ReadBackend(node, *rules_.add_stable()); }));
    ARK_TRY(Each(top.get("gray"),
                 [&](const Node& node) { return ReadBackend(node, *rules_.add_gray()); }));
    ARK_TRY(ReadAccounts(top.get("accounts")));
    ARK_TRY(ReadGuests(top.get("guests")));
    ARK_TRY(Each(top.get("stage"), [&](const Node& node) { return ReadStage(node); }));
    ARK_TRY(Each(top.get("probe"), [&](const Node& node) { return ReadProbe(node); }));
    return std::move(rules_);
  }

 private:
  Error At(const Node& node, std::string_view message) const {
    return ErrorAt(path_, LineOf(node), message);
  }

  // With no `keys`, any are allowed.
  Result<const toml::table*> Table(const Node& node, std::string_view what,
                                   const std::vector<std::string>& keys = {}) const {
    if (!node.is_table()) return At(node, fmt::format("{} must be a table of keys", what));
    for (const auto& [key, value] : *node.as_table()) {
      if (keys.empty() || std::ranges::count(keys, key.str()) > 0) continue;
      return ErrorAt(path_, key.source().begin.line,
                     fmt::format("unknown key {} in {}; the nearest valid key is '{}'",
                                 Quote(key.str()), what, Nearest(key.str(), keys)));
    }
    return node.as_table();
  }

  Result<const Node*> Required(const toml::table& table, std::string_view key) const {
    if (const Node* node = table.get(key)) return node;
    return At(table, fmt::format("the key '{}' is missing", key));
  }

  // Numbers may stand in quotes, and names that are numbers need none.
  Result<std::string> Text(const Node& node) const {
    if (const auto* integer = node.as_integer()) return std::to_string(integer->get());
    if (const auto* fraction = node.as_floating_point()) return fmt::format("{}", fraction->get());
    if (!node.is_string()) return At(node, "give one number, or one text in double quotes");
    const std::string_view text = Trim(node.as_string()->get());
    if (text.empty()) return At(node, "the value is empty; give one, or remove it");
    return std::string(text);
  }

  Result<std::string> TextOr(const toml::table& table, std::string_view key,
                             std::string fallback) const {
    if (const Node* node = table.get(key)) return Text(*node);
    return fallback;
  }

  template <typename Parse>
  std::invoke_result_t<Parse, std::string> Parsed(const Node& node, Parse parse) const {
    ARK_ASSIGN(const std::string text, Text(node));
    auto value = parse(text);
    if (!value) return At(node, value.error().message());
    return value;
  }

  Result<std::uint32_t> Number(const Node& node, std::uint32_t most, std::string_view what) const {
    return Parsed(node, [&](std::string_view text) { return ParseNumber(text, most, what); });
  }

  Result<std::uint32_t> NumberOr(const toml::table& table, std::string_view key, std::uint32_t most,
                                 std::uint32_t fallback) const {
    if (const Node* node = table.get(key)) return Number(*node, most, "number");
    return fallback;
  }

  Result<std::uint64_t> MillisecondsOr(const toml::table& table, std::string_view key,
                                       std::uint64_t fallback) const {
    const Node* node = table.get(key);
    if (node == nullptr) return fallback;
    ARK_ASSIGN(const Duration duration, Parsed(*node, ParseDuration));
    return duration / 1ms;
  }

  // A number, or a range such as "8-15".
  Status EachNumber(const Node* list, std::uint32_t most, std::string_view what,
                    const std::function<void(std::uint32_t, std::uint32_t line)>& take) {
    return Each(list, [&](const Node& node) -> Status {
      using Range = std::pair<std::uint32_t, std::uint32_t>;
      const auto parse = [&](std::string_view text) -> Result<Range> {
        const std::size_t dash = text.find('-', 1);
        ARK_ASSIGN(const std::uint32_t first, ParseNumber(text.substr(0, dash), most, what));
        if (dash == std::string_view::npos) return Range(first, first);
        ARK_ASSIGN(const std::uint32_t last, ParseNumber(text.substr(dash + 1), most, what));
        if (last < first) return Error(ErrorCode::kInvalid, Quote(text) + " runs backwards");
        return Range(first, last);
      };
      ARK_ASSIGN(const Range range, Parsed(node, parse));
      numbers_ += std::uint64_t{range.second} - range.first + 1;
      if (numbers_ > kRulesMax) return At(node, fmt::format("more than {} rules", kRulesMax));
      for (std::uint64_t number = range.first; number <= range.second; ++number) {
        take(static_cast<std::uint32_t>(number), LineOf(node));
      }
      return {};
    });
  }

  Status ReadPlacement(const toml::table& top) {
    ARK_TRY(Each(top.get("switch"), [&](const Node& node) -> Status {
      ARK_ASSIGN(*rules_.add_switches(), Text(node));
      return {};
    }));
    ARK_TRY(Each(top.get("vip"), [&](const Node& node) -> Status {
      ARK_ASSIGN(const Rule host, Parsed(node, ParseGuest));
      if (host.prefix_length() != 32) return At(node, "a VIP is one address, and not a network");
      Vip& vip = *rules_.add_vips();
      vip.set_line(LineOf(node));
      vip.set_address(host.source());
      return {};
    }));
    std::map<std::string, bool> hashed;
    for (const char* field : {"tenant", "source", "destination", "ports"}) {
      hashed[field] = !top.contains("hash");
    }
    ARK_TRY(Each(top.get("hash"), [&](const Node& node) -> Status {
      ARK_ASSIGN(const std::string field, Text(node));
      if (!hashed.contains(Lowercase(field))) {
        return At(node, Quote(field) + " is not 'tenant', 'source', 'destination' or 'ports'");
      }
      hashed[Lowercase(field)] = true;
      return {};
    }));
    Hash& hash = *rules_.mutable_hash();
    hash.set_tenant(hashed["tenant"]);
    hash.set_source(hashed["source"]);
    hash.set_destination(hashed["destination"]);
    hash.set_ports(hashed["ports"]);
    if (hash.ByteSizeLong() == 0) return At(*top.get("hash"), "name at least one field to hash");
    return {};
  }

  Status ReadCadence(const toml::table& table, Cadence& cadence) const {
    ARK_ASSIGN(const auto interval, MillisecondsOr(table, "interval", cadence.interval_ms()));
    ARK_ASSIGN(const auto timeout, MillisecondsOr(table, "timeout", cadence.timeout_ms()));
    ARK_ASSIGN(const auto passes, NumberOr(table, "passes", kAny, cadence.passes()));
    ARK_ASSIGN(const auto failures, NumberOr(table, "failures", kAny, cadence.failures()));
    cadence.set_line(LineOf(table));
    cadence.set_interval_ms(interval);
    cadence.set_timeout_ms(timeout);
    cadence.set_passes(passes);
    cadence.set_failures(failures);
    return {};
  }

  Status ReadCadences(const toml::table& top) {
    *rules_.mutable_health() = MakeCadence(1s, 1s, 2);
    *rules_.mutable_probing() = MakeCadence(2s, 5s, 3);
    rules_.set_patience_ms(120'000);
    if (const Node* node = top.get("health")) {
      ARK_ASSIGN(const toml::table* table,
                 Table(*node, "[health]", {"port", "interval", "timeout", "passes", "failures"}));
      ARK_TRY(ReadCadence(*table, *rules_.mutable_health()));
      ARK_ASSIGN(health_port_, NumberOr(*table, "port", 65535, 0));
    }
    if (const Node* node = top.get("probing")) {
      ARK_ASSIGN(
          const toml::table* table,
          Table(*node, "[probing]", {"interval", "timeout", "passes", "failures", "patience"}));
      ARK_TRY(ReadCadence(*table, *rules_.mutable_probing()));
      ARK_ASSIGN(const auto patience, MillisecondsOr(*table, "patience", rules_.patience_ms()));
      rules_.set_patience_ms(patience);
    }
    return {};
  }

  Status ReadLinks(const Node& node, Backend& backend) const {
    const auto add = [&](std::string_view name, const Node& port) -> Status {
      ARK_ASSIGN(const std::uint32_t number, Number(port, kSwitchPortMax, "port of a switch"));
      Link& link = *backend.add_links();
      link.set_switch_name(std::string(Trim(name)));
      link.set_port(number);
      return {};
    };
    if (!node.is_table()) return add("", node);
    for (const auto& [name, port] : *node.as_table()) ARK_TRY(add(name.str(), port));
    return {};
  }

  Status ReadBackend(const Node& node, Backend& backend) const {
    ARK_ASSIGN(const toml::table* table,
               Table(node, "a backend",
                     {"name", "address", "mac", "switch-port", "api", "check", "switch"}));
    backend.set_line(LineOf(node));
    ARK_ASSIGN(*backend.mutable_switch_name(), TextOr(*table, "switch", ""));
    std::string name = backend.switch_name();
    if (const Node* api = table->get("api")) {
      ARK_ASSIGN(name, Parsed(*api, ParseEndpoint));
      backend.set_api(name);
      backend.set_check(name);
    }
    if (const Node* given = table->get("address")) {
      ARK_ASSIGN(const std::uint32_t address, Parsed(*given, ParseIpv4));
      backend.set_address(address);
      if (backend.switch_name().empty()) name = FormatIpv4(address);
      if (health_port_ != 0) {
        backend.set_check(fmt::format("{}:{}", FormatIpv4(address), health_port_));
      }
    }
    if (const Node* check = table->get("check")) {
      ARK_ASSIGN(*backend.mutable_check(), Parsed(*check, ParseEndpoint));
    }
    if (const Node* given = table->get("mac")) {
      ARK_ASSIGN(const std::uint64_t mac, Parsed(*given, ParseMac));
      backend.set_mac(mac);
    }
    if (const Node* port = table->get("switch-port")) ARK_TRY(ReadLinks(*port, backend));
    ARK_ASSIGN(*backend.mutable_name(), TextOr(*table, "name", name));
    return {};
  }

  Status ReadAccounts(const Node* node) {
    if (node == nullptr) return {};
    ARK_ASSIGN(const toml::table* table, Table(*node, "[accounts]"));
    for (const auto& [name, tenants] : *table) {
      Account& account = *rules_.add_accounts();
      account.set_line(LineOf(tenants));
      account.set_name(std::string(Trim(name.str())));
      ARK_TRY(EachNumber(&tenants, kAny, "tenant", [&](std::uint32_t tenant, std::uint32_t) {
        account.add_tenants(tenant);
      }));
    }
    return {};
  }

  Result<Rule> ReadGuest(const Node& node) const {
    ARK_ASSIGN(const toml::table* table, Table(node, "a guest", {"tenant", "address"}));
    ARK_ASSIGN(const Node* address, Required(*table, "address"));
    ARK_ASSIGN(const Node* tenant, Required(*table, "tenant"));
    ARK_ASSIGN(Rule rule, Parsed(*address, ParseGuest));
    ARK_ASSIGN(const std::uint32_t number, Number(*tenant, kAny, "tenant"));
    rule.set_tenant(number);
    return rule;
  }

  Status ReadGuests(const Node* node) {
    if (node == nullptr) return {};
    ARK_ASSIGN(const toml::table* table, Table(*node, "[guests]"));
    for (const auto& [name, guest] : *table) {
      ARK_ASSIGN(guests_[std::string(Trim(name.str()))], ReadGuest(guest));
    }
    return {};
  }

  Result<Rule> FindGuest(const Node& node) const {
    if (node.is_table()) return ReadGuest(node);
    ARK_ASSIGN(const std::string name, Text(node));
    if (const auto found = guests_.find(name); found != guests_.end()) return found->second;
    std::vector<std::string> names;
    for (const auto& guest : guests_) names.push_back(guest.first);
    return At(node,
              fmt::format("[guests] has no {}; {}", Quote(name),
                          names.empty() ? R"(add it, or write { tenant = 7, address = "10.0.0.5" })"
                                        : "the nearest is " + Quote(Nearest(name, names))));
  }

  Result<Rule> ReadFlow(const Node& node) const {
    if (!node.is_table()) return Parsed(node, ParseFlow);
    ARK_ASSIGN(const toml::table* table, Table(node, "a flow", {"tenant", "tcp"}));
    ARK_ASSIGN(const Node* tcp, Required(*table, "tcp"));
    ARK_ASSIGN(const Node* tenant, Required(*table, "tenant"));
    ARK_ASSIGN(Rule rule, Parsed(*tcp, ParseFlow));
    ARK_ASSIGN(const std::uint32_t number, Number(*tenant, kAny, "tenant"));
    rule.set_tenant(number);
    return rule;
  }

  Result<Rule> ReadRule(Rule::Kind kind, const Node& node) const {
    if (kind == Rule::GUEST) return FindGuest(node);
    if (kind == Rule::FLOW) return ReadFlow(node);
    if (kind != Rule::ACCOUNT) {
      return Parsed(node, [kind](std::string_view text) { return ParsePair(kind, text); });
    }
    Rule rule;
    rule.set_kind(kind);
    ARK_ASSIGN(*rule.mutable_name(), Text(node));
    return rule;
  }

  Status ReadSelection(const toml::table& table, Stage& stage) {
    for (const auto& listed :
         {std::pair("flows", Rule::FLOW), std::pair("guests", Rule::GUEST),
          std::pair("accounts", Rule::ACCOUNT), std::pair("headers", Rule::HEADER),
          std::pair("cookies", Rule::COOKIE)}) {
      ARK_TRY(Each(table.get(listed.first), [&](const Node& node) -> Status {
        ARK_ASSIGN(Rule rule, ReadRule(listed.second, node));
        rule.set_line(LineOf(node));
        *stage.add_rules() = std::move(rule);
        return {};
      }));
    }
    const auto adder = [&stage](Rule::Kind kind) {
      return [&stage, kind](std::uint32_t number, std::uint32_t line) {
        Rule& rule = *stage.add_rules();
        rule.set_line(line);
        rule.set_kind(kind);
        rule.set_tenant(number);
      };
    };
    ARK_TRY(EachNumber(table.get("tenants"), kAny, "tenant", adder(Rule::TENANT)));
    return EachNumber(table.get("shards"), kTenantShards - 1, "shard", adder(Rule::SHARD));
  }

  Status ReadStage(const Node& node) {
    ARK_ASSIGN(const toml::table* table,
               Table(node, "[[stage]]",
                     {"name", "flows", "guests", "tenants", "accounts", "shards", "headers",
                      "cookies", "percent", "everyone", "hold"}));
    Stage& stage = *rules_.add_stages();
    stage.set_line(LineOf(node));
    ARK_ASSIGN(*stage.mutable_name(), TextOr(*table, "name", std::to_string(rules_.stages_size())));
    ARK_TRY(ReadSelection(*table, stage));
    if (const Node* percent = table->get("percent")) {
      ARK_ASSIGN(const std::uint32_t points, Parsed(*percent, ParsePercent));
      stage.set_basis_points(points);
    }
    if (const Node* everyone = table->get("everyone")) {
      if (!everyone->is_boolean()) return At(*everyone, "give true or false, without quotes");
      stage.set_everyone(everyone->as_boolean()->get());
    }
    if (table->contains("hold")) {
      ARK_ASSIGN(const std::uint64_t hold, MillisecondsOr(*table, "hold", 0));
      stage.set_hold_ms(hold);
    }
    return {};
  }

  // Unlike Text(), as it is: spaces and line ends are part of what a server is sent.
  Result<std::string> Verbatim(const toml::table& table, std::string_view key) const {
    const Node* node = table.get(key);
    if (node == nullptr) return std::string();
    if (node->is_string()) return node->as_string()->get();
    return Text(*node);
  }

  Status ReadProbe(const Node& node) {
    ARK_ASSIGN(const toml::table* table,
               Table(node, "[[probe]]", {"tcp", "http", "program", "send", "expect"}));
    if (std::ranges::count_if(std::array{"tcp", "http", "program"},
                              [&](const char* key) { return table->contains(key); }) != 1) {
      return At(node, "a probe has exactly one of 'tcp', 'http' and 'program'");
    }
    Probe& probe = *rules_.add_probes();
    probe.set_line(LineOf(node));
    ARK_ASSIGN(*probe.mutable_send(), Verbatim(*table, "send"));
    ARK_ASSIGN(*probe.mutable_expect(), Verbatim(*table, "expect"));
    if (const Node* tcp = table->get("tcp")) {
      ARK_ASSIGN(*probe.mutable_address(), Parsed(*tcp, ParseEndpoint));
    }
    if (const Node* http = table->get("http")) {
      const auto parse = [&probe](std::string_view url) -> Result<std::string> {
        if (!TakePrefix(url, "http://")) {
          return Error(ErrorCode::kInvalid,
                       Quote(url) + " does not start with http://; for TLS, use a program");
        }
        const std::string host(TakeWhile(url, [](char c) { return c != '/'; }));
        probe.set_http_path(url.empty() ? "/" : std::string(url));
        const bool bare = host.ends_with(']') || host.find(':') == std::string::npos;
        return ParseEndpoint(bare ? host + ":80" : host);
      };
      ARK_ASSIGN(*probe.mutable_address(), Parsed(*http, parse));
    }
    return Each(table->get("program"), [&](const Node& word) -> Status {
      ARK_ASSIGN(*probe.add_program(), Text(word));
      return {};
    });
  }

  const std::string& path_;
  Rules rules_;
  std::map<std::string, Rule> guests_;
  std::uint32_t health_port_ = 0;
  std::uint64_t numbers_ = 0;  // A few bytes of ranges could otherwise fill the memory.
};

}  // namespace

Result<Rules> ParseRules(std::string_view text, const std::string& path) {
  ARK_ASSIGN(const toml::table document, ParseToml(text, path));
  ARK_ASSIGN(Rules rules, Reader(path).Read(document));
  ARK_TRY(CheckRules(rules));
  return rules;
}

Result<Rules> ReadRules(const std::string& path) {
  ARK_ASSIGN(const std::string text, ReadTextFile(path, kFileBytesMax, "rules file"));
  return ParseRules(text, path);
}

}  // namespace ark::gray
