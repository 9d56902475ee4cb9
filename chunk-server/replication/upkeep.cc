#include "chunk-server/replication/upkeep.h"

#include <algorithm>

#include "base/crc32c.h"
#include "base/log.h"
#include "base/task_window.h"
#include "chunk-server/replication/copying.h"

namespace ark {
namespace {

using Urgency = LatencyGuard::Urgency;

// Per group; the guard bounds the server's total.
constexpr std::size_t kCopiesMax = 4;

Urgency UrgencyOf(const Term& term) {
  if (!term.quorate) return Urgency::kBlocksGuests;
  const bool alone = std::ranges::none_of(term.members, &Term::Member::required);
  const Pool* pool = term.context.state->map->FindPool(term.key.pool);
  return alone && pool != nullptr && pool->replicas > 1 ? Urgency::kLastCopy : Urgency::kRoutine;
}

// A volume that is removed meanwhile needs no more work.
Status UnlessRemoved(Status status) { return status.Is(ErrorCode::kNotFound) ? Status() : status; }

// From `first` on, as many blocks as one message can carry with at most `data_blocks` of data.
BlockRange PieceAt(const Term& term, ShardKey key, std::uint32_t first, std::uint32_t data_blocks) {
  const std::uint32_t most = std::min(kWindowBlocks, term.shard_blocks() - first);
  const Buffer infos = term.context.local.index().Describe(key, first, most);
  BlockRange piece{first, 0};
  for (const BlockInfo& info : infos.As<BlockInfo>()) {
    if (info.state == BlockState::kData && data_blocks-- == 0) break;
    ++piece.count;
  }
  return piece;
}

// Takes the first piece off `wanted`, which has at least one block.
BlockRange TakePiece(const Term& term, ShardKey key, std::vector<bool>& wanted,
                     std::uint32_t data_blocks) {
  const auto first = std::find(wanted.begin(), wanted.end(), true);
  BlockRange piece =
      PieceAt(term, key, static_cast<std::uint32_t>(first - wanted.begin()), data_blocks);
  while (!first[piece.count - 1]) --piece.count;
  std::fill_n(first, piece.count, false);
  return piece;
}

bool Any(const std::vector<bool>& blocks) {
  return std::find(blocks.begin(), blocks.end(), true) != blocks.end();
}

Task<Status> SendPiece(Term& term, Term::Member& joiner, ShardKey key, BlockRange piece,
                       bool last) {
  ARK_CO_TRY(term.Check());
  if (joiner.dropped) co_return Error(ErrorCode::kUnavailable, "the joining server failed");
  ARK_CO_ASSIGN(
      const std::uint64_t copied,
      co_await CopyPiece(term, nullptr, &joiner, term.context.local.Find(key), piece, last));
  term.context.repaired_bytes += copied;
  co_return {};
}

// Guests go on reading throughout, and writing too, except to the piece that is under way. What
// they change is sent again. Only the last step holds the whole shard still.
Task<Status> CopyInPieces(Term& term, Term::Member& joiner, ShardKey key,
                          std::vector<bool>& wanted) {
  LatencyGuard::Job job(term.context.guard, UrgencyOf(term));
  BlockRange piece;
  // A guest may write faster than this copies, so second helpings are bounded.
  for (std::uint32_t budget = 2 * term.shard_blocks();;) {
    const std::uint32_t data_blocks = co_await job.NextStep();
    piece = TakePiece(term, key, wanted, data_blocks);
    if (!Any(wanted) || budget == 0 || term.context.local.Find(key).version == Version()) break;
    budget -= std::min(budget, std::max(piece.count, data_blocks));
    auto hold = term.Lock(key, piece, RangeLock::Mode::kShared);
    co_await hold.Acquire();
    ARK_CO_TRY(co_await SendPiece(term, joiner, key, piece, /*last=*/false));
  }

  auto hold = term.Lock(key, {0, term.shard_blocks()}, RangeLock::Mode::kShared);
  co_await hold.Acquire();
  if (term.context.local.Find(key).version == Version()) {
    ARK_CO_TRY(co_await CopyShard(term, nullptr, &joiner, {.key = key}));
  } else {
    for (; Any(wanted); piece = TakePiece(term, key, wanted, kWindowBlocks)) {
      ARK_CO_TRY(co_await SendPiece(term, joiner, key, piece, /*last=*/false));
    }
    ARK_CO_TRY(co_await SendPiece(term, joiner, key, piece, /*last=*/true));
  }
  joiner.missing.erase(key);
  co_return {};
}

Task<Status> CopyMissing(Term& term, Term::Member& joiner, ShardKey key) {
  std::vector<bool>& wanted = joiner.copying[key] = std::vector<bool>(term.shard_blocks(), true);
  const Status copied = co_await CopyInPieces(term, joiner, key, wanted);
  joiner.copying.erase(key);
  ARK_CO_TRY(UnlessRemoved(copied));
  joiner.missing.erase(key);
  co_return {};
}

Task<Status> ScrubPiece(Term& term, ShardKey key, BlockRange range, ScrubProgress& progress) {
  auto hold = term.Lock(key, range, RangeLock::Mode::kShared);
  co_await hold.Acquire();
  ARK_CO_TRY(term.Check());

  std::vector<std::pair<Term::Member*, Task<Result<Frame>>>> verdicts;
  for (Term::Member& member : term.members) {
    if (!member.required) continue;
    verdicts.emplace_back(&member,
                          term.Ask(member, Lane::kRepair, Op::kVerify, key, BytesOf(range)));
  }
  ARK_CO_ASSIGN(const CheckedBlocks good, co_await ReadChecked(term, nullptr, key, range));
  progress.repaired_blocks += good.mended;
  std::size_t lost = good.lost;
  for (const auto& [member, call] : verdicts) {
    ARK_CO_ASSIGN(const Frame reply, co_await call);
    ARK_CO_ASSIGN(const auto verdict, reply.MetaAs<VerifyReply>());
    if (verdict.infos_crc32c != Crc32c(good.blocks.infos.bytes())) {
      // Nothing says which is right, so both are kept.
      Log(LogLevel::kError, "shard {} of volume {:x} has other contents on server {}", key.index,
          key.volume.value, member->peer->id().value);
      ++lost;
    } else if (verdict.damaged_blocks > good.lost) {
      const ShardInfo shard = term.context.local.Find(key);
      Mutation mended{key, shard.version, shard.stamp, range.first, range.count, good.blocks};
      ARK_CO_TRY(co_await Overwrite(term, member, std::move(mended)));
      progress.repaired_blocks += verdict.damaged_blocks - good.lost;
    }
  }
  progress.lost_blocks += lost;
  if (lost > 0) progress.lost_volumes.insert(key.volume);
  co_return {};
}

}  // namespace

Task<Status> BringUpToDate(Term& term, Term::Member& joiner) {
  TaskWindow window(kCopiesMax);
  std::vector<ShardKey> keys(joiner.missing.begin(), joiner.missing.end());
  // The joiner may have no room for the rest until these have gone.
  std::ranges::stable_partition(keys, [&](ShardKey key) { return joiner.shrinking.contains(key); });
  for (const ShardKey key : keys) {
    const bool healthy = co_await window.Room();
    if (!healthy) break;
    window.Add(CopyMissing(term, joiner, key));
  }
  co_return co_await window.Finish();
}

Task<Status> Scrub(Term& term, ScrubProgress& progress) {
  for (;;) {
    const std::vector<ShardInfo> next = term.ListLocal(progress.after, 1);
    if (next.empty()) co_return term.Check();
    LatencyGuard::Job job(term.context.guard, Urgency::kRoutine);
    for (std::uint32_t first = 0; first < term.shard_blocks();) {
      const std::uint32_t data_blocks = co_await job.NextStep();
      const BlockRange piece = PieceAt(term, next[0].key, first, data_blocks);
      const Status checked = co_await ScrubPiece(term, next[0].key, piece, progress);
      ARK_CO_TRY(UnlessRemoved(checked));
      first += piece.count;
    }
    progress.after = next[0].key;
  }
}

}  // namespace ark
