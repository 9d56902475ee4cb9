#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "ark-store/segment.h"
#include "ark-store/shelf.h"
#include "ark-store/twin_file.h"
#include "ark-store/view.h"

namespace ark {

std::shared_ptr<const Table> OpenTable(const Shelf& shelf, const HistoryKey& key,
                                       const spb::TableInfo& info);
// Removes the files of a history whose manifest says that it is erased. The manifest stays if it
// has removals to tell other stores of.
Status RemoveErased(const Shelf& shelf, const spb::Manifest& manifest);

// Background work calls this between small pieces, and may be held up in it. True if it is giving
// way to guests just now.
using GiveWay = std::function<bool()>;

// What one store holds of one lane of one volume: a manifest, the tables that it lists, and an open
// segment. Safe on any thread.
//
// Crash safety: a file is durable before a manifest names it, and is removed only once both copies
// of the manifest have stopped naming it. Between manifests, only the open segment grows.
class VolumeHistory {
 public:
  // The history at one moment. The manifest's state is current, and the open segment is a table.
  struct Contents {
    spb::Manifest manifest;
    TableList tables;
  };
  // Changes a manifest whose state is current, or gives an error to leave it as it is.
  using Editor = std::function<Status(spb::Manifest&, const TableList&)>;

  static Result<std::shared_ptr<VolumeHistory>> Create(Shelf& shelf, const spb::Facts& facts,
                                                       std::uint32_t lane);
  // kNotFound if its creation never finished.
  static Result<std::shared_ptr<VolumeHistory>> Load(Shelf& shelf, const HistoryKey& key);
  // Holds nothing, and is good only for Replace().
  VolumeHistory(Shelf& shelf, const HistoryKey& key, std::uint64_t next_number = 1);
  VolumeHistory(const VolumeHistory&) = delete;
  VolumeHistory& operator=(const VolumeHistory&) = delete;
  ~VolumeHistory();

  const HistoryKey& key() const { return key_; }
  Shelf& shelf() const { return shelf_; }
  std::string name() const;
  // Whether the manifest names the table.
  bool Uses(std::uint64_t number) const;

  Status Learn(const spb::Facts& facts);
  Result<StreamPosition> Position() const;
  Result<StreamPosition> Append(std::uint64_t serial, std::span<const std::string> batches);
  spb::History Describe(const spb::QueryRequest& request);
  // kOutOfRange unless `stamp` is a point.
  Result<View> OpenView(Stamp stamp, Stamp after = {});
  Contents Snapshot();
  // Looks at the manifest and the current state, in place.
  void Inspect(
      const std::function<void(const spb::Manifest&, const spb::StreamState&)>& look) const;

  // With `close_segment`, every record so far is put in a table first; only then may the editor
  // change the state. Tables that it drops are removed.
  Status Edit(const Editor& editor, bool close_segment = false);
  Status Keep(const spb::KeepRequest& request);
  // Becomes another store's history, whose tables have been copied to files of this one. kStale if
  // that would lose a snapshot.
  Status Replace(const spb::Manifest& copy);
  // Gives up what lay past the damage in the open segment, so that protection can resume.
  Status CutAtDamage();
  // Rewrites the manifest's copies if any is bad, and returns how many were.
  Result<int> MendManifest();
  std::uint64_t ReserveTableNumber();

  // Call several times a second: counts the history's age, and now and then saves it and the ticks.
  void Age();
  // Saves them now.
  Status Flush();
  std::size_t index_items() const;

  // Why some of the newest records are unreadable. Until that is mended, it takes no appends.
  std::optional<Error> damage() const;
  // What an operator should know; the empty text clears it.
  enum class Concern : std::uint8_t { kAppends, kMerging, kDamage, kCopies };
  void SetTrouble(Concern concern, const std::string& text);
  std::string trouble() const;
  // A read met damage, so the history should be checked soon. Taking the suspicion clears it.
  void Suspect() { suspect_ = true; }
  bool TakeSuspicion() { return suspect_.exchange(false); }
  // False for a while after merging failed.
  bool MayMerge() const;
  // Held by whoever merges, checks or replaces tables, for as long as that takes.
  std::mutex& upkeep_mutex() { return upkeep_mutex_; }
  // Takes that mutex, and has a merge that holds it hurry.
  std::unique_lock<std::mutex> AwaitUpkeep();
  bool upkeep_awaited() const { return upkeep_waiters_ > 0; }

 private:
  // These need the mutex.
  spb::Manifest Draft() const;
  Status Commit(spb::Manifest next);
  Status Settle();
  void Adopt(spb::Manifest next);
  Status OpenSegment();
  Status CloseSegment(spb::Manifest& next);
  Status Write(std::vector<ParsedBatch> batches);
  Status SaveTicks();
  void Confirm(const spb::Facts& facts);
  TableList Tables();
  void Account();

  Shelf& shelf_;
  const HistoryKey key_;
  std::mutex upkeep_mutex_;
  std::atomic<int> upkeep_waiters_ = 0;
  std::atomic<bool> suspect_ = false;
  mutable std::mutex mutex_;
  TwinFile manifest_file_;
  spb::Manifest manifest_;
  // A commit failed, so the files may hold it or not. Nothing else changes until that is settled.
  bool unsettled_ = false;
  std::map<std::uint64_t, std::shared_ptr<const Table>> tables_;
  std::optional<Segment> segment_;
  spb::StreamState state_;
  std::string last_append_;  // Identifies it, so that a repeat is recognised.
  // The state knows of a tick that is not in the files.
  std::optional<WallTime> unsaved_tick_;
  BootTime aged_at_;
  BootTime written_at_;
  BootTime ticks_saved_at_;
  BootTime merge_failed_at_;
  std::int64_t saved_age_ = 0;
  std::uint64_t table_bytes_ = 0;      // Without those that are shared with a parent.
  std::uint64_t accounted_bytes_ = 0;  // Of the open segment.
  std::map<Concern, std::string> troubles_;
};

}  // namespace ark
