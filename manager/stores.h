#pragma once

// Which stores are the homes of which lanes.

#include <cstdint>
#include <map>
#include <vector>

#include "manager/records.h"

namespace ark {

class Leader;

// Whether the history of a volume that exists relies on the store.
bool IsHome(const Records& records, std::uint32_t store);

// Changes whenever the stores, or the homes of any lane, do.
std::uint64_t DigestOfHomes(const Records& records);

// Gives each lane two homes, on different hosts where it can, among the stores that are home to the
// fewest lanes. A new home copies the past from the old ones by itself. One that is draining stays
// a home, and so keeps getting new history, until the others have all of it.
class HomePlanner {
 public:
  explicit HomePlanner(const Leader& leader);

  // For a new volume: chooses how many lanes it has for life, unless it has inherited some.
  void Place(v1::VolumeRecord& volume);
  // Whether there is nothing to do for the volume until the set of stores changes.
  bool Settled(const v1::VolumeRecord& volume) const;
  // Returns whether it changed the homes.
  bool Review(v1::VolumeRecord& volume);

 private:
  bool Takes(std::uint32_t store) const;
  std::size_t HomesWanted() const;
  bool Fill(v1::LaneHomes& lane);
  bool HasAll(std::uint32_t store, const v1::VolumeRecord& volume) const;

  const Leader& leader_;
  const Records& records_;
  std::vector<std::uint32_t> takers_;          // Neither draining nor removed.
  std::map<std::uint32_t, std::size_t> load_;  // Counted when first needed.
};

}  // namespace ark
