#include "chunk-server/replication/term.h"

#include <algorithm>
#include <boost/container/small_vector.hpp>

#include "base/copy.h"
#include "base/crc32c.h"
#include "base/log.h"
#include "proto/read_lease.h"

namespace ark {
namespace {
using Calls = boost::container::small_vector<Task<Result<Frame>>, 4>;
}  // namespace

Term::Term(Context& shared, GroupKey group_key, const std::vector<ServerId>& caught_up)
    : context(shared),
      key(group_key),
      epoch(shared.state->map->FindGroup(group_key)->epoch),
      attempt(++shared.last_attempt),
      locks(shared.loop),
      ending_(shared.loop) {
  const Pool& pool = *context.state->map->FindPool(key.pool);
  const Group& group = pool.groups[key.index];
  hashes = pool.HashesOf(key.index);
  shard_blocks_ = static_cast<std::uint32_t>(pool.shard_bytes / kBlockBytes);
  quorate = group.in_sync.size() >= pool.write_quorum();
  for (const ServerId id : group.in_sync) {
    if (id != context.self.server) members.push_back({&context.peers.at(id), true});
  }
  for (const ServerId id : group.joining) {
    Peer& peer = context.peers.at(id);
    const bool required = std::ranges::count(caught_up, id) > 0;
    // Guests must not wait for a newcomer that may not answer.
    members.push_back({&peer, required, !required && !peer.responsive()});
  }
}

Status Term::Check() const {
  if (ended_) return *ended_;
  return {};
}

void Term::BeginServing() {
  serving_ = !ended();
  context.changed.WakeAll();
}

void Term::End(const Error& why) {
  if (ended_) return;
  Log(serving_ && why.code() != ErrorCode::kStale ? LogLevel::kInfo : LogLevel::kDebug,
      "group {}.{} pauses in epoch {}: {}", key.pool.value, key.index, epoch.value, why.message());
  ended_.emplace(ErrorCode::kUnavailable, "the placement group is settling: " + why.message());
  serving_ = false;
  ending_.WakeAll();
}

Task<> Term::AwaitEnd(Duration limit) {
  if (!ended_) co_await ending_.WaitFor(limit);
}

Task<Result<Frame>> Term::Ask(Member& member, Lane lane, Op op, ShardKey shard, Bytes meta,
                              const Buffer& data, std::uint8_t flags) {
  if (ended_) co_return *ended_;
  const FrameHeader header{
      .op = op,
      .flags = flags,
      .volume = shard.volume == VolumeId() ? MakeVolumeId(key.pool, 0) : shard.volume,
      .offset = shard.index,
      .length = key.index,
      .group_epoch = epoch,
      .sequence = attempt};
  Result<Frame> reply = co_await member.peer->Call(lane, encryption(), header, meta, data);
  // kNotFound: the member has heard first that the volume was deleted.
  if (reply || reply.Is(ErrorCode::kNotFound)) co_return reply;
  if (member.required) {
    End(reply.error());
  } else if (!std::exchange(member.dropped, true)) {
    Log(LogLevel::kDebug, "group {}.{} goes on without joining server {}: {}", key.pool.value,
        key.index, member.peer->id().value, reply.error().message());
  }
  co_return Error(ErrorCode::kUnavailable, reply.error().message());
}

Task<Result<Frame>> Term::Send(Member& member, Op op, const Mutation& mutation, Version before) {
  const Blocks& blocks = mutation.blocks;
  const ChangeMeta change{.before = before,
                          .after = mutation.version,
                          .stamp = mutation.stamp,
                          .first_block = mutation.first_block,
                          .block_count = mutation.block_count,
                          .data_crc32c = op == Op::kRepair ? Crc32c(blocks.data.bytes()) : 0,
                          .fill = mutation.fill};
  const Buffer meta = Buffer::Allocate(sizeof change + blocks.infos.size());
  CopyBytes(blocks.infos.bytes(), CopyBytes(BytesOf(change), meta.data()));
  return Ask(member, op == Op::kRepair ? Lane::kRepair : Lane::kGuest, op, mutation.key,
             meta.bytes(), blocks.data);
}

Task<Status> Term::Commit(Mutation mutation) {
  ARK_CO_TRY(Check());
  const ShardInfo before = context.local.Find(mutation.key);
  mutation.version = {epoch, before.version.counter + 1};
  mutation.stamp = std::max(mutation.stamp, before.stamp);
  const Task<Status> local = context.local.Apply(mutation);
  Calls calls;
  // If the engine refused, it did so at once, and the replicas must not get ahead of it.
  const bool applied = context.local.Find(mutation.key).version == mutation.version;
  for (Member& member : members) {
    if (applied && !member.dropped && !member.missing.contains(mutation.key)) {
      calls.push_back(Send(member, Op::kReplicate, mutation, before.version));
    } else {
      calls.emplace_back();
      if (const auto copy = member.copying.find(mutation.key); copy != member.copying.end()) {
        std::fill_n(copy->second.begin() + mutation.first_block, mutation.block_count, true);
      }
    }
  }
  Status outcome = co_await local;
  if (!outcome && applied) End(outcome.error());
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (calls[i].empty()) continue;
    const Result<Frame> reply = co_await calls[i];
    // A member that was dropped never becomes required, so asking now is as good as asking then.
    if (!reply && members[i].required && outcome) outcome = reply.error();
  }
  co_return outcome;
}

Task<Status> Term::Confirm(std::uint8_t flags) {
  const BootTime asked = context.loop.Now();
  Calls calls;
  for (Member& member : members) {
    if (member.required)
      calls.push_back(Ask(member, Lane::kGuest, Op::kConfirm, {}, {}, {}, flags));
  }
  for (const auto& call : calls) ARK_CO_TRY(co_await call);
  // A joining member may be made in sync, and then primary, without having promised anything.
  if ((flags & kFlagLease) != 0 && calls.size() == members.size()) {
    leased_until_ = std::max(leased_until_, asked + kReadLease);
  }
  co_return Check();
}

std::uint64_t Term::LeastFreeBytes() const {
  std::uint64_t least = context.local.free_bytes();
  for (const Member& member : members) {
    if (member.required) least = std::min(least, member.peer->free_bytes());
  }
  return least;
}

Task<Status> Term::CheckSpace(const Mutation& mutation) {
  if (mutation.blocks.data.size() < LeastFreeBytes()) co_return {};
  const Buffer old =
      context.local.index().Describe(mutation.key, mutation.first_block, mutation.block_count);
  std::uint64_t added = 0;
  mutation.blocks.ForEach([&](std::size_t index, const BlockInfo&, Bytes bytes) {
    if (old.As<BlockInfo>()[index].state != BlockState::kData) added += bytes.size();
  });
  if (added <= LeastFreeBytes()) co_return {};
  // What the members last said may be old.
  ARK_CO_TRY(co_await Confirm());
  if (added <= LeastFreeBytes()) co_return {};
  context.on_news();
  co_return Error(ErrorCode::kNoSpace,
                  "the pool is full; remove a volume, add a device, or raise the chunk servers' "
                  "memory limit if they have one");
}

RangeLock::Hold Term::Lock(ShardKey shard, BlockRange blocks, RangeLock::Mode mode) {
  const std::uint64_t first = shard.index * shard_blocks_ + blocks.first;
  return {locks, shard.volume.value, {first * kBlockBytes, blocks.count * kBlockBytes}, mode};
}

std::vector<ShardInfo> Term::ListLocal(std::optional<ShardKey> after, std::size_t limit) const {
  return context.local.index().ListByHash(key.pool, hashes, after, limit);
}

}  // namespace ark
