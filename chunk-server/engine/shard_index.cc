#include "chunk-server/engine/shard_index.h"

#include <algorithm>
#include <array>

namespace ark::engine {
namespace {

// Pages grow and shrink in steps of this many entries.
constexpr std::uint64_t kEntriesStep = 4;

std::size_t ImageBytesOf(Mask data, Mask zero) {
  return (data | zero) == 0 ? 0 : EncodedPageBytes(data, zero);
}

// A shard is charged for its first pages from the start, so that zeroing 1 MiB never adds memory.
constexpr std::uint32_t kPrepaidPages = 4;
constexpr std::size_t kShardMemory = 608;

constexpr std::size_t MemoryOf(std::uint32_t number, Mask data, Mask zero) {
  constexpr std::size_t kHeapHeaderBytes = 16;
  // The vector may be half empty.
  const std::size_t slot = number < kPrepaidPages || (data | zero) == 0 ? 0 : 2 * sizeof(Page);
  if (data == 0) return slot;
  const std::size_t room = RoundUp(static_cast<std::uint64_t>(std::popcount(data)), kEntriesStep);
  // The allocator has up to three bits for each block.
  return slot + kHeapHeaderBytes + room * sizeof(Entry) + room * 3 / 8;
}
static_assert(kShardMemory + kPrepaidPages * MemoryOf(0, ~Mask{0}, 0) == ShardIndex::kMemoryPerMiB);

Mask LowestOf(Mask mask) { return mask & (~mask + 1); }

// The common case: data replaces data, and no entry moves.
void OverwriteEntries(Page& page, const PageView& change, Vector<Location>& replaced) {
  const Entry* next = change.first_entry;
  for (Mask rest = change.data; rest != 0; rest &= rest - 1) {
    Entry& entry = page.entries[CountOf(page.data & (LowestOf(rest) - 1))];
    replaced.push_back(entry.location);
    entry = *next++;
  }
}

void MergeEntries(Page& page, const PageView& change, Mask changed, Vector<Location>& replaced) {
  std::array<Entry, kPageBlocks> merged;
  std::size_t count = 0;
  const Entry* old = page.entries.get();
  const Entry* fresh = change.first_entry;
  for (Mask rest = page.data | change.data; rest != 0; rest &= rest - 1) {
    const Mask bit = LowestOf(rest);
    if ((changed & bit) == 0) {
      merged[count++] = *old++;
      continue;
    }
    if ((page.data & bit) != 0) replaced.push_back(old++->location);
    if ((change.data & bit) != 0) merged[count++] = *fresh++;
  }
  if (const std::size_t room = RoundUp(count, kEntriesStep);
      room != RoundUp(CountOf(page.data), kEntriesStep)) {
    page.entries.reset(room == 0 ? nullptr : new Entry[room]);
  }
  std::copy_n(merged.begin(), count, page.entries.get());
}

}  // namespace

std::span<const Page> Shard::PagesFrom(std::uint32_t number) const {
  return {std::ranges::lower_bound(pages, number, {}, &Page::number), pages.end()};
}

PageView Shard::PageAt(std::uint32_t number) const {
  const std::span<const Page> from = PagesFrom(number);
  return !from.empty() && from[0].number == number ? from[0].view() : PageView{.number = number};
}

const Shard* ShardIndex::Find(ShardKey key) const {
  const auto found = shards_.find(key);
  return found == shards_.end() ? nullptr : &found->second;
}

const Shard* ShardIndex::From(ShardKey key) const {
  const auto found = by_key_.lower_bound(key);
  return found == by_key_.end() ? nullptr : &*found;
}

std::vector<ShardInfo> ShardIndex::ListByKey(ShardKey first, std::size_t limit) const {
  std::vector<ShardInfo> list;
  for (auto next = by_key_.lower_bound(first); next != by_key_.end() && list.size() < limit;
       ++next) {
    list.push_back(next->info);
  }
  return list;
}

std::vector<ShardInfo> ShardIndex::ListByHash(PoolId pool, HashRange hashes,
                                              std::optional<ShardKey> after,
                                              std::size_t limit) const {
  auto next = after && PlacementHash(*after) >= hashes.first
                  ? by_hash_.upper_bound(HashOrder(pool, PlacementHash(*after), *after))
                  : by_hash_.lower_bound(HashOrder(pool, hashes.first, ShardKey{}));
  std::vector<ShardInfo> list;
  for (; next != by_hash_.end() && list.size() < limit; ++next) {
    if (PoolOf(next->info.key.volume) != pool || next->hash > hashes.last) break;
    list.push_back(next->info);
  }
  return list;
}

ShardIndex::Growth ShardIndex::GrowthOf(const Record& record) const {
  const Shard* shard = Find(record.header.key);
  Growth growth;
  if (shard == nullptr)
    growth = {.image_bytes = sizeof(RecordHeader), .memory_bytes = kShardMemory};
  record.ForEachChange([&](const PageView& change, Mask changed) {
    const PageView old = shard != nullptr ? shard->PageAt(change.number) : PageView{};
    const Mask data = (old.data & ~changed) | change.data;
    const Mask zero = (old.zero & ~changed) | change.zero;
    growth.data_blocks += std::popcount(data) - std::popcount(old.data);
    growth.image_bytes += static_cast<std::int64_t>(ImageBytesOf(data, zero)) -
                          static_cast<std::int64_t>(ImageBytesOf(old.data, old.zero));
    growth.memory_bytes += static_cast<std::int64_t>(MemoryOf(change.number, data, zero)) -
                           static_cast<std::int64_t>(MemoryOf(change.number, old.data, old.zero));
  });
  return growth;
}

void ShardIndex::Apply(const Record& record, Vector<Location>& replaced) {
  if (record.header.kind == RecordKind::kRemove) {
    Remove(record.header.key, replaced);
    return;
  }
  Shard& shard = FindOrCreate(record.header.key);
  shard.info.version = record.header.version;
  shard.info.stamp = record.header.stamp;
  record.ForEachChange(
      [&](const PageView& change, Mask changed) { Change(shard, change, changed, replaced); });
  if (shard.pages.empty()) shard.pages.shrink_to_fit();
}

Shard& ShardIndex::FindOrCreate(ShardKey key) {
  const auto [found, created] = shards_.try_emplace(key);
  Shard& shard = found->second;
  if (created) {
    shard.info.key = key;
    shard.hash = PlacementHash(key);
    by_key_.insert(shard);
    by_hash_.insert(shard);
    image_bytes_ += sizeof(RecordHeader);
    memory_bytes_ += kShardMemory;
  }
  return shard;
}

void ShardIndex::Change(Shard& shard, const PageView& change, Mask changed,
                        Vector<Location>& replaced) {
  auto page = std::ranges::lower_bound(shard.pages, change.number, {}, &Page::number);
  if (page == shard.pages.end() || page->number != change.number) {
    if ((change.data | change.zero) == 0) return;
    page = shard.pages.insert(page, Page{.number = change.number});
  }
  const Mask data = (page->data & ~changed) | change.data;
  const Mask zero = (page->zero & ~changed) | change.zero;
  if (data == page->data) {
    OverwriteEntries(*page, change, replaced);
  } else {
    MergeEntries(*page, change, changed, replaced);
  }
  data_blocks_ = data_blocks_ + CountOf(data) - CountOf(page->data);
  image_bytes_ += ImageBytesOf(data, zero) - ImageBytesOf(page->data, page->zero);
  memory_bytes_ +=
      MemoryOf(page->number, data, zero) - MemoryOf(page->number, page->data, page->zero);
  shard.info.data_blocks += CountOf(data) - CountOf(page->data);
  shard.info.present_blocks += CountOf(data | zero) - CountOf(page->data | page->zero);
  page->data = data;
  page->zero = zero;
  if ((data | zero) == 0) shard.pages.erase(page);
}

void ShardIndex::Remove(ShardKey key, Vector<Location>& replaced) {
  const auto found = shards_.find(key);
  if (found == shards_.end()) return;
  Shard& shard = found->second;
  for (const Page& page : shard.pages) {
    for (const Entry& entry : page.view().entries()) replaced.push_back(entry.location);
    image_bytes_ -= ImageBytesOf(page.data, page.zero);
    memory_bytes_ -= MemoryOf(page.number, page.data, page.zero);
  }
  data_blocks_ -= shard.info.data_blocks;
  image_bytes_ -= sizeof(RecordHeader);
  memory_bytes_ -= kShardMemory;
  by_key_.erase(by_key_.iterator_to(shard));
  by_hash_.erase(by_hash_.iterator_to(shard));
  shards_.erase(found);
}

}  // namespace ark::engine
