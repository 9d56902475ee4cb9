#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "chunk-server/engine/record.h"

namespace ark::engine {

// Hands out the blocks of the data area. Nothing of it is stored: recovery marks what the index
// uses.
//
// It sweeps round the low end of the area, over two to three times what is taken. Neighbouring
// requests so get neighbouring blocks, which have had the longest time to come free together, and
// memory grows with the data rather than with the disk.
class Allocator {
 public:
  explicit Allocator(std::uint64_t blocks) : blocks_(blocks) {}

  std::uint64_t free_blocks() const { return blocks_ - taken_; }
  // False if the block is taken already, or does not exist.
  bool Mark(Location location);
  // Sets each entry's location. Requires that many free blocks.
  void Take(std::span<Entry> entries);
  void Free(Location location);

 private:
  // A set of word numbers.
  class WordSet {
   public:
    void Put(std::size_t word, bool member);
    bool empty() const { return members_ == 0; }
    // The first member at or after `word`, wrapping round. Requires that there is one.
    std::size_t Next(std::size_t word) const;

   private:
    std::vector<Mask> bits_;
    std::size_t members_ = 0;
  };

  void Cover(std::uint64_t blocks);
  void SetWord(std::size_t word, Mask free);

  std::uint64_t blocks_;
  std::uint64_t taken_ = 0;
  std::vector<Mask> free_;  // A bit for each block in the sweep.
  WordSet some_free_;
  WordSet all_free_;
  std::uint64_t cursor_ = 0;  // A block.
};

}  // namespace ark::engine
