#include "chunk-server/replication/replica.h"

#include "base/crc32c.h"
#include "proto/read_lease.h"

namespace ark {
namespace {

Error Superseded() { return {ErrorCode::kStale, "the placement group has a newer term"}; }

bool IsInShard(BlockRange range, std::uint32_t count_max) {
  return range.count <= count_max && range.first <= kShardBlocksMax - range.count;
}

Result<Frame> Acknowledge(const Status& status) {
  if (!status) return status.error();
  return Frame();
}

}  // namespace

Task<Result<Frame>> Replica::Serve(Frame request) {
  const FrameHeader& header = request.header;
  const GroupKey group{PoolOf(header.volume), header.length};
  Task<Result<Frame>> work;
  if (header.op == Op::kPeer) {
    work = Greet(header, group);
  } else {
    const auto known = allegiances_.find(group);
    if (known == allegiances_.end() || known->second.epoch != header.group_epoch ||
        known->second.attempt != header.sequence) {
      co_return Superseded();
    }
    ARK_CO_TRY(context_.CheckEpoch(group, header.group_epoch));
    if (context_.local.failure()) co_return Error(ErrorCode::kUnavailable, "the device has failed");
    work = Dispatch(request, group);
  }
  Result<Frame> reply = co_await work;
  if (reply) reply->header.offset = context_.local.free_bytes();
  co_return reply;
}

bool Replica::IsSettled(GroupKey key, GroupEpoch epoch) const {
  const auto known = allegiances_.find(key);
  return known != allegiances_.end() && known->second.epoch == epoch && known->second.settled;
}

Task<Result<Frame>> Replica::Greet(FrameHeader header, GroupKey group) {
  const auto current = [&] { return context_.CheckEpoch(group, header.group_epoch); };
  ARK_CO_TRY(co_await context_.AwaitReady(current));
  const Group& members = *context_.state->map->FindGroup(group);
  if (!members.HasMember(context_.self.server) || members.in_sync.empty() ||
      members.in_sync.front() == context_.self.server) {
    co_return Error(ErrorCode::kInvalid, "this server is not a replica of the group");
  }
  Allegiance& allegiance = allegiances_[group];
  if (allegiance.epoch == header.group_epoch && allegiance.attempt >= header.sequence) {
    co_return Superseded();
  }
  allegiance = {header.group_epoch, header.sequence};
  co_await context_.promises.Outlast(*context_.state->map, group);
  // The versions that the primary is about to see must not be lost afterwards.
  co_return Acknowledge(co_await context_.local.Drain());
}

Task<Result<Frame>> Replica::Dispatch(Frame& request, GroupKey group) {
  const ShardKey key{request.header.volume, request.header.offset};
  const Pool& pool = *context_.state->map->FindPool(group.pool);
  const Op op = request.header.op;
  if (op == Op::kActivate) allegiances_[group].settled = true;
  if (op == Op::kConfirm && (request.header.flags & kFlagLease) != 0) {
    context_.promises.Grant(*context_.state->map, group);
  }
  // A primary confirms before it refuses a write for want of space, which the status must show.
  if (op == Op::kConfirm && context_.local.free_bytes() < kFrameDataBytesMax) context_.on_news();
  if (op == Op::kActivate || op == Op::kConfirm) co_return Frame();
  if (op == Op::kListGroup) {
    const std::vector<ShardInfo> page = context_.local.index().ListByHash(
        pool.id, pool.HashesOf(group.index),
        SerialOf(key.volume) == 0 ? std::nullopt : std::optional(key), kListPageShards);
    co_return FrameOf(std::as_bytes(std::span(page)));
  }

  if (pool.GroupOf(key) != group.index) {
    co_return Error(ErrorCode::kInvalid, "the shard belongs to another group");
  }
  if (context_.state->IsDeleted(key.volume)) {
    co_return Error(ErrorCode::kNotFound, "the volume has been removed");
  }
  if (op != Op::kReplicate) context_.guard.NoteForeignWork();
  if (op == Op::kRemove) co_return Acknowledge(co_await context_.local.Remove(key));
  if (op == Op::kFetch || op == Op::kVerify) co_return co_await Inspect(request, key);
  co_return co_await Change(request, key);
}

Task<Result<Frame>> Replica::Change(Frame& request, ShardKey key) {
  ARK_CO_ASSIGN(const auto change, request.MetaAs<ChangeMeta>());
  Mutation mutation{key, change.after, change.stamp, change.first_block, change.block_count};
  mutation.fill = change.fill;
  const bool filled = request.meta.size() == sizeof change;
  if (!IsInShard({change.first_block, change.block_count},
                 filled ? kShardBlocksMax : kWindowBlocks) ||
      change.fill > BlockState::kZero) {
    co_return Error(ErrorCode::kInvalid, "the change does not fit a shard");
  }
  if (!filled) {
    Buffer infos = request.meta.Slice(sizeof change, request.meta.size() - sizeof change);
    ARK_CO_ASSIGN(mutation.blocks,
                  Blocks::Parse(std::move(infos), request.data, change.block_count));
  }

  const bool repair = request.header.op == Op::kRepair;
  if (repair ? Crc32c(request.data.bytes()) != change.data_crc32c
             : mutation.blocks.CountDamaged() > 0) {
    co_return Error(ErrorCode::kCorrupt, "the data was damaged on its way to the replica");
  }
  const ShardInfo shard = context_.local.Find(key);
  if (!repair && shard.version != change.before) {
    co_return Error(ErrorCode::kStale, "the replica has missed a change of this shard");
  }
  // The last of the reserve is for the writes that primaries have already admitted.
  if (repair && request.data.size() > shard.data_blocks * kBlockBytes &&
      !context_.local.HasRoomForRepair()) {
    co_return Error(ErrorCode::kNoSpace, "the server is full");
  }
  std::size_t mended = 0;
  if (const auto found = found_damaged_.find(key); repair && found != found_damaged_.end()) {
    mended = found->second - std::min(found->second, mutation.blocks.CountDamaged());
    found_damaged_.erase(found);
  }
  ARK_CO_TRY(co_await context_.local.Apply(std::move(mutation)));
  context_.mended_blocks += mended;
  co_return Frame();
}

Task<Result<Frame>> Replica::Inspect(const Frame& request, ShardKey key) {
  ARK_CO_ASSIGN(const auto range, request.MetaAs<BlockRange>());
  if (!IsInShard(range, kWindowBlocks)) {
    co_return Error(ErrorCode::kInvalid, "the range does not fit a shard");
  }
  Blocks blocks = co_await context_.local.Read(key, range.first, range.count);
  if (context_.local.failure()) co_return Error(ErrorCode::kUnavailable, "the device has failed");
  Frame reply;
  if (request.header.op == Op::kFetch) {
    reply.meta = std::move(blocks.infos);
    reply.data = std::move(blocks.data);
  } else {
    const VerifyReply verdict{static_cast<std::uint32_t>(blocks.CountDamaged()),
                              Crc32c(blocks.infos.bytes())};
    if (verdict.damaged_blocks > 0) found_damaged_[key] = verdict.damaged_blocks;
    reply = FrameOf(BytesOf(verdict));
  }
  co_return reply;
}

}  // namespace ark
