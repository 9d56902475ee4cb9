#include "client/chunk/keyring.h"

#include <vector>

namespace ark {
namespace {

constexpr Duration kRenewalPeriod = std::chrono::hours(1);
// A revoked host's guests ask for ever.
constexpr Duration kRenewalPause = 100ms;

}  // namespace

Task<Result<Keyring::Hold>> Keyring::Fetch(Wish wish) {
  if (for_connections_ == nullptr) {
    ARK_CO_ASSIGN(for_connections_, co_await Enter(Wish()));
  }
  if (!for_connections_->ticket) co_return Hold();
  if (renewing_.empty()) renewing_ = KeepFresh();
  ARK_CO_ASSIGN(const Hold hold, co_await Enter(wish));
  co_return hold;
}

Task<Result<std::shared_ptr<Keyring::Entry>>> Keyring::Enter(Wish wish) {
  ARK_CO_ASSIGN(const std::optional<Ticket> ticket, co_await source_(wish));
  std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Entry>& slot = entries_[{wish.volume, wish.writer}];
  std::shared_ptr<Entry> entry = slot.lock();
  if (entry == nullptr) slot = entry = std::make_shared<Entry>();
  *entry = {wish, ticket};
  co_return entry;
}

const Ticket* Keyring::Find(VolumeId volume, WriterEpoch writer) const {
  const auto found = entries_.find({volume, writer});
  const std::shared_ptr<Entry> entry = found != entries_.end() ? found->second.lock() : nullptr;
  return entry != nullptr && entry->ticket ? &*entry->ticket : nullptr;
}

void Keyring::NoteRefusal() {
  stale_ = true;
  refused_.WakeAll();
}

Task<> Keyring::KeepFresh() {
  for (;;) {
    if (!stale_) co_await refused_.WaitFor(kRenewalPeriod);
    stale_ = false;
    std::vector<std::shared_ptr<Entry>> held;
    for (const auto& [key, slot] : entries_) {
      if (auto entry = slot.lock()) held.push_back(std::move(entry));
    }
    for (const auto& entry : held) {
      const Result<std::optional<Ticket>> fresh = co_await source_(entry->wish);
      if (fresh && *fresh) entry->ticket = *fresh;
      if (fresh.Is(ErrorCode::kUnavailable)) break;
    }
    held.clear();
    co_await loop_.Sleep(kRenewalPause);
  }
}

}  // namespace ark
