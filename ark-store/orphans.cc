#include "ark-store/orphans.h"

#include <algorithm>
#include <map>
#include <set>

#include "proto/history/messages.h"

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
  Store::Peers peers;
  for (const Colleague& colleague : stores) {
    const auto reply = colleague.api != nullptr ? colleague.api->Query({}) : store.Query({});
    if (!reply && colleague.draining) continue;
    ARK_TRY(reply);
    if (colleague.api != nullptr) peers.push_back(colleague.api);
    for (const spb::History& history : reply->histories()) {
      const HistoryKey key = KeyOf(history.facts(), history.lane());
      if (feeding(key) == Feeding::kNone) holders[key].insert(colleague.id);
      if (colleague.api != nullptr) theirs[key].push_back(history);
    }
  }
  Status outcome;
  for (const auto& [key, having] : holders) {
    if (!IsMyTurn(key, having, stores)) continue;
    if (Status copied = store.CopyHistory(key, peers); outcome) outcome = std::move(copied);
  }
  for (const auto& [key, histories] : theirs) {
    if (feeding(key) == Feeding::kElsewhere) continue;
    Status done = store.Reconcile(key, histories, feeding(key) == Feeding::kHere, peers);
    if (outcome) outcome = std::move(done);
  }
  return outcome;
}

}  // namespace ark
