#pragma once

#include "client/chunk/cluster_client.h"
#include "proto/survey.h"

namespace ark {

// Puts a kFence or kListShards to every primary of the volume's pool, until one round is answered
// for all groups in their current epochs. The shards come back in order, and `end_shard` has moved
// past `first_shard` unless the request was empty.
Task<Result<SurveyReply>> SurveyVolume(ClusterClient& client, FrameHeader header,
                                       SurveyRequest request, Duration limit);

}  // namespace ark
