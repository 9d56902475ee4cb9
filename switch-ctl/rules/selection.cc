#include "switch-ctl/rules/selection.h"

#include <algorithm>

#include "switch-ctl/rules/notation.h"
#include "switch-ctl/runtime/tables.h"

namespace ark::gray {
namespace {

// The same for both directions of a connection.
auto FlowKey(const Rule& rule) {
  const std::pair from(rule.source(), rule.source_port());
  const std::pair to(rule.destination(), rule.destination_port());
  return std::tuple(rule.tenant(), std::min(from, to), std::max(from, to));
}

auto CallKey(const Rule& rule) { return std::tuple(rule.kind(), rule.name(), rule.value()); }

template <typename Map>
const Rule* Find(const Map& rules, const typename Map::key_type& key, const Rule& except) {
  const auto found = rules.find(key);
  return found == rules.end() || found->second == &except ? nullptr : found->second;
}

}  // namespace

Selection::Selection(const Rules& rules) {
  for (const Account& account : rules.accounts()) accounts_.emplace(account.name(), &account);
}

const Account* Selection::FindAccount(const std::string& name) const {
  const auto found = accounts_.find(name);
  return found == accounts_.end() ? nullptr : found->second;
}

void Selection::Add(const Rule& rule) {
  if (rule.kind() == Rule::SHARD) {
    shards_.emplace(rule.tenant(), &rule);
  } else if (rule.kind() == Rule::TENANT) {
    tenants_.emplace(rule.tenant(), &rule);
  } else if (rule.kind() == Rule::GUEST) {
    networks_.emplace(std::pair(rule.tenant(), End(rule.source(), rule.prefix_length())), &rule);
  } else if (rule.kind() == Rule::FLOW) {
    flows_.emplace(FlowKey(rule), &rule);
  } else if (calls_.emplace(CallKey(rule), &rule).second && rule.kind() == Rule::ACCOUNT) {
    const Account* account = FindAccount(rule.name());
    if (account == nullptr) return;
    for (const std::uint32_t tenant : account->tenants()) tenants_.emplace(tenant, &rule);
  }
}

const Rule* Selection::OfTenant(std::uint32_t tenant, const Rule& except) const {
  if (const Rule* rule = Find(tenants_, tenant, except)) return rule;
  return Find(shards_, tenant % kTenantShards, except);
}

const Rule* Selection::OfNetwork(std::uint32_t tenant, End network, const Rule& except) const {
  for (std::uint32_t length = network.second + 1; length-- > 0;) {
    const End wider(network.first & PrefixMask(length), length);
    if (const Rule* rule = Find(networks_, {tenant, wider}, except)) return rule;
  }
  return nullptr;
}

const Rule* Selection::Covering(const Rule& rule) const {
  const std::uint32_t tenant = rule.tenant();
  const Rule* found = nullptr;
  switch (rule.kind()) {
    case Rule::SHARD:
      return Find(shards_, tenant, rule);
    case Rule::FLOW:
      found = Find(flows_, FlowKey(rule), rule);
      if (found == nullptr) found = OfNetwork(tenant, {rule.source(), 32}, rule);
      if (found == nullptr && tenant != 0)
        found = OfNetwork(tenant, {rule.destination(), 32}, rule);
      break;
    case Rule::GUEST:
      found = OfNetwork(tenant, {rule.source(), rule.prefix_length()}, rule);
      break;
    case Rule::TENANT:
      break;
    default:
      return Find(calls_, CallKey(rule), rule);
  }
  return found != nullptr ? found : OfTenant(tenant, rule);
}

}  // namespace ark::gray
