#pragma once

// kFence and kListShards concern a whole volume, so a client puts them to every primary of its
// pool. Each answers for the groups that it serves, and the client needs all groups covered.

#include <cstdint>
#include <string>
#include <vector>

#include "proto/wire.h"

namespace ark {

inline constexpr std::uint32_t kSurveyShardsMax = 4096;

// The meta of both requests. A fence asks for no shards.
struct SurveyRequest {
  std::uint64_t first_shard = 0;
  std::uint64_t end_shard = 0;
  Stamp lowest{};                // Shards with lower stamps are left out.
  std::uint32_t scan_limit = 0;  // How many shards the server should look at, at most.
  std::uint32_t reserved_zero = 0;
};
static_assert(sizeof(SurveyRequest) == 40);

struct SurveyReply {
  struct Covered {
    std::uint32_t group = 0;
    GroupEpoch epoch{};
  };
  std::uint64_t end_shard = 0;  // The answer is complete below this.
  std::vector<Covered> covered{};
  std::vector<ShardInfo> shards{};
};

std::string EncodeSurvey(const SurveyReply& reply);
Result<SurveyReply> DecodeSurvey(Bytes bytes);

}  // namespace ark
