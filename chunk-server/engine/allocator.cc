#include "chunk-server/engine/allocator.h"

#include <algorithm>

namespace ark::engine {
namespace {

constexpr std::uint32_t kWordBits = 64;
// A request of this size looks for wholly free words, instead of filling holes.
constexpr std::size_t kRunBlocksMin = 16;
// The sweep covers this much more than it needs, or an eighth of a small disk.
constexpr std::uint64_t kSweepSpareBlocks = 256 * kMiB / kBlockBytes;

std::size_t FirstOf(Mask mask) { return static_cast<std::size_t>(std::countr_zero(mask)); }

}  // namespace

void Allocator::WordSet::Put(std::size_t word, bool member) {
  if (word / kWordBits >= bits_.size()) bits_.resize(word / kWordBits + 1);
  Mask& bits = bits_[word / kWordBits];
  const Mask bit = Mask{1} << word % kWordBits;
  if (((bits & bit) != 0) == member) return;
  bits ^= bit;
  members_ = member ? members_ + 1 : members_ - 1;
}

std::size_t Allocator::WordSet::Next(std::size_t word) const {
  ARK_CHECK(!empty());
  std::size_t index = word / kWordBits;
  Mask bits = index < bits_.size() ? bits_[index] & ~Mask{0} << word % kWordBits : 0;
  while (bits == 0) {
    if (++index >= bits_.size()) index = 0;
    bits = bits_[index];
  }
  return index * kWordBits + FirstOf(bits);
}

void Allocator::SetWord(std::size_t word, Mask free) {
  free_[word] = free;
  some_free_.Put(word, free != 0);
  all_free_.Put(word, free == ~Mask{0});
}

void Allocator::Cover(std::uint64_t blocks) {
  const std::size_t words = DivideUp(std::min(blocks, blocks_), kWordBits);
  if (words > free_.capacity()) free_.reserve(words + words / 8);
  while (free_.size() < words) {
    const std::uint64_t left = blocks_ - free_.size() * kWordBits;
    free_.push_back(0);
    SetWord(free_.size() - 1, left >= kWordBits ? ~Mask{0} : (Mask{1} << left) - 1);
  }
}

bool Allocator::Mark(Location location) {
  if (location >= blocks_) return false;
  Cover(std::uint64_t{location} + 1);
  const std::size_t word = location / kWordBits;
  const Mask bit = Mask{1} << location % kWordBits;
  if ((free_[word] & bit) == 0) return false;
  SetWord(word, free_[word] & ~bit);
  ++taken_;
  return true;
}

void Allocator::Take(std::span<Entry> entries) {
  ARK_CHECK(entries.size() <= free_blocks());
  taken_ += entries.size();
  const std::uint64_t spare = std::min(kSweepSpareBlocks, blocks_ / 8);
  Cover(2 * taken_ + spare);
  while (!entries.empty()) {
    std::size_t word = cursor_ / kWordBits;
    // Holes just behind the cursor wait for the next round, when they will be larger.
    Mask usable = word < free_.size() ? free_[word] & ~Mask{0} << cursor_ % kWordBits : 0;
    const bool open_ahead = usable == ~Mask{0} << cursor_ % kWordBits;
    const bool large = entries.size() >= kRunBlocksMin;
    // Small writes have left only holes. Fresh ground is worth a wider sweep.
    if (large && all_free_.empty()) {
      Cover(std::min<std::uint64_t>(free_.size() * kWordBits + entries.size(), 3 * taken_ + spare));
    }
    const bool wants_run = large && !open_ahead && !all_free_.empty();
    if (usable == 0 || wants_run) {
      word = wants_run ? all_free_.Next(word) : some_free_.Next(word + 1);
      usable = free_[word];
    }
    Mask left = usable;
    for (; left != 0 && !entries.empty(); left &= left - 1) {
      entries.front().location = static_cast<Location>(word * kWordBits + FirstOf(left));
      cursor_ = std::uint64_t{entries.front().location} + 1;
      entries = entries.subspan(1);
    }
    SetWord(word, free_[word] & ~(usable ^ left));
  }
}

void Allocator::Free(Location location) {
  const std::size_t word = location / kWordBits;
  const Mask bit = Mask{1} << location % kWordBits;
  ARK_CHECK((free_[word] & bit) == 0);
  SetWord(word, free_[word] | bit);
  --taken_;
}

}  // namespace ark::engine
