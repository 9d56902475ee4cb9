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

Task<Status> CopyMissing(Term& term, Term::Member& joiner, ShardKey key) {
  LatencyGuard::Step step(term.context.guard, UrgencyOf(term));
  co_await step.Start();
  // Shared: guests go on reading, and their writes wait only for the copy itself.
  auto hold = term.Lock(key, {0, term.shard_blocks()}, RangeLock::Mode::kShared);
  co_await hold.Acquire();
  ARK_CO_TRY(term.Check());
  if (joiner.dropped) co_return Error(ErrorCode::kUnavailable, "the joining server failed");
  const Result<std::uint64_t> copied =
      co_await CopyShard(term, nullptr, &joiner, term.context.local.Find(key));
  if (!copied) ARK_CO_TRY(UnlessRemoved(copied.error()));
  term.context.repaired_bytes += copied.value_or(0);
  joiner.missing.erase(key);
  co_return {};
}

Task<Status> ScrubWindow(Term& term, ShardKey key, BlockRange range, ScrubProgress& progress) {
  LatencyGuard::Step step(term.context.guard, Urgency::kRoutine);
  co_await step.Start();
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
  co_return {};
}

}  // namespace

Task<Status> BringUpToDate(Term& term, Term::Member& joiner) {
  TaskWindow window(kCopiesMax);
  const std::vector<ShardKey> keys(joiner.missing.begin(), joiner.missing.end());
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
    for (std::uint32_t first = 0; first < term.shard_blocks(); first += kWindowBlocks) {
      const BlockRange range{first, std::min(kWindowBlocks, term.shard_blocks() - first)};
      const Status checked = co_await ScrubWindow(term, next[0].key, range, progress);
      ARK_CO_TRY(UnlessRemoved(checked));
    }
    progress.after = next[0].key;
  }
}

}  // namespace ark
