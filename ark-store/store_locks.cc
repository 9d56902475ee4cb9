// The part of Store that decides who may undo a lock or a hold.

#include <fmt/core.h>

#include <algorithm>

#include "ark-store/store.h"
#include "ark-store/volume_history.h"
#include "proto/history/messages.h"

namespace ark {

bool Store::IsLocked(const HistoryKey& key) const {
  bool locked = false;
  if (const auto history = Find(key)) {
    (*history)->Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
      locked = manifest.lock() > 0;
    });
  }
  return locked;
}

Result<std::uint32_t> Store::ShortenLock(const std::string& name, Duration lock) {
  const HistoryList histories = name.empty() ? HistoryList() : Named(name);
  if (histories.empty()) {
    return Error(ErrorCode::kNotFound, fmt::format("this store has no history of '{}'", name));
  }
  for (const auto& history : histories) {
    ARK_TRY(history->Edit([lock](spb::Manifest& manifest, const TableList& /*tables*/) {
      manifest.set_lock(std::min<std::int64_t>(manifest.lock(), lock.count()));
      return Status();
    }));
  }
  return static_cast<std::uint32_t>(histories.size());
}

void Store::DropHoldIds(spb::KeepRequest& request) const {
  const auto history = Find(FromMessage(request.key()));
  if (!history) return;
  (*history)->Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
    auto& ids = *request.mutable_removed();
    const auto is_hold = [&](std::uint64_t id) {
      return std::ranges::count(manifest.holds(), id, &spb::Hold::id) > 0;
    };
    ids.erase(std::remove_if(ids.begin(), ids.end(), is_hold), ids.end());
  });
}

}  // namespace ark
