#include "proto/survey.h"

#include "base/codec.h"

namespace ark {

std::string EncodeSurvey(const SurveyReply& reply) {
  Encoder out;
  out.Put(reply.end_shard, static_cast<std::uint32_t>(reply.covered.size()));
  for (const auto& [group, epoch] : reply.covered) out.Put(group, epoch);
  for (const ShardInfo& shard : reply.shards) out.Put(shard);
  return out.Take();
}

Result<SurveyReply> DecodeSurvey(Bytes bytes) {
  Decoder in(bytes);
  SurveyReply reply{in.Get<std::uint64_t>()};
  for (auto left = in.Get<std::uint32_t>(); left > 0 && in.ok(); --left) {
    reply.covered.push_back({in.Get<std::uint32_t>(), in.Get<GroupEpoch>()});
  }
  while (in.ok() && in.remaining() > 0) reply.shards.push_back(in.Get<ShardInfo>());
  if (!in.ok()) return Error(ErrorCode::kInvalid, "a list of shards is malformed");
  return reply;
}

}  // namespace ark
