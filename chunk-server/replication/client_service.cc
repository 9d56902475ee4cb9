#include "chunk-server/replication/client_service.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/codec.h"
#include "base/copy.h"
#include "chunk-server/replication/copying.h"
#include "proto/read_lease.h"
#include "proto/survey.h"

namespace ark {
namespace {

bool NeedsWriter(Op op) { return op == Op::kWrite || op == Op::kZero || op == Op::kFence; }
bool IsWholeBlocks(ByteRange range) { return (range.offset | range.length) % kBlockBytes == 0; }

Status CheckShape(const Frame& frame, std::uint64_t shard_bytes) {
  const Op op = frame.header.op;
  const ByteRange range = frame.header.range();
  const bool whole = IsWholeBlocks(range);
  std::uint64_t unit = std::min(shard_bytes, kFrameDataBytesMax);
  if (op == Op::kDescribe || op == Op::kZero) unit = shard_bytes;
  if (op == Op::kZero && !whole) unit = kBlockBytes;
  if (range.length == 0 || (range.offset | range.length) % kSectorBytes != 0 ||
      range.offset >= kVolumeBytesMax || range.offset % unit + range.length > unit ||
      (op == Op::kWriteIfAbsent && !whole) ||
      (op == Op::kWrite && frame.data.size() != range.length)) {
    return Error(
        ErrorCode::kInvalid,
        fmt::format("a request for {} bytes at offset {} is misaligned, or crosses a shard",
                    range.length, range.offset));
  }
  return {};
}

// Below its quorum a group serves no reads either. What it would show could be undone when a
// standby member returns, and nobody could tell it that it had been replaced.
Status CheckServing(const std::shared_ptr<Term>& term) {
  if (term != nullptr && term->quorate) return {};
  return Error(ErrorCode::kUnavailable, "a placement group is waiting for its replicas");
}

Error DamagedOnTheWay() { return {ErrorCode::kCorrupt, "the data was damaged on its way"}; }

}  // namespace

Task<Result<Frame>> ClientService::Serve(Frame frame, std::uint64_t session) {
  const Op op = frame.header.op;
  if (frame.header.latency_us != 0) {
    context_.guard.Record(op == Op::kRead, frame.header.latency_us * 1us);
  }
  if (op == Op::kFence || op == Op::kListShards) co_return co_await Survey(frame);

  Request request{std::move(frame), session};
  const auto route = [&] { return Route(request); };
  ARK_CO_TRY(co_await context_.AwaitReady(route));
  if (op == Op::kRead || op == Op::kDescribe) co_return co_await Read(request);
  ARK_CO_TRY(co_await Change(request));
  co_return Frame();
}

void ClientService::Prune() {
  std::erase_if(sessions_,
                [&](const auto& entry) { return context_.state->IsDeleted(entry.first); });
}

Status ClientService::CheckVolume(const FrameHeader& header) const {
  const auto known = context_.state->writers.find(header.volume);
  if (known == context_.state->writers.end() && context_.state->IsDeleted(header.volume)) {
    return Error(ErrorCode::kNotFound, "the volume has been removed");
  }
  if (known == context_.state->writers.end() || known->second < header.writer_epoch) {
    return Error(ErrorCode::kBehind, "the server has not heard of this volume or writer");
  }
  if (header.writer_epoch == WriterEpoch()) {
    if (NeedsWriter(header.op)) return Error(ErrorCode::kReadOnly, "only the writer may write");
  } else if (header.writer_epoch < known->second) {
    return Error(ErrorCode::kFenced, "a newer writer has taken over the volume");
  }
  return {};
}

Status ClientService::CheckWriter(const FrameHeader& header, std::uint64_t session) {
  ARK_TRY(CheckVolume(header));
  if (!NeedsWriter(header.op)) return {};
  auto& newest = sessions_[header.volume];
  const std::pair mine(header.writer_epoch, session);
  if (mine < newest) return Error(ErrorCode::kStale, "the client has a newer connection");
  newest = mine;
  return {};
}

Status ClientService::Route(Request& request) {
  const FrameHeader& header = request.frame.header;
  ARK_TRY(CheckWriter(header, request.session));
  const Pool* pool = context_.state->map->FindPool(PoolOf(header.volume));
  if (pool == nullptr) return Error(ErrorCode::kNotFound, "the volume's pool does not exist");
  if (pool->groups.empty()) {
    return Error(ErrorCode::kInvalid, "the volume's pool is not on the chunk servers");
  }
  ARK_TRY(CheckShape(request.frame, pool->shard_bytes));
  request.key = {header.volume, header.offset / pool->shard_bytes};
  request.blocks = {static_cast<std::uint32_t>(header.offset % pool->shard_bytes / kBlockBytes),
                    static_cast<std::uint32_t>(BlocksTouched(header.range()))};
  const GroupKey group{pool->id, pool->GroupOf(request.key)};
  ARK_TRY(context_.CheckEpoch(group, header.group_epoch));
  request.term = primary_.ServingTerm(group);
  return CheckServing(request.term);
}

Task<Result<Blocks>> ClientService::ReadIntact(Request& request, BlockRange range) {
  ARK_CO_ASSIGN(CheckedBlocks read,
                co_await ReadChecked(*request.term, nullptr, request.key, range));
  if (read.lost == 0) co_return std::move(read.blocks);
  context_.losses[request.key.volume] = context_.lost_blocks += read.lost;
  context_.on_news();
  co_return Error(ErrorCode::kCorrupt,
                  fmt::format("the data at offset {} is damaged on every replica; restore it from "
                              "the volume's history",
                              request.frame.header.offset));
}

Task<Result<Frame>> ClientService::Read(Request& request) {
  Term& term = *request.term;
  const FrameHeader& header = request.frame.header;
  // The writer needs no proof: it knows the epoch of every write that was acknowledged.
  Task<Status> confirmed;
  const std::uint8_t lease = header.flags & kFlagLease;
  if (header.writer_epoch == WriterEpoch() && (lease == 0 || !term.leased())) {
    confirmed = term.Confirm(lease);
  }
  Frame reply;
  {
    // Waits out the writes in flight, which are not on every replica yet.
    auto hold = term.Lock(request.key, request.blocks, RangeLock::Mode::kShared);
    co_await hold.Acquire();
    ARK_CO_TRY(term.Check());
    ARK_CO_TRY(CheckVolume(header));
    if (header.op == Op::kDescribe) {
      reply.meta =
          context_.local.index().Describe(request.key, request.blocks.first, request.blocks.count);
    } else {
      ARK_CO_ASSIGN(Blocks blocks, co_await ReadIntact(request, request.blocks));
      reply.meta = std::move(blocks.infos);
      reply.data = std::move(blocks.data);
    }
  }
  if (!confirmed.empty()) ARK_CO_TRY(co_await confirmed);
  co_return reply;
}

Task<Status> ClientService::Change(Request& request) {
  Term& term = *request.term;
  const Frame& frame = request.frame;
  const Op op = frame.header.op;
  if (op == Op::kWrite &&
      !std::ranges::equal(ChecksumPieces(frame.header.offset, frame.data.bytes()).As<BlockInfo>(),
                          frame.meta.As<BlockInfo>())) {
    co_return DamagedOnTheWay();
  }
  // A restore's fill yields to guests. The writer's own copying has a guest waiting for it.
  std::optional<LatencyGuard::Job> fill;
  if (op == Op::kWriteIfAbsent && frame.header.writer_epoch == WriterEpoch()) {
    co_await fill.emplace(context_.guard, LatencyGuard::Urgency::kFill).NextStep();
  }
  auto hold = term.Lock(request.key, request.blocks, RangeLock::Mode::kExclusive);
  co_await hold.Acquire();
  ARK_CO_TRY(term.Check());

  Mutation mutation{
      .key = request.key, .first_block = request.blocks.first, .block_count = request.blocks.count};
  if (op == Op::kWriteIfAbsent) {
    ARK_CO_ASSIGN(mutation.blocks, co_await OnlyAbsent(request));
    if (mutation.blocks.infos.empty()) co_return co_await term.Confirm();
  } else {
    mutation.stamp = frame.header.stamp();
    if (op == Op::kZero && (frame.header.flags & kFlagAbsentIsZero) != 0 &&
        !context_.local.index().Find(request.key)) {
      // No replica is asked to change, but they must still agree that this is their primary.
      co_return co_await term.Confirm();
    }
    if (!IsWholeBlocks(frame.header.range())) {
      ARK_CO_ASSIGN(mutation.blocks, co_await Merge(request));
    } else if (op == Op::kWrite) {
      mutation.blocks.infos = frame.meta.Slice(0, mutation.block_count * sizeof(BlockInfo));
      mutation.blocks.data = frame.data;
    }
  }
  ARK_CO_TRY(co_await term.CheckSpace(mutation));
  ARK_CO_TRY(CheckWriter(frame.header, request.session));
  co_return co_await term.Commit(std::move(mutation));
}

// Replicas get whole blocks, and the engine never writes in place, so a torn write cannot harm the
// sectors beside these.
Task<Result<Blocks>> ClientService::Merge(Request& request) {
  const FrameHeader& header = request.frame.header;
  const Buffer merged = Buffer::Zeroed(request.blocks.count * kBlockBytes);
  const std::uint64_t begin = header.offset % kBlockBytes;
  const std::uint64_t end = begin + header.length;
  for (std::uint32_t index = 0; index < request.blocks.count; ++index) {
    if (index * kBlockBytes >= begin && (index + 1) * kBlockBytes <= end) continue;
    const BlockRange edge{request.blocks.first + index, 1};
    ARK_CO_ASSIGN(const Blocks old, co_await ReadIntact(request, edge));
    if (old.info()[0].state == BlockState::kAbsent && (header.flags & kFlagAbsentIsZero) == 0) {
      co_return Error(ErrorCode::kOutOfRange, "part of an absent block cannot be changed");
    }
    CopyBytes(old.data.bytes(), merged.data() + index * kBlockBytes);
  }
  if (header.op == Op::kWrite) {
    CopyBytes(request.frame.data.bytes(), merged.data() + begin);
    co_return Blocks::OfData(merged);
  }
  std::fill_n(merged.data() + begin, header.length, std::byte{0});
  co_return IsAllZero(merged.bytes()) ? Blocks() : Blocks::OfData(merged);
}

// The blocks as they should be: those present here are written again as they are, which keeps this
// a single change. Empty if none is absent.
Task<Result<Blocks>> ClientService::OnlyAbsent(Request& request) {
  const BlockRange range = request.blocks;
  ARK_CO_ASSIGN(const Blocks offered,
                Blocks::Parse(request.frame.meta, request.frame.data, range.count));
  if (offered.CountDamaged() > 0) co_return DamagedOnTheWay();
  const Buffer here = context_.local.index().Describe(request.key, range.first, range.count);
  const auto absent =
      std::ranges::count(here.As<BlockInfo>(), BlockState::kAbsent, &BlockInfo::state);
  if (absent == 0) co_return Blocks();
  if (absent == range.count) co_return offered;

  ARK_CO_ASSIGN(const CheckedBlocks present,
                co_await ReadChecked(*request.term, nullptr, request.key, range));
  std::vector<std::pair<BlockInfo, Bytes>> chosen;
  offered.ForEach(
      [&](std::size_t, const BlockInfo& info, Bytes bytes) { chosen.emplace_back(info, bytes); });
  present.blocks.ForEach([&](std::size_t index, const BlockInfo& info, Bytes bytes) {
    if (info.state != BlockState::kAbsent) chosen[index] = {info, bytes};
  });
  if (present.lost > 0) co_return Error(ErrorCode::kCorrupt, "a block is damaged on every replica");
  Blocks merged{Buffer::Allocate(here.size()), Buffer::Allocate(range.count * kBlockBytes)};
  std::byte* next = merged.data.data();
  for (std::size_t index = 0; index < chosen.size(); ++index) {
    merged.info()[index] = chosen[index].first;
    next = CopyBytes(chosen[index].second, next);
  }
  merged.data = merged.data.Slice(0, static_cast<std::size_t>(next - merged.data.data()));
  co_return merged;
}

Task<Result<Frame>> ClientService::Survey(const Frame& request) {
  const FrameHeader& header = request.header;
  ARK_CO_ASSIGN(const auto asked, request.MetaAs<SurveyRequest>());
  std::vector<std::shared_ptr<Term>> terms;
  const auto all_serving = [&]() -> Status {
    ARK_TRY(CheckVolume(header));
    terms = primary_.TermsIn(PoolOf(header.volume));
    for (const auto& term : terms) ARK_TRY(CheckServing(term));
    return {};
  };
  ARK_CO_TRY(co_await context_.AwaitReady(all_serving));

  SurveyReply reply{.end_shard = asked.end_shard};
  const std::size_t limit = std::clamp(asked.scan_limit, 1U, kSurveyShardsMax);
  const std::shared_ptr<const ClusterMap> map = context_.state->map;
  std::set<std::uint32_t> led;
  for (const auto& term : terms) led.insert(term->key.index);
  if (header.op == Op::kListShards && !led.empty()) {
    const Pool& pool = *map->FindPool(PoolOf(header.volume));
    const std::vector<ShardInfo> page =
        context_.local.index().ListByKey({header.volume, asked.first_shard}, limit);
    for (const ShardInfo& shard : page) {
      if (shard.key.volume == header.volume && shard.key.index < asked.end_shard &&
          shard.stamp >= asked.lowest && led.contains(pool.GroupOf(shard.key))) {
        reply.shards.push_back(shard);
      }
    }
    if (page.size() == limit && page.back().key.volume == header.volume) {
      reply.end_shard = std::min(reply.end_shard, page.back().key.index + 1);
    }
  }

  std::vector<Task<Status>> proofs;
  for (const auto& term : terms) {
    reply.covered.push_back({term->key.index, term->epoch});
    if (header.op == Op::kFence) {
      // Older writers are refused already; this waits for what they have in flight.
      RangeLock::Hold drained(term->locks, header.volume.value, {0, kVolumeBytesMax},
                              RangeLock::Mode::kShared);
      co_await drained.Acquire();
      ARK_CO_TRY(term->Check());
    } else if (header.writer_epoch == WriterEpoch()) {
      proofs.push_back(term->Confirm());
    }
  }
  for (const auto& proof : proofs) ARK_CO_TRY(co_await proof);
  co_return FrameOf(AsBytes(EncodeSurvey(reply)));
}

}  // namespace ark
