#include "chunk-server/replication/primary.h"

#include <algorithm>

#include "chunk-server/replication/settling.h"

namespace ark {
namespace {

constexpr Duration kRetryPauseMin = 5ms;
constexpr Duration kRetryPauseMax = 200ms;
// A joining server that fails mid-way, a full one for instance, costs guests a pause at each try.
constexpr Duration kRejoinPause = 2s;
constexpr std::size_t kSampleShards = 128;

}  // namespace

void Primary::Reconsider() {
  std::map<GroupKey, std::shared_ptr<Reign>> old = std::exchange(reigns_, {});
  std::vector<std::shared_ptr<Reign>> fresh;
  for (const Pool& pool : context_.state->map->pools) {
    for (std::uint32_t index = 0; index < pool.groups.size() && !context_.local.failure();
         ++index) {
      const Group& group = pool.groups[index];
      if (group.in_sync.empty() || group.in_sync.front() != context_.self.server) continue;
      const GroupKey key{pool.id, index};
      const auto before = old.find(key);
      if (before != old.end() && before->second->epoch == group.epoch) {
        reigns_.insert(old.extract(before));
        continue;
      }
      const auto reign = std::make_shared<Reign>(Reign{key, group.epoch, pool.HashesOf(index)});
      if (before != old.end() && before->second->hashes.last == reign->hashes.last) {
        reign->scrubbing = before->second->scrubbing;
        reign->scrubbed = before->second->scrubbed;
      }
      Measure(*reign);
      fresh.push_back(reigns_[key] = reign);
    }
  }
  for (const auto& [key, reign] : old) {
    reign->over = true;
    reign->term->End(Error(ErrorCode::kStale, "its epoch is over"));
  }
  for (const auto& reign : fresh) tasks_.Spawn(Lead(reign));
}

Task<> Primary::Lead(std::shared_ptr<Reign> reign) {
  for (Duration pause = kRetryPauseMin; !reign->over;) {
    const auto term = std::make_shared<Term>(context_, reign->key, reign->caught_up);
    reign->term = term;
    if (const Status settled = co_await Settle(*term); !settled) {
      term->End(settled.error());
      context_.on_news();
      co_await context_.loop.Sleep(pause);
      pause = std::min(pause * 2, kRetryPauseMax);
      continue;
    }
    pause = kRetryPauseMin;
    reign->served = true;
    term->BeginServing();
    for (Term::Member& member : term->members) {
      if (!member.dropped) tasks_.Spawn(Announce(term, member));
      if (!member.required) tasks_.Spawn(Admit(reign, term, member));
    }
    tasks_.Spawn(ScrubWhenAsked(reign, term));
    context_.on_news();
    while (!term->ended()) co_await term->AwaitEnd(3600s);
    context_.changed.WakeAll();
  }
}

Task<> Primary::Announce(std::shared_ptr<Term> term, Term::Member& member) {
  (void)co_await term->Ask(member, Lane::kGuest, Op::kActivate);
}

Task<> Primary::Admit(std::shared_ptr<Reign> reign, std::shared_ptr<Term> term,
                      Term::Member& joiner) {
  if (!joiner.dropped) {
    const Status copied = co_await BringUpToDate(*term, joiner);
    if (copied && !joiner.dropped && !term->ended()) {
      joiner.required = true;
      reign->caught_up.push_back(joiner.peer->id());
      context_.on_news();
      co_return;
    }
    joiner.dropped = true;
    co_await term->AwaitEnd(kRejoinPause);
  }
  // It can only come in at the start of a term, which is worth having once it answers.
  while (!term->ended()) {
    const Result<Frame> pong =
        co_await joiner.peer->Call(Lane::kGuest, term->encryption(), {.op = Op::kPing});
    if (pong) term->End(Error(ErrorCode::kStale, "a server is joining"));
    co_await term->AwaitEnd(kRetryPauseMax);
  }
}

Task<> Primary::ScrubWhenAsked(std::shared_ptr<Reign> reign, std::shared_ptr<Term> term) {
  while (!term->ended()) {
    const std::uint64_t wanted = context_.state->scrub;
    if (wanted <= reign->scrubbed.scrub) {
      co_await context_.changed.Wait();
      continue;
    }
    if (reign->scrubbing.scrub != wanted) reign->scrubbing = {wanted};
    if (const Status done = co_await Scrub(*term, reign->scrubbing); !done) {
      co_await term->AwaitEnd(kRejoinPause);
      continue;
    }
    reign->scrubbed = reign->scrubbing;
    context_.on_news();
  }
}

std::shared_ptr<Term> Primary::ServingTerm(GroupKey key) const {
  const auto found = reigns_.find(key);
  return found != reigns_.end() && found->second->term->serving() ? found->second->term : nullptr;
}

std::vector<std::shared_ptr<Term>> Primary::TermsIn(PoolId pool) const {
  std::vector<std::shared_ptr<Term>> terms;
  for (const auto& [key, reign] : reigns_) {
    if (key.pool == pool) terms.push_back(ServingTerm(key));
  }
  return terms;
}

bool Primary::HasServed(GroupKey key) const {
  const auto found = reigns_.find(key);
  return found != reigns_.end() && found->second->served;
}

// Hashes are uniform, so the first few shards tell how densely the whole range is filled.
void Primary::Measure(Reign& reign) const {
  const std::vector<ShardInfo> sample =
      context_.local.index().ListByHash(reign.key.pool, reign.hashes, {}, kSampleShards);
  std::uint64_t bytes = 0;
  for (const ShardInfo& shard : sample) bytes += shard.data_blocks * kBlockBytes;
  double share = 1;
  if (sample.size() == kSampleShards) {
    share = static_cast<double>(PlacementHash(sample.back().key) - reign.hashes.first + 1) /
            static_cast<double>(reign.hashes.last - reign.hashes.first);
  }
  reign.stored_bytes = static_cast<std::uint64_t>(static_cast<double>(bytes) / share);
  reign.mean_shard_bytes = std::max(bytes / std::max<std::size_t>(sample.size(), 1), kBlockBytes);
}

void Primary::Report(ServerReport& report) {
  if (reigns_.empty()) return;
  auto next = reigns_.upper_bound(last_measured_);
  if (next == reigns_.end()) next = reigns_.begin();
  last_measured_ = next->first;
  Measure(*next->second);

  std::set<ServerId> unreachable;
  for (const auto& [key, reign] : reigns_) {
    GroupReport group{.group = key,
                      .epoch = reign->epoch,
                      .active = reign->term->serving(),
                      .caught_up = reign->caught_up,
                      .stored_bytes = reign->stored_bytes,
                      .scrubbed = reign->scrubbed.scrub,
                      .scrub_repaired_blocks = reign->scrubbed.repaired_blocks,
                      .scrub_lost_blocks = reign->scrubbed.lost_blocks,
                      .scrub_lost_volumes = reign->scrubbed.lost_volumes};
    for (const Term::Member& member : reign->term->members) {
      if (member.peer->unreachable()) unreachable.insert(member.peer->id());
      if (member.required) continue;
      group.missing_bytes += member.dropped || !group.active
                                 ? reign->stored_bytes
                                 : member.missing.size() * reign->mean_shard_bytes;
    }
    report.groups.push_back(std::move(group));
  }
  report.unreachable.assign(unreachable.begin(), unreachable.end());
}

}  // namespace ark
