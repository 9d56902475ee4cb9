#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "chunk-server/engine/record.h"

namespace ark::engine {

// Hands out the blocks of the data area. Nothing of it is stored: recovery marks what the index
// uses.
//
// It fills the longest hole first, and leaves short ones to grow. That makes the fewest device
// writes of a batch, and sequential writes undo the fragments that random ones left. It keeps to
// the low end of the area, two to three times what is taken, so that memory grows with the data
// rather than with the disk.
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
    void Insert(std::size_t word);
    void Erase(std::size_t word);
    bool empty() const { return members_ == 0; }
    // The first member at or after `word`, wrapping round. Requires that there is one.
    std::size_t Next(std::size_t word) const;

   private:
    // A bit for each member, and then a bit for each word of the level below that has any.
    std::array<std::vector<Mask>, 3> levels_;
    std::size_t members_ = 0;
  };
  static constexpr std::size_t kGrades = 11;

  bool IsFree(std::uint64_t block) const;
  std::uint64_t LongestHole() const;
  void Cover(std::uint64_t blocks);
  void SetWord(std::size_t word, Mask free);

  std::uint64_t blocks_;
  std::uint64_t taken_ = 0;
  std::vector<Mask> free_;  // A bit for each block that is covered.
  // The words, by the length of their longest hole: 1 to 8, then from 16, from 32, and 64.
  std::array<WordSet, kGrades> grades_;
  std::uint64_t cursor_ = 0;  // The block after the last one taken.
};

}  // namespace ark::engine
