#include "chunk-server/replication/copying.h"

#include <algorithm>

#include "base/copy.h"
#include "base/log.h"

namespace ark {
namespace {

Task<Result<Blocks>> Fetch(Term& term, Term::Member* source, ShardKey key, BlockRange range) {
  if (source == nullptr) {
    // Its shards are going, and must not pass for holes.
    if (term.context.state->IsDeleted(key.volume)) {
      co_return Error(ErrorCode::kNotFound, "the volume has been removed");
    }
    Blocks blocks = co_await term.context.local.Read(key, range.first, range.count);
    // A failed device reads as damage, and must not spread it.
    if (term.context.local.failure())
      co_return Error(ErrorCode::kUnavailable, "the device has failed");
    co_return blocks;
  }
  ARK_CO_ASSIGN(Frame reply,
                co_await term.Ask(*source, Lane::kRepair, Op::kFetch, key, BytesOf(range)));
  co_return Blocks::Parse(std::move(reply.meta), std::move(reply.data), range.count);
}

// The checksum decides, so even a member that is behind can help. Returns how many were replaced.
std::size_t Patch(const Blocks& blocks, const Blocks& other) {
  std::vector<Bytes> offered;
  other.ForEach([&](std::size_t, const BlockInfo&, Bytes bytes) { offered.push_back(bytes); });
  std::size_t replaced = 0;
  blocks.ForEach([&](std::size_t index, const BlockInfo& info, MutableBytes bytes) {
    if (other.info()[index] != info || !IsDamaged(info, bytes) || IsDamaged(info, offered[index])) {
      return;
    }
    CopyBytes(offered[index], bytes.data());
    ++replaced;
  });
  return replaced;
}

Task<Status> Mend(Term& term, Term::Member* source, ShardKey key, BlockRange range,
                  CheckedBlocks& checked) {
  // The engine may share what it returned.
  checked.blocks.data = Buffer::CopyOf(checked.blocks.data.bytes());
  std::vector<Term::Member*> holders{nullptr};
  for (Term::Member& member : term.members) holders.push_back(&member);
  for (Term::Member* holder : holders) {
    if (checked.lost == 0 || holder == source || (holder != nullptr && holder->dropped)) continue;
    const Result<Blocks> other = co_await Fetch(term, holder, key, range);
    if (!other && (holder == nullptr || holder->required)) co_return other.error();
    const std::size_t replaced = other ? Patch(checked.blocks, *other) : 0;
    checked.mended += replaced;
    checked.lost -= replaced;
  }
  Log(checked.lost > 0 ? LogLevel::kError : LogLevel::kWarning,
      "shard {} of volume {:x}: {} damaged blocks mended, {} have no intact copy", key.index,
      key.volume.value, checked.mended, checked.lost);
  if (source != nullptr || checked.mended == 0) co_return {};

  const ShardInfo shard = term.context.local.Find(key);
  Mutation mended{key, shard.version, shard.stamp, range.first, range.count, checked.blocks};
  const Status written = co_await Overwrite(term, nullptr, std::move(mended));
  if (written) term.context.mended_blocks += checked.mended;
  // The reader has its data either way.
  co_return {};
}

}  // namespace

Task<Result<CheckedBlocks>> ReadChecked(Term& term, Term::Member* source, ShardKey key,
                                        BlockRange range) {
  CheckedBlocks checked;
  ARK_CO_ASSIGN(checked.blocks, co_await Fetch(term, source, key, range));
  checked.lost = checked.blocks.CountDamaged();
  if (checked.lost == 0) co_return checked;
  ARK_CO_TRY(co_await Mend(term, source, key, range, checked));
  co_return checked;
}

Task<Status> Overwrite(Term& term, Term::Member* target, Mutation mutation) {
  ARK_CO_TRY(term.Check());
  if (target != nullptr) {
    ARK_CO_TRY(co_await term.Send(*target, Op::kRepair, mutation, {}));
    co_return {};
  }
  if (term.context.state->IsDeleted(mutation.key.volume)) co_return {};
  co_return co_await term.context.local.Apply(std::move(mutation));
}

Task<Result<std::uint64_t>> CopyPiece(Term& term, Term::Member* source, Term::Member* target,
                                      ShardInfo shard, BlockRange range, bool last) {
  // A copy that is cut short leaves a mix of two contents. Its version must then lose to every real
  // one, and equal none: epoch zero, and a counter that no other copy uses.
  constexpr unsigned kAttemptBits = 32;
  const Version unfinished{
      GroupEpoch(),
      term.epoch.value << kAttemptBits | static_cast<std::uint32_t>(++term.context.last_attempt)};
  ARK_CO_ASSIGN(CheckedBlocks read, co_await ReadChecked(term, source, shard.key, range));
  if (read.lost > 0) term.context.losses[shard.key.volume] = term.context.lost_blocks += read.lost;
  const std::uint64_t copied = read.blocks.data.size();
  Mutation piece{shard.key,   last ? shard.version : unfinished,
                 shard.stamp, range.first,
                 range.count, std::move(read.blocks)};
  ARK_CO_TRY(co_await Overwrite(term, target, std::move(piece)));
  co_return copied;
}

Task<Result<std::uint64_t>> CopyShard(Term& term, Term::Member* source, Term::Member* target,
                                      ShardInfo shard) {
  if (shard.version == Version()) {
    ARK_CO_TRY(co_await term.Ask(*target, Lane::kRepair, Op::kRemove, shard.key));
    co_return 0;
  }
  std::uint64_t copied = 0;
  for (std::uint32_t first = 0; first < term.shard_blocks(); first += kWindowBlocks) {
    const BlockRange range{first, std::min(kWindowBlocks, term.shard_blocks() - first)};
    const bool last = first + range.count == term.shard_blocks();
    ARK_CO_ASSIGN(const std::uint64_t bytes,
                  co_await CopyPiece(term, source, target, shard, range, last));
    copied += bytes;
  }
  co_return copied;
}

}  // namespace ark
