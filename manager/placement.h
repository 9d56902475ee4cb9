#pragma once

#include <cstdint>
#include <vector>

#include "proto/cluster_map.h"

namespace ark {

// A server that may hold a pool's groups.
struct Candidate {
  ServerId server{};
  std::uint32_t domain = 0;  // A group has at most one replica in each.
  std::uint64_t weight = 1;  // Not zero.
  friend bool operator==(const Candidate&, const Candidate&) = default;
};

std::size_t CountDomains(const std::vector<Candidate>& candidates);

// Sets the groups' targets, so that each server's number of replicas is within about one of its
// share by weight, and likewise its primaries. With too few domains, targets are short. It moves
// no more than it must, and changes nothing when called again.
void Place(Pool& pool, const std::vector<Candidate>& candidates);

}  // namespace ark
