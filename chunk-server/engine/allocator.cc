#include "chunk-server/engine/allocator.h"

#include <algorithm>
#include <functional>

namespace ark::engine {
namespace {

constexpr std::uint32_t kWordBits = 64;
// For a request of this size, fresh ground is worth covering more of the area.
constexpr std::size_t kLargeBlocksMin = 16;
// This much more is covered than is needed, or an eighth of a small disk.
constexpr std::uint64_t kSpareBlocks = 256 * kMiB / kBlockBytes;

std::size_t FirstOf(Mask mask) { return static_cast<std::size_t>(std::countr_zero(mask)); }
Mask BitOf(std::uint64_t index) { return Mask{1} << index % kWordBits; }

struct Holes {
  std::size_t grade = 0;
  Mask starts = 0;  // The bits from which a hole of that grade runs.
};

// Requires a free block.
Holes LongestIn(Mask free) {
  Holes holes{.starts = free};
  for (const unsigned longer : {1U, 1U, 1U, 1U, 1U, 1U, 1U, 8U, 16U, 32U}) {
    const Mask starts = holes.starts & holes.starts >> longer;
    if (starts == 0) break;
    holes = {holes.grade + 1, starts};
  }
  return holes;
}

}  // namespace

void Allocator::WordSet::Insert(std::size_t word) {
  ++members_;
  for (std::vector<Mask>& level : levels_) {
    if (word / kWordBits >= level.size()) level.resize(word / kWordBits + 1);
    level[word / kWordBits] |= BitOf(word);
    word /= kWordBits;
  }
}

void Allocator::WordSet::Erase(std::size_t word) {
  --members_;
  for (std::vector<Mask>& level : levels_) {
    level[word / kWordBits] &= ~BitOf(word);
    word /= kWordBits;
    if (level[word] != 0) break;
  }
}

std::size_t Allocator::WordSet::Next(std::size_t word) const {
  ARK_CHECK(!empty());
  // Climbs until a bit lies ahead, and follows it down.
  std::size_t height = 0;
  for (;;) {
    const std::vector<Mask>& level = levels_.at(height);
    const std::size_t index = word / kWordBits;
    const Mask ahead = index < level.size() ? level[index] & ~(BitOf(word) - 1) : 0;
    if (ahead != 0) {
      word = index * kWordBits + FirstOf(ahead);
      break;
    }
    if (height + 1 < levels_.size()) {
      ++height;
      word = index + 1;
    } else {
      word = index + 1 < level.size() ? (index + 1) * kWordBits : 0;
    }
  }
  while (height-- > 0) word = word * kWordBits + FirstOf(levels_.at(height)[word]);
  return word;
}

void Allocator::SetWord(std::size_t word, Mask free) {
  const Mask old = std::exchange(free_[word], free);
  WordSet* from = old != 0 ? &grades_.at(LongestIn(old).grade) : nullptr;
  WordSet* to = free != 0 ? &grades_.at(LongestIn(free).grade) : nullptr;
  if (from == to) return;
  if (from != nullptr) from->Erase(word);
  if (to != nullptr) to->Insert(word);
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

bool Allocator::IsFree(std::uint64_t block) const {
  return block / kWordBits < free_.size() && (free_[block / kWordBits] & BitOf(block)) != 0;
}

bool Allocator::Mark(Location location) {
  if (location >= blocks_) return false;
  Cover(std::uint64_t{location} + 1);
  if (!IsFree(location)) return false;
  SetWord(location / kWordBits, free_[location / kWordBits] & ~BitOf(location));
  ++taken_;
  return true;
}

std::uint64_t Allocator::LongestHole() const {
  const auto best =
      std::find_if_not(grades_.rbegin(), grades_.rend(), std::mem_fn(&WordSet::empty));
  ARK_CHECK(best != grades_.rend());
  const std::size_t word = best->Next(cursor_ / kWordBits);
  std::uint64_t start = word * kWordBits + FirstOf(LongestIn(free_[word]).starts);
  // It may begin in the word before.
  for (std::uint32_t step = 0; step < kWordBits && start > 0 && IsFree(start - 1); ++step) --start;
  return start;
}

void Allocator::Take(std::span<Entry> entries) {
  ARK_CHECK(entries.size() <= free_blocks());
  taken_ += entries.size();
  const std::uint64_t spare = std::min(kSpareBlocks, blocks_ / 8);
  Cover(2 * taken_ + spare);
  if (entries.size() >= kLargeBlocksMin && grades_.back().empty()) {
    Cover(std::min<std::uint64_t>(free_.size() * kWordBits + entries.size(), 3 * taken_ + spare));
  }
  while (!entries.empty()) {
    if (!IsFree(cursor_)) cursor_ = LongestHole();
    const std::size_t word = cursor_ / kWordBits;
    Mask free = free_[word];
    do {
      free &= ~BitOf(cursor_);
      entries.front().location = static_cast<Location>(cursor_++);
      entries = entries.subspan(1);
    } while (!entries.empty() && cursor_ % kWordBits != 0 && (free & BitOf(cursor_)) != 0);
    SetWord(word, free);
  }
}

void Allocator::Free(Location location) {
  ARK_CHECK(!IsFree(location));
  SetWord(location / kWordBits, free_[location / kWordBits] | BitOf(location));
  --taken_;
}

}  // namespace ark::engine
