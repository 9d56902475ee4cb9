#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>

#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

// The rules of the stages so far, indexed. It points into the Rules, which outlive it.
class Selection {
 public:
  explicit Selection(const Rules& rules);

  void Add(const Rule& rule);
  // A rule that selects all that `rule` does, other than itself.
  const Rule* Covering(const Rule& rule) const;
  // Nothing if [accounts] does not list it.
  const Account* FindAccount(const std::string& name) const;

 private:
  using End = std::pair<std::uint32_t, std::uint32_t>;  // An address, with a port or a length.

  const Rule* OfTenant(std::uint32_t tenant, const Rule& except) const;
  const Rule* OfNetwork(std::uint32_t tenant, End network, const Rule& except) const;

  std::map<std::string, const Account*> accounts_;
  // Each holds the first rule for its key.
  std::map<std::uint32_t, const Rule*> shards_;
  std::map<std::uint32_t, const Rule*> tenants_;
  std::map<std::pair<std::uint32_t, End>, const Rule*> networks_;
  std::map<std::tuple<std::uint32_t, End, End>, const Rule*> flows_;
  std::map<std::tuple<Rule::Kind, std::string, std::string>, const Rule*> calls_;
};

}  // namespace ark::gray
