#include "frontends/nbdkit/writers.h"
#include "base/random_id.h"

#include <fmt/core.h>

#include <chrono>
#include <optional>
#include <tuple>
#include <vector>

namespace ark::gateway {
namespace {

// NBD has no handover, so a migrated guest may write here just before its source's QEMU has ended.
constexpr std::chrono::seconds kHandoverLimit(5);
constexpr std::chrono::milliseconds kHandoverPause(20);

Status Activate(Disk& disk, std::uint64_t tenure, bool resume) {
  const auto deadline = std::chrono::steady_clock::now() + kHandoverLimit;
  for (;; std::this_thread::sleep_for(kHandoverPause)) {
    Status outcome = disk.Run([&](ark_volume* volume, ark_callback* done, void* context) {
      ark_activate_as(volume, tenure, resume ? ARK_ACTIVATE_RESUME : 0, done, context);
    });
    if (!outcome.Is(ErrorCode::kBusy) || std::chrono::steady_clock::now() > deadline) {
      return outcome;
    }
  }
}

Error Superseded(const NbdClaim& claim) {
  return {ErrorCode::kFenced,
          fmt::format("the volume has had another writer since {} last wrote it; stop that "
                      "client, and run 'ark nbd release {}'",
                      claim.client.Describe(), claim.volume)};
}

// The claim whose tenure the client must continue, if any.
Result<std::optional<NbdClaim>> FindBond(const std::string& ark_dir, const std::string& name,
                                         const NbdClient& client) {
  ARK_ASSIGN(const std::vector<NbdClaim> claims, ListClaims(ark_dir, name));
  std::optional<NbdClaim> bond;
  for (const NbdClaim& claim : claims) {
    if (!claim.Binds(client)) continue;
    if (claim.tenure == 0 || (bond && bond->tenure != claim.tenure)) return Superseded(claim);
    bond = claim;
  }
  return bond;
}

}  // namespace

// A guest shares its disk with no other process, just as through the native driver.
Status Writers::AwaitTurn(std::unique_lock<std::mutex>& lock, std::uint64_t id,
                          const NbdClient& client) {
  const auto deadline = std::chrono::steady_clock::now() + kHandoverLimit;
  for (;;) {
    settled_.wait(lock, [&] { return !entries_.contains(id) || !entries_[id].clients.empty(); });
    if (!entries_.contains(id)) return {};
    const NbdClient& holder = *entries_[id].clients.begin();
    if (holder == client || (!holder.IsGuest() && !client.IsGuest())) return {};
    if (std::chrono::steady_clock::now() >= deadline) {
      return Error(ErrorCode::kBusy,
                   fmt::format("the volume is in use by {}; stop that first", holder.Describe()));
    }
    settled_.wait_until(lock, deadline);
  }
}

Result<Writers::Seat> Writers::Join(const std::shared_ptr<Disk>& own, const std::string& name,
                                    const NbdClient& client) {
  std::unique_lock lock(mutex_);
  ARK_TRY(AwaitTurn(lock, own->id(), client));
  ARK_ASSIGN(const std::optional<NbdClaim> bond, FindBond(ark_dir_, name, client));
  const auto [entry, is_first] =
      entries_.try_emplace(own->id(), Entry{own, bond ? bond->tenure : RandomId()});
  Seat seat{entry->second.disk, {name, client, entry->second.tenure}};
  if (bond && bond->tenure != seat.claim.tenure) return Superseded(*bond);
  if (is_first) {
    lock.unlock();
    const Status activated = Activate(*own, seat.claim.tenure, bond.has_value());
    lock.lock();
    settled_.notify_all();
    if (!activated) {
      entries_.erase(entry);
      return bond && activated.Is(ErrorCode::kFenced) ? Superseded(*bond) : activated.error();
    }
  }
  entry->second.clients.insert(client);
  const bool has_claim = claimed_.contains({name, client}) || (bond && bond->client == client);
  claimed_.emplace(name, client);
  const Status saved = has_claim ? Status() : SaveClaim(ark_dir_, seat.claim);
  if (saved) return seat;
  lock.unlock();
  Leave(seat);
  return saved.error();
}

void Writers::Leave(const Seat& seat) {
  std::unique_lock lock(mutex_);
  const std::pair claimant(seat.claim.volume, seat.claim.client);
  claimed_.erase(claimed_.find(claimant));
  if (!claimed_.contains(claimant)) std::ignore = RemoveClaim(ark_dir_, seat.claim);
  const auto entry = entries_.find(seat.disk->id());
  if (entry == entries_.end() || entry->second.disk != seat.disk) return;
  std::multiset<NbdClient>& clients = entry->second.clients;
  clients.erase(clients.find(seat.claim.client));
  if (!clients.empty()) return;
  lock.unlock();
  std::ignore = seat.disk->Run(ark_deactivate);
  lock.lock();
  entries_.erase(entry);
  settled_.notify_all();
}

void Writers::Retire(const Seat& seat) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(seat.disk->id());
  if (entry == entries_.end() || entry->second.disk != seat.disk) return;
  entries_.erase(entry);
  settled_.notify_all();
}

void Writers::Stop() {
  std::vector<std::jthread> seals;
  const std::lock_guard lock(mutex_);
  seals.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) {
    seals.emplace_back([disk = entry.disk] { std::ignore = disk->Run(ark_deactivate); });
  }
}

}  // namespace ark::gateway
