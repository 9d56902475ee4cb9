#include "ark-store/orphans.h"

#include <algorithm>
#include <map>
#include <set>

#include "proto/history/messages.h"
#include "proto/history/removals.h"

namespace ark {
namespace {

constexpr std::size_t kCopies = 2;

// Every store orders the candidates alike, starting at a place that depends on the history.
bool IsMyTurn(const HistoryKey& key, const std::set<std::uint32_t>& holders,
              std::vector<Colleague> candidates) {
  std::erase_if(candidates, [](const Colleague& store) { return store.draining; });
  const std::size_t copies =
      std::erase_if(candidates, [&](const Colleague& store) { return holders.contains(store.id); });
  std::ranges::sort(candidates, {}, &Colleague::id);
  for (std::size_t turn = 0; copies + turn < kCopies && turn < candidates.size(); ++turn) {
    const Colleague& chosen = candidates[(key.volume.value + key.lane + turn) % candidates.size()];
    if (chosen.api == nullptr) return true;
  }
  return false;
}

}  // namespace

Status CopyOrphans(Store& store, const std::vector<Colleague>& stores,
                   const std::function<Feeding(const HistoryKey&)>& feeding) {
  std::map<HistoryKey, std::set<std::uint32_t>> holders;
  std::map<HistoryKey, std::vector<spb::History>> theirs;
  Removals removed;
  std::set<std::uint64_t> in_use;
  Store::Peers peers;
  bool all_takers_answered = true;
  bool all_answered = true;
  for (const Colleague& colleague : stores) {
    Result<spb::QueryReply> reply = Error(ErrorCode::kUnavailable, "the store is down");
    if (colleague.up) reply = colleague.api != nullptr ? colleague.api->Query({}) : store.Query({});
    if (colleague.up && !colleague.draining) ARK_TRY(reply);
    all_answered = all_answered && reply;
    all_takers_answered = all_takers_answered && (reply || colleague.draining);
    if (!reply) continue;
    if (colleague.api != nullptr) peers.push_back(colleague.api);
    removed.Add(*reply);
    for (const spb::History& history : reply->histories()) {
      const HistoryKey key = KeyOf(history.facts(), history.lane());
      if (feeding(key) == Feeding::kNone) holders[key].insert(colleague.id);
      // A store that is no home of it any more gets nothing new, but still follows removals.
      std::vector<spb::History>& others = theirs[key];
      if (colleague.api != nullptr && feeding(key) != Feeding::kElsewhere)
        others.push_back(history);
      for (const spb::Pin& pin : history.pins()) in_use.insert(pin.id());
      for (const spb::Hold& hold : history.holds()) in_use.insert(hold.id());
    }
  }
  Status outcome;
  for (const auto& [key, having] : holders) {
    if (!all_takers_answered || !IsMyTurn(key, having, stores)) continue;
    if (Status copied = store.CopyHistory(key, peers); outcome) outcome = std::move(copied);
  }
  for (const auto& [key, others] : theirs) {
    Status done =
        store.Reconcile(key, others, removed.Of(key), feeding(key) == Feeding::kHere, peers);
    if (outcome) outcome = std::move(done);
  }
  if (all_answered) store.ForgetRemovals(in_use);
  return outcome;
}

}  // namespace ark
