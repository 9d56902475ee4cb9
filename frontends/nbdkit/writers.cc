#include "frontends/nbdkit/writers.h"

#include <cerrno>
#include <chrono>

namespace ark::gateway {
namespace {

// NBD has no handover, so a migrated guest may write here just before its source's QEMU has ended.
constexpr std::chrono::seconds kHandoverLimit(5);
constexpr std::chrono::milliseconds kHandoverPause(20);

Outcome Activate(Disk& disk) {
  const auto deadline = std::chrono::steady_clock::now() + kHandoverLimit;
  for (;; std::this_thread::sleep_for(kHandoverPause)) {
    Outcome outcome = disk.Run(ark_activate);
    if (outcome.error != EBUSY || std::chrono::steady_clock::now() > deadline) return outcome;
  }
}

}  // namespace

Outcome Writers::Join(const std::shared_ptr<Disk>& own, std::shared_ptr<Disk>& writer) {
  const std::uint64_t id = own->id();
  std::unique_lock lock(mutex_);
  settled_.wait(lock, [&] { return !entries_.contains(id) || entries_[id].connections > 0; });
  const auto [entry, is_first] = entries_.try_emplace(id, Entry{own});
  if (is_first) {
    lock.unlock();
    Outcome outcome = Activate(*own);
    lock.lock();
    settled_.notify_all();
    if (!outcome) {
      entries_.erase(entry);
      return outcome;
    }
  }
  ++entry->second.connections;
  writer = entry->second.disk;
  return {};
}

void Writers::Leave(const std::shared_ptr<Disk>& writer) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.find(writer->id());
  if (entry == entries_.end() || entry->second.disk != writer) return;
  if (--entry->second.connections > 0) return;
  lock.unlock();
  writer->Run(ark_deactivate);
  lock.lock();
  entries_.erase(entry);
  settled_.notify_all();
}

void Writers::Retire(const std::shared_ptr<Disk>& writer) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(writer->id());
  if (entry != entries_.end() && entry->second.disk == writer) entries_.erase(entry);
}

}  // namespace ark::gateway
