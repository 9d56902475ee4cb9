#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

using SharedBatch = std::shared_ptr<const std::string>;

// A state that the disk really had: every change up to `stamp` has finished.
struct Place {
  Stamp stamp{};
  std::uint64_t size = 0;
  WallTime time{};
  bool sealed = false;  // The epoch has no more changes.
};

// What all of an agent's feeds may hold, and what they do.
struct FeedBudget {
  std::string spool_folder{};
  std::uint64_t memory_bytes_max = 64 * kMiB;  // For one volume; four times that for all.
  std::uint64_t spool_bytes_max = kGiB;        // Likewise.
  std::uint64_t memory_bytes = 0;
  std::uint64_t spool_bytes = 0;
};

// The history of one volume that some store still lacks, in numbered entries. The oldest move from
// memory to a spool file, and are dropped when that is full. None of it outlives the process: what
// a store does not have is found again from the stamps on the disk.
class Feed {
 public:
  // One lane's batch.
  struct Part {
    std::size_t bytes = 0;
    std::uint32_t crc32c = 0;  // Once spooled.
    SharedBatch batch{};       // Until spooled.
  };
  struct Entry {
    // If that is not where the previous entry ended, changes are missing, for `reason`.
    Place from;
    Place to{};
    const char* reason = nullptr;
    std::size_t bytes = 0;       // Of its batches; zero if it only marks a place.
    std::uint64_t position = 0;  // The bytes of all batches before it.
    std::vector<Part> parts{};
  };

  Feed(FeedBudget& budget, std::uint32_t lanes) : budget_(budget), lanes_(lanes) {}
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;
  ~Feed() { DropBefore(end()); }

  // The records that lead from the tail to `to`, as a batch for each lane.
  void Append(std::vector<std::string> batches, const Place& to);
  // Moves the tail without saying what happened on the way.
  void Jump(const Place& to, const char* reason);
  void DropBefore(std::uint64_t number);

  std::uint32_t lanes() const { return lanes_; }
  std::uint64_t begin() const { return begin_; }
  std::uint64_t end() const { return begin_ + entries_.size(); }
  const Entry& at(std::uint64_t number) const { return entries_[number - begin_]; }
  // Where the last entry ends. Nothing before the first Jump().
  const std::optional<Place>& tail() const { return tail_; }
  // Where entry `number` starts; the tail for end().
  const Place& PlaceAt(std::uint64_t number) const {
    return number == end() ? *tail_ : at(number).from;
  }
  std::uint64_t BytesFrom(std::uint64_t number) const {
    return number == end() ? 0 : appended_bytes_ - at(number).position;
  }
  Result<SharedBatch> Load(std::uint64_t number, std::uint32_t lane) const;

 private:
  void Push(Entry entry, const Place& to);
  Status Spill(Entry& entry);

  FeedBudget& budget_;
  std::uint32_t lanes_;
  std::deque<Entry> entries_;
  std::uint64_t begin_ = 0;
  std::uint64_t spilled_ = 0;  // Entries before this one are in the spool.
  std::uint64_t appended_bytes_ = 0;
  std::optional<Place> tail_;
  Fd spool_;
  std::uint64_t spool_origin_ = 0;  // The position that the file starts at.
};

}  // namespace ark
