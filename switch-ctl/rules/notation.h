#pragma once

// Addresses, flows and rules as people write them. Every failure is kInvalid, and quotes the text.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

inline constexpr std::uint32_t kBasisPointsAll = 10'000;

// Decimal, or hexadecimal after "0x".
Result<std::uint32_t> ParseNumber(std::string_view text, std::uint32_t most, std::string_view what);
Result<std::uint32_t> ParseIpv4(std::string_view text);
// With ':' or '-' between the bytes, or as 0200.0000.0001.
Result<std::uint64_t> ParseMac(std::string_view text);
// A numeric HOST:PORT, in its one canonical spelling.
Result<std::string> ParseEndpoint(std::string_view text);
// "10", "0.5" or "10%", as basis points.
Result<std::uint32_t> ParsePercent(std::string_view text);

// These leave the tenant and the line to the caller.
// "10.0.0.5", or "10.0.0.0/24".
Result<Rule> ParseGuest(std::string_view text);
// "10.0.0.5:40000 -> 10.0.0.9:80".
Result<Rule> ParseFlow(std::string_view text);
// "NAME: VALUE" or "NAME=VALUE", for a HEADER or a COOKIE.
Result<Rule> ParsePair(Rule::Kind kind, std::string_view text);

// "10.0.9.0/24 port 3 mac 02:00:00:00:09:01", or "default port ...".
Result<Route> ParseRoute(std::string_view text);

std::uint32_t PrefixMask(std::uint32_t length);
std::string FormatIpv4(std::uint32_t address);
std::string FormatPercent(std::uint32_t basis_points);
// "tenant 7", or "guest 10.0.0.5 of tenant 7".
std::string Describe(const Rule& rule);
// What the stage adds: "2 guests, account acme and 10%".
std::string Describe(const Stage& stage);

}  // namespace ark::gray
