#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/history/batch.h"

namespace ark {

// The first offset from `offset` on that belongs to `lane`.
std::uint64_t NextInLane(std::uint64_t offset, std::uint32_t lane, std::size_t lanes);

// Deals one volume's records into a batch for each of its lanes. A lane is told of each change that
// passes it by with a skip, so that one moment has the same stamp in every lane.
class LaneBatches {
 public:
  explicit LaneBatches(std::uint32_t lanes) : lanes_(lanes) {}

  // Requires !full().
  void Add(const Record& record, Bytes data);
  bool empty() const { return records_ == 0; }
  bool full() const;
  // Leaves it empty.
  std::vector<std::string> Finish();

 private:
  std::vector<BatchBuilder> lanes_;
  std::size_t records_ = 0;
  std::size_t data_bytes_ = 0;
};

}  // namespace ark
