#include "switch-ctl/rules/notation.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <vector>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "switch-ctl/runtime/tables.h"

namespace ark::gray {
namespace {

constexpr std::array kKindNames{"tenant", "guest", "flow", "shard", "account", "header", "cookie"};

Error NotA(std::string_view text, std::string_view what) {
  return {ErrorCode::kInvalid, fmt::format("{} is not {}", Quote(text), what)};
}

template <typename Number>
bool ReadWhole(std::string_view text, Number& number, int base) {
  const auto parsed = std::from_chars(text.begin(), text.end(), number, base);
  return parsed.ec == std::errc() && parsed.ptr == text.end();
}

// inet_pton() alone would stop at a zero byte.
bool ReadAddress(int family, std::string_view text, void* into) {
  return text.find('\0') == std::string_view::npos &&
         inet_pton(family, std::string(text).c_str(), into) == 1;
}

Result<std::pair<std::uint32_t, std::uint32_t>> ParseEnd(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return NotA(text, "an IPv4 address with a port");
  ARK_ASSIGN(const std::uint32_t address, ParseIpv4(text.substr(0, colon)));
  ARK_ASSIGN(const std::uint32_t port, ParseNumber(text.substr(colon + 1), 65535, "port"));
  return std::pair(address, port);
}

}  // namespace

Result<std::uint32_t> ParseNumber(std::string_view text, std::uint32_t most,
                                  std::string_view what) {
  std::string_view digits = Trim(text);
  const int base = TakePrefix(digits, "0x") ? 16 : 10;
  std::uint32_t number = 0;
  if (ReadWhole(digits, number, base) && number <= most) return number;
  return NotA(text, fmt::format("a {}: give a whole number up to {}", what, most));
}

Result<std::uint32_t> ParseIpv4(std::string_view text) {
  in_addr address{};
  if (ReadAddress(AF_INET, Trim(text), &address)) return ntohl(address.s_addr);
  return NotA(text, "an IPv4 address, such as 192.0.2.10");
}

Result<std::uint64_t> ParseMac(std::string_view text) {
  const std::string_view spelt = Trim(text);
  const std::size_t stride = spelt.size() == 14 ? 5 : 3;
  std::string digits;
  bool separated = true;
  for (std::size_t i = 0; i < spelt.size(); ++i) {
    if (i % stride != stride - 1) {
      digits += spelt[i];
    } else if (stride == 5 ? spelt[i] != '.' : spelt[i] != ':' && spelt[i] != '-') {
      separated = false;
    }
  }
  std::uint64_t mac = 0;
  if (separated && spelt.size() <= 17 && digits.size() == 12 && ReadWhole(digits, mac, 16)) {
    return mac;
  }
  return NotA(text, "a MAC address, such as 02:00:00:00:01:0b");
}

Result<std::string> ParseEndpoint(std::string_view text) {
  const std::string_view spelt = Trim(text);
  const std::size_t colon = spelt.rfind(':');
  const std::string_view host = spelt.substr(0, colon);
  const bool six = host.starts_with('[') && host.ends_with(']');
  const int family = six ? AF_INET6 : AF_INET;
  in6_addr address{};
  std::uint16_t port = 0;
  if (colon == std::string_view::npos || !ReadWhole(spelt.substr(colon + 1), port, 10) ||
      port == 0 || !ReadAddress(family, six ? host.substr(1, host.size() - 2) : host, &address)) {
    return NotA(text, "a numeric HOST:PORT, such as 10.0.0.1:7400 or [fd00::1]:7400");
  }
  std::array<char, INET6_ADDRSTRLEN> canonical{};
  inet_ntop(family, &address, canonical.data(), canonical.size());
  return fmt::format("{}{}{}:{}", six ? "[" : "", canonical.data(), six ? "]" : "", port);
}

Result<std::uint32_t> ParsePercent(std::string_view text) {
  std::string_view digits = Trim(text);
  if (digits.ends_with('%')) digits = Trim(digits.substr(0, digits.size() - 1));
  double percent = 0;
  const auto parsed = std::from_chars(digits.begin(), digits.end(), percent);
  const double points = std::round(percent * 100);
  if (parsed.ec == std::errc() && parsed.ptr == digits.end() && points >= 1 &&
      points <= kBasisPointsAll && std::abs(points - percent * 100) < 1e-6) {
    return static_cast<std::uint32_t>(points);
  }
  return NotA(text, "a percentage from 0.01 to 100, with a point and at most two decimals");
}

Result<Rule> ParseGuest(std::string_view text) {
  const std::size_t slash = text.find('/');
  ARK_ASSIGN(const std::uint32_t address, ParseIpv4(text.substr(0, slash)));
  std::uint32_t length = 32;
  if (slash != std::string_view::npos) {
    ARK_ASSIGN(length, ParseNumber(text.substr(slash + 1), 32, "prefix length"));
  }
  if ((address & ~PrefixMask(length)) != 0) {
    return NotA(text,
                fmt::format("a network: write {}/{}, or {} for the one host",
                            FormatIpv4(address & PrefixMask(length)), length, FormatIpv4(address)));
  }
  Rule rule;
  rule.set_kind(Rule::GUEST);
  rule.set_source(address);
  rule.set_prefix_length(length);
  return rule;
}

Result<Rule> ParseFlow(std::string_view text) {
  // tcpdump prints a bare '>'.
  const std::size_t arrow = text.find('>');
  if (arrow == std::string_view::npos) {
    return NotA(text, "a flow, such as '10.0.0.5:40000 -> 10.0.0.9:80'");
  }
  std::string_view before = text.substr(0, arrow);
  if (before.ends_with('-')) before.remove_suffix(1);
  ARK_ASSIGN(const auto from, ParseEnd(before));
  ARK_ASSIGN(const auto to, ParseEnd(text.substr(arrow + 1)));
  Rule rule;
  rule.set_kind(Rule::FLOW);
  rule.set_source(from.first);
  rule.set_source_port(from.second);
  rule.set_destination(to.first);
  rule.set_destination_port(to.second);
  return rule;
}

Result<Rule> ParsePair(Rule::Kind kind, std::string_view text) {
  const std::size_t split = text.find_first_of(":=");
  if (split == std::string_view::npos) return NotA(text, "'NAME: VALUE' or 'NAME=VALUE'");
  const std::string_view name = Trim(text.substr(0, split));
  Rule rule;
  rule.set_kind(kind);
  rule.set_name(kind == Rule::HEADER ? Lowercase(name) : std::string(name));
  rule.set_value(std::string(Trim(text.substr(split + 1))));
  return rule;
}

Result<Route> ParseRoute(std::string_view text) {
  std::vector<std::string_view> words;
  for (std::string_view rest = Trim(text); !rest.empty(); TakeWhile(rest, IsSpace)) {
    words.push_back(TakeWhile(rest, [](char c) { return !IsSpace(c); }));
  }
  if (words.size() != 5 || words[1] != "port" || words[3] != "mac") {
    return NotA(text, "a route, such as '10.0.9.0/24 port 3 mac 02:00:00:00:09:01'");
  }
  ARK_ASSIGN(const Rule prefix, ParseGuest(words[0] == "default" ? "0.0.0.0/0" : words[0]));
  ARK_ASSIGN(const std::uint32_t port, ParseNumber(words[2], kSwitchPortMax, "port of a switch"));
  ARK_ASSIGN(const std::uint64_t mac, ParseMac(words[4]));
  Route route;
  route.set_address(prefix.source());
  route.set_prefix_length(prefix.prefix_length());
  route.set_port(port);
  route.set_mac(mac);
  return route;
}

std::uint32_t PrefixMask(std::uint32_t length) {
  return length == 0 ? 0 : ~std::uint32_t{0} << (32 - std::min(length, 32U));
}

std::string FormatIpv4(std::uint32_t address) {
  return fmt::format("{}.{}.{}.{}", address >> 24, address >> 16 & 255, address >> 8 & 255,
                     address & 255);
}

std::string FormatPercent(std::uint32_t basis_points) {
  return fmt::format("{}%", basis_points / 100.0);
}

std::string Describe(const Rule& rule) {
  switch (rule.kind()) {
    case Rule::GUEST:
      if (rule.prefix_length() == 32) {
        return fmt::format("guest {} of tenant {}", FormatIpv4(rule.source()), rule.tenant());
      }
      return fmt::format("network {}/{} of tenant {}", FormatIpv4(rule.source()),
                         rule.prefix_length(), rule.tenant());
    case Rule::FLOW:
      return fmt::format("flow {}:{} -> {}:{} of tenant {}", FormatIpv4(rule.source()),
                         rule.source_port(), FormatIpv4(rule.destination()),
                         rule.destination_port(), rule.tenant());
    case Rule::ACCOUNT:
      return "account " + Quote(rule.name());
    case Rule::HEADER:
      return "header " + Quote(rule.name() + ": " + rule.value());
    case Rule::COOKIE:
      return "cookie " + Quote(rule.name() + "=" + rule.value());
    case Rule::SHARD:
      return fmt::format("shard {}", rule.tenant());
    default:
      return fmt::format("tenant {}", rule.tenant());
  }
}

std::string Describe(const Stage& stage) {
  if (stage.everyone()) return "everyone";
  std::map<Rule::Kind, std::pair<std::size_t, const Rule*>> kinds;
  for (const Rule& rule : stage.rules()) kinds[rule.kind()] = {kinds[rule.kind()].first + 1, &rule};
  std::vector<std::string> parts;
  for (const auto& [kind, found] : kinds) {
    parts.push_back(found.first == 1 ? Describe(*found.second)
                                     : fmt::format("{} {}s", found.first, kKindNames.at(kind)));
  }
  if (stage.basis_points() != 0) parts.push_back(FormatPercent(stage.basis_points()));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace ark::gray
