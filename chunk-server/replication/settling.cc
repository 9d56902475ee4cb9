#include "chunk-server/replication/settling.h"

#include <algorithm>
#include <limits>
#include <map>

#include "base/task_window.h"
#include "chunk-server/replication/copying.h"

namespace ark {
namespace {

constexpr std::size_t kCopiesMax = 8;

// In key order.
using Listing = std::vector<ShardInfo>;

ShardInfo FindIn(const Listing& listing, ShardKey key) {
  const auto found = std::ranges::lower_bound(listing, key, {}, &ShardInfo::key);
  return found != listing.end() && found->key == key ? *found : ShardInfo{.key = key};
}

Listing Tidy(const Term& term, Listing listing) {
  std::erase_if(listing, [&](const ShardInfo& shard) {
    return term.context.state->IsDeleted(shard.key.volume);
  });
  std::ranges::sort(listing, {}, &ShardInfo::key);
  return listing;
}

Listing ListHere(const Term& term) {
  return Tidy(term, term.ListLocal({}, std::numeric_limits<std::size_t>::max()));
}

Task<Result<Listing>> FenceAndList(Term& term, Term::Member& member) {
  Listing listing;
  if (member.dropped) co_return listing;
  ARK_CO_TRY(co_await term.Ask(member, Lane::kGuest, Op::kPeer));
  for (ShardKey after;;) {
    ARK_CO_ASSIGN(const Frame reply,
                  co_await term.Ask(member, Lane::kGuest, Op::kListGroup, after));
    const std::span<ShardInfo> page = reply.meta.As<ShardInfo>();
    listing.insert(listing.end(), page.begin(), page.end());
    if (page.size() < kListPageShards) co_return Tidy(term, std::move(listing));
    after = page.back().key;
  }
}

void AddDifferences(const Listing& a, const Listing& b, std::set<ShardKey>& keys) {
  Listing differing;
  std::ranges::set_symmetric_difference(
      a, b, std::back_inserter(differing), [](const ShardInfo& x, const ShardInfo& y) {
        return std::tie(x.key, x.version) < std::tie(y.key, y.version);
      });
  for (const ShardInfo& shard : differing) keys.insert(shard.key);
}

// Takes one of the server's settling copies.
class CopyTurn {
 public:
  explicit CopyTurn(Context& context) : context_(context) { --context.settling_copies_left; }
  CopyTurn(const CopyTurn&) = delete;
  CopyTurn& operator=(const CopyTurn&) = delete;
  ~CopyTurn() {
    ++context_.settling_copies_left;
    context_.settling_copy_ended.WakeAll();
  }

 private:
  Context& context_;
};

Task<Status> SettleShard(Term& term, const std::vector<Listing>& listings, ShardKey key) {
  while (term.context.settling_copies_left == 0) {
    co_await term.context.settling_copy_ended.Wait();
    ARK_CO_TRY(term.Check());
  }
  const CopyTurn turn(term.context);
  ShardInfo best = term.context.local.Find(key);
  Term::Member* holder = nullptr;
  for (std::size_t i = 0; i < listings.size(); ++i) {
    const ShardInfo theirs = FindIn(listings[i], key);
    if (term.members[i].required && theirs.version > best.version) {
      best = theirs;
      holder = &term.members[i];
    }
  }
  if (holder != nullptr) ARK_CO_TRY(co_await CopyShard(term, holder, nullptr, best));
  for (std::size_t i = 0; i < listings.size(); ++i) {
    if (term.members[i].required && FindIn(listings[i], key).version != best.version) {
      ARK_CO_TRY(co_await CopyShard(term, nullptr, &term.members[i], best));
    }
  }
  co_return {};
}

}  // namespace

Task<Status> Settle(Term& term) {
  std::vector<Task<Result<Listing>>> asked;
  asked.reserve(term.members.size());
  for (Term::Member& member : term.members) asked.push_back(FenceAndList(term, member));
  co_await term.context.promises.Outlast(*term.context.state->map, term.key);
  ARK_CO_TRY(co_await term.context.local.Drain());

  Listing mine = ListHere(term);
  std::vector<Listing> listings;
  std::set<ShardKey> unsettled;
  for (std::size_t i = 0; i < asked.size(); ++i) {
    Result<Listing> listing = co_await asked[i];
    if (!listing && term.members[i].required) co_return listing.error();
    if (!listing) term.members[i].dropped = true;
    listings.push_back(listing ? std::move(*listing) : Listing());
    if (term.members[i].required) AddDifferences(mine, listings.back(), unsettled);
  }

  TaskWindow window(kCopiesMax);
  for (const ShardKey key : unsettled) {
    const bool healthy = co_await window.Room();
    if (!healthy) break;
    window.Add(SettleShard(term, listings, key));
  }
  ARK_CO_TRY(co_await window.Finish());

  if (!unsettled.empty()) mine = ListHere(term);
  for (std::size_t i = 0; i < listings.size(); ++i) {
    Term::Member& member = term.members[i];
    if (member.required) continue;
    AddDifferences(mine, listings[i], member.missing);
    for (const ShardKey key : member.missing) {
      if (FindIn(listings[i], key).data_blocks > FindIn(mine, key).data_blocks) {
        member.shrinking.insert(key);
      }
    }
  }
  co_return term.Check();
}

}  // namespace ark
