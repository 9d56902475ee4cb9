#include "proto/history/policy.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

constexpr Duration kHour = std::chrono::hours(1);
constexpr Duration kSpanMax = 50 * 366 * 24 * kHour;
constexpr std::uint32_t kCountMax = 10000;
constexpr std::size_t kTiersMax = 8;

Error Invalid(std::string message) { return {ErrorCode::kInvalid, std::move(message)}; }

Result<Duration> ParseSpan(std::string_view text) {
  ARK_ASSIGN(const Duration span, ParseDuration(text));
  if (span < 1s || span > kSpanMax) {
    return Invalid(Quote(text) + " is not between a second and 50 years");
  }
  return span;
}

Result<Duration> ParseInterval(std::string_view name) {
  if (name == "hourly") return kHour;
  if (name == "daily") return 24 * kHour;
  if (name == "weekly") return 7 * 24 * kHour;
  if (name.empty() || !IsDigit(name.front())) return Invalid(Quote(name) + " is not a tier");
  return ParseSpan(name);
}

Status AddTier(RetentionPolicy& policy, std::string_view name, std::string_view count) {
  RetentionTier tier{.name = std::string(name)};
  ARK_ASSIGN(tier.interval, ParseInterval(name));
  const auto [end, failure] = std::from_chars(count.begin(), count.end(), tier.count);
  if (failure != std::errc() || end != count.end() || tier.count == 0 || tier.count > kCountMax ||
      tier.interval > kSpanMax / tier.count) {
    return Invalid(fmt::format("the count {} is not from 1 to {}, or spans over 50 years",
                               Quote(count), kCountMax));
  }
  const auto place =
      std::ranges::lower_bound(policy.tiers, tier.interval, {}, &RetentionTier::interval);
  if (place != policy.tiers.end() && place->interval == tier.interval) {
    return Invalid(fmt::format("the tiers {} and {} have the same interval", place->name, name));
  }
  if (policy.tiers.size() == kTiersMax)
    return Invalid(fmt::format("it has over {} tiers", kTiersMax));
  policy.tiers.insert(place, std::move(tier));
  return {};
}

Result<RetentionPolicy> ParseTerms(std::string_view text) {
  RetentionPolicy policy;
  std::set<std::string_view> seen;
  do {
    std::string_view term = TakeWhile(text, [](char c) { return c != ','; });
    const std::string_view name = Trim(TakeWhile(term, [](char c) { return c != '='; }));
    if (!TakePrefix(term, "=")) return Invalid(Quote(name) + " has no '='");
    if (!seen.insert(name).second) return Invalid(Quote(name) + " is given twice");
    if (name == "continuous") {
      ARK_ASSIGN(policy.continuous, ParseSpan(Trim(term)));
    } else if (name == "lock") {
      ARK_ASSIGN(policy.lock, ParseSpan(Trim(term)));
    } else {
      ARK_TRY(AddTier(policy, name, Trim(term)));
    }
  } while (TakePrefix(text, ","));
  if (policy.continuous == Duration{}) return Invalid("it needs continuous=DURATION");
  return policy;
}

}  // namespace

Result<RetentionPolicy> ParsePolicy(std::string_view text) {
  auto policy = ParseTerms(text.empty() ? kDefaultPolicy : text);
  if (policy) return policy;
  return Invalid(
      fmt::format("bad retention policy {}: {}. Write one like {} or continuous=5m,1m=30",
                  Quote(text), policy.error().message(), kDefaultPolicy));
}

std::string FormatPolicy(const RetentionPolicy& policy) {
  std::string text = "continuous=" + FormatDuration(policy.continuous);
  for (const RetentionTier& tier : policy.tiers) {
    text += fmt::format(",{}={}", tier.name, tier.count);
  }
  if (policy.lock > Duration{}) text += ",lock=" + FormatDuration(policy.lock);
  return text;
}

}  // namespace ark
