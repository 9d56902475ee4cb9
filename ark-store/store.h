#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "ark-store/pace.h"
#include "ark-store/shelf.h"
#include "proto/blocks.h"
#include "proto/history/store_api.h"

namespace ark {

class VolumeHistory;
namespace v1::store {
class History;
class Manifest;
}  // namespace v1::store

// An open point. Merges do not disturb it. Used by one thread at a time.
class PointReader {
 public:
  virtual ~PointReader() = default;
  // The blocks that `range` touches. kCorrupt if what is stored for them is damaged.
  virtual Result<Blocks> Read(ByteRange range) = 0;
  // Ascending extents without gaps from the start of `range`: at least one, and perhaps not all.
  virtual Result<std::vector<PointExtent>> Extents(ByteRange range) = 0;
  virtual void DropCaches() = 0;
};

struct StoreHealth {
  std::uint64_t used_bytes = 0;
  std::uint64_t capacity_bytes = 0;
  std::vector<std::string> problems{};
  std::vector<std::string> work{};  // What `ark wait` waits for.
};

// All of a store's logic. It starts no thread, and reaches the world only through its folders and
// clock. Every call is safe on any thread.
class Store final : public StoreApi {
 public:
  using Peers = std::vector<std::shared_ptr<StoreApi>>;
  using Connector = std::function<std::shared_ptr<StoreApi>(const std::string& address)>;

  // Recovers from whatever a crash left. A history that cannot be read is reported, not fatal.
  static Result<std::unique_ptr<Store>> Load(StoreOptions options);
  explicit Store(StoreOptions options);
  ~Store() override;

  Result<StreamPosition> Open(const VolumeFacts& facts, std::uint32_t lane) override;
  Result<StreamPosition> Append(const HistoryKey& key, std::uint64_t serial,
                                std::span<const std::string> batches) override;
  Result<spb::QueryReply> Query(const spb::QueryRequest& request) override;
  Status Keep(const spb::KeepRequest& request) override;
  Result<spb::VerifyReply> Verify(const spb::VerifyRequest& request) override;
  Result<spb::DiffReply> Diff(const spb::DiffRequest& request) override;
  Result<spb::FetchReply> Fetch(const spb::FetchRequest& request) override;

  Result<std::unique_ptr<PointReader>> OpenPoint(const HistoryKey& key, Stamp stamp);
  // For the volume's histories that exist here.
  Status Learn(const VolumeFacts& facts);
  StoreHealth Health() const;
  bool IsLocked(const HistoryKey& key) const;
  // For the store's own administrator. Returns how many histories have the name.
  Result<std::uint32_t> ShortenLock(const std::string& name, Duration lock);
  // Leaves only the ids of snapshots among those that `request` removes.
  void DropHoldIds(spb::KeepRequest& request) const;

  // Call every second or so: histories age by it.
  void Tick();
  // One bounded step of expiry or merging for each history. True if any had work. It is behind
  // once some history has had work for a whole step of its expiry, and ignores `pace` while space
  // is short.
  bool MergeStep(const Pace& pace = {});
  // Mends or rebuilds, from the other stores, histories that need it. It may take long.
  void Heal(const Peers& peers);
  // Checks the histories whose turn it is. It may take days, and holds up nothing else.
  void Patrol(const Peers& peers, const Pace& pace);
  // Takes a copy of a history that this store lacks. It may take long.
  Status CopyHistory(const HistoryKey& key, const Peers& peers);
  // See reconcile.h. It does nothing for a history that this store lacks.
  Status Reconcile(const HistoryKey& key, std::span<const spb::History> theirs,
                   const std::set<std::uint64_t>& removed, bool fed, const Peers& peers);
  // Forgets the removals of expired histories, but for ids that some store still has `in_use`.
  void ForgetRemovals(const std::set<std::uint64_t>& in_use);
  // Saves what is only in memory, before stopping.
  void Flush();
  // Makes long calls return early.
  void Stop() { stopping_ = true; }

  // Set these before other threads call: what queries give as the data-path address, and how Verify
  // reaches the peers that it is told of.
  void set_data_address(std::string address) { data_address_ = std::move(address); }
  void set_connector(Connector connector) { connector_ = std::move(connector); }

 private:
  using HistoryList = std::vector<std::shared_ptr<VolumeHistory>>;

  Status LoadHistories();
  // For an erased history.
  void Retire(VolumeHistory& history);
  Result<std::shared_ptr<VolumeHistory>> Find(const HistoryKey& key) const;
  // With the name, or all for the empty one.
  HistoryList Named(const std::string& name = {}) const;
  void RecoverUnreadable(const Peers& peers, spb::VerifyReply& report);

  Shelf shelf_;
  std::string data_address_;
  Connector connector_;
  std::atomic<bool> stopping_ = false;
  // As of the last Tick().
  std::atomic<bool> tight_ = false;
  std::atomic<bool> behind_ = false;
  std::mutex creation_mutex_;
  std::mutex recovery_mutex_;
  mutable std::mutex mutex_;
  std::map<HistoryKey, std::shared_ptr<VolumeHistory>> histories_;
  std::map<HistoryKey, Error> unreadable_;
  std::set<HistoryKey> arriving_;
  std::map<HistoryKey, std::shared_ptr<const spb::Manifest>> erased_;  // Those with removals.
  std::map<HistoryKey, BootTime> merged_by_;  // When each is behind, unless it runs out of work.
  std::deque<std::pair<BootTime, std::uint64_t>> usage_;  // Of the last hour, oldest first.
};

}  // namespace ark
