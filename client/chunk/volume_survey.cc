#include "client/chunk/volume_survey.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "client/chunk/retry.h"

namespace ark {
namespace {

// `pool` is a copy, since the map may change meanwhile.
Task<Result<SurveyReply>> AskEveryPrimary(ClusterClient& client, Pool pool, FrameHeader header,
                                          SurveyRequest request) {
  std::map<ServerId, Task<Result<Frame>>> calls;
  for (const Group& group : pool.groups) {
    const ServerId primary = group.in_sync.empty() ? ServerId() : group.in_sync.front();
    if (!calls.contains(primary)) calls[primary] = client.Call(primary, header, BytesOf(request));
  }

  SurveyReply all{.end_shard = request.end_shard};
  std::vector<ServerId> answered_by(pool.groups.size());
  for (const auto& [server, call] : calls) {
    ARK_CO_ASSIGN(const Frame frame, co_await call);
    ARK_CO_ASSIGN(const SurveyReply reply, DecodeSurvey(frame.meta.bytes()));
    all.end_shard = std::min(all.end_shard, reply.end_shard);
    for (const auto& [group, epoch] : reply.covered) {
      if (group < pool.groups.size() && pool.groups[group].epoch == epoch) {
        answered_by[group] = server;
      }
    }
    for (const ShardInfo& shard : reply.shards) {
      if (answered_by[pool.GroupOf(shard.key)] == server) all.shards.push_back(shard);
    }
  }
  if (const auto missing = std::ranges::count(answered_by, ServerId()); missing > 0) {
    co_return Error(
        ErrorCode::kUnavailable,
        fmt::format("{} of {} placement groups are not serving", missing, pool.groups.size()));
  }
  if (all.end_shard <= request.first_shard && request.first_shard < request.end_shard) {
    co_return Error(ErrorCode::kInvalid, "a server's list of shards does not advance");
  }
  std::erase_if(all.shards, [&](const ShardInfo& shard) {
    return shard.key.index < request.first_shard || shard.key.index >= all.end_shard;
  });
  std::ranges::sort(all.shards, {}, &ShardInfo::key);
  co_return all;
}

}  // namespace

Task<Result<SurveyReply>> SurveyVolume(ClusterClient& client, FrameHeader header,
                                       SurveyRequest request, Duration limit) {
  Retry retry(client, limit);
  for (;;) {
    const Pool* pool = client.map().FindPool(PoolOf(header.volume));
    if (pool == nullptr) co_return Error(ErrorCode::kNotFound, "the volume's pool does not exist");
    Task<Result<SurveyReply>> round = AskEveryPrimary(client, *pool, header, request);
    Result<SurveyReply> reply = co_await round;
    if (reply) co_return reply;
    ARK_CO_TRY(co_await retry.After(reply.error()));
  }
}

}  // namespace ark
