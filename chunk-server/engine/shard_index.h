#pragma once

#include <boost/intrusive/set.hpp>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "chunk-server/engine/record.h"
#include "proto/cluster_map.h"
#include "proto/wire.h"

namespace ark::engine {

// Has at least one block that is not absent.
struct Page {
  PageView view() const { return {number, data, zero, entries.get()}; }

  std::uint32_t number = 0;
  Mask data = 0;
  Mask zero = 0;
  // A vector would add two words to each page.
  std::unique_ptr<Entry[]> entries;  // NOLINT(modernize-avoid-c-arrays)
};

struct Shard {
  using Hook =
      boost::intrusive::set_member_hook<boost::intrusive::optimize_size<true>,
                                        boost::intrusive::link_mode<boost::intrusive::normal_link>>;

  // The pages numbered `number` and higher.
  std::span<const Page> PagesFrom(std::uint32_t number) const;
  // All absent if there is no such page.
  PageView PageAt(std::uint32_t number) const;

  ShardInfo info;
  std::uint64_t hash = 0;
  std::vector<Page> pages;  // By number.
  Hook by_key;
  Hook by_hash;
};

// The state of every shard, in memory: about 9.5 bytes for each block of a dense shard.
class ShardIndex {
 public:
  // What applying a record would add, or take away.
  struct Growth {
    std::int64_t data_blocks = 0;
    std::int64_t image_bytes = 0;
    std::int64_t memory_bytes = 0;
  };

  // What memory_bytes() counts for each full shard of 1 MiB.
  static constexpr std::uint64_t kMemoryPerMiB = 2816;

  const Shard* Find(ShardKey key) const;
  // The first shard at or after `key`.
  const Shard* From(ShardKey key) const;
  std::vector<ShardInfo> ListByKey(ShardKey first, std::size_t limit) const;
  std::vector<ShardInfo> ListByHash(PoolId pool, HashRange hashes, std::optional<ShardKey> after,
                                    std::size_t limit) const;
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (const Shard& shard : by_key_) visit(shard);
  }

  // Looks only at the record's masks, not at its entries. Not for kRemove.
  Growth GrowthOf(const Record& record) const;
  // Adds the locations that are no longer in use to `replaced`.
  void Apply(const Record& record, Vector<Location>& replaced);

  std::uint64_t data_blocks() const { return data_blocks_; }
  // The size of one kImage record for each shard.
  std::uint64_t image_bytes() const { return image_bytes_; }
  // What the shards cost the server: here, in the allocator, and in listings while groups settle.
  std::uint64_t memory_bytes() const { return memory_bytes_; }

 private:
  using HashOrder = std::tuple<PoolId, std::uint64_t, ShardKey>;
  struct KeyOf {
    using type = ShardKey;  // NOLINT(readability-identifier-naming)
    ShardKey operator()(const Shard& shard) const { return shard.info.key; }
  };
  struct HashOrderOf {
    using type = HashOrder;  // NOLINT(readability-identifier-naming)
    HashOrder operator()(const Shard& shard) const {
      return {PoolOf(shard.info.key.volume), shard.hash, shard.info.key};
    }
  };
  struct Hasher {
    std::size_t operator()(ShardKey key) const noexcept {
      return key.volume.value * 0x9e3779b97f4a7c15 + key.index;
    }
  };
  template <Shard::Hook Shard::* kHook, typename Order>
  using Tree =
      boost::intrusive::set<Shard, boost::intrusive::member_hook<Shard, Shard::Hook, kHook>,
                            boost::intrusive::key_of_value<Order>>;

  Shard& FindOrCreate(ShardKey key);
  void Change(Shard& shard, const PageView& change, Mask changed, Vector<Location>& replaced);
  void Remove(ShardKey key, Vector<Location>& replaced);

  std::unordered_map<ShardKey, Shard, Hasher> shards_;
  Tree<&Shard::by_key, KeyOf> by_key_;
  Tree<&Shard::by_hash, HashOrderOf> by_hash_;
  std::uint64_t data_blocks_ = 0;
  std::uint64_t image_bytes_ = 0;
  std::uint64_t memory_bytes_ = 0;
};

}  // namespace ark::engine
