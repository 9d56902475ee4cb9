#include "client/rados/objects.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/task_window.h"

namespace ark::ceph {
namespace {

// Few, since guests share the OSDs.
constexpr std::size_t kRemovalsMax = 8;

}  // namespace

Task<Result<std::optional<Head>>> ReadHead(Space& space) {
  ARK_CO_ASSIGN(const std::optional<Object> object, co_await space.Read(kHeadObject));
  if (!object) co_return std::optional<Head>();
  ARK_CO_ASSIGN(const Head head, DecodeHead(object->state));
  co_return std::optional(head);
}

Error VolumeRemoved() { return {ErrorCode::kNotFound, "the volume has been removed"}; }

Task<Status> CheckNotRemoved(Space& space) {
  ARK_CO_ASSIGN(const std::optional<Head> head, co_await ReadHead(space));
  if (head && head->removed) co_return VolumeRemoved();
  co_return Status();
}

Task<Status> AddToIndex(Space& space, std::uint64_t shard) {
  const std::uint8_t present = 1;
  Transaction mark;
  mark.Write(shard % kIndexPageShards, BytesOf(present));
  ARK_CO_ASSIGN(const bool applied,
                co_await space.Apply(IndexObject(shard / kIndexPageShards), mark));
  if (!applied) co_return Error(ErrorCode::kIo, "Ceph refused a change to the volume's index");
  co_return Status();
}

Task<Result<std::vector<std::uint64_t>>> ListShards(Space& space, std::uint64_t first,
                                                    std::uint64_t end) {
  const ByteRange range{first % kIndexPageShards, std::min(end, EndOfPage(first)) - first};
  ARK_CO_ASSIGN(const std::optional<Object> page,
                co_await space.Read(IndexObject(first / kIndexPageShards), range));
  std::vector<std::uint64_t> shards;
  for (std::uint64_t i = 0; page && i < range.length; ++i) {
    if (page->data.bytes()[i] != std::byte{0}) shards.push_back(first + i);
  }
  co_return shards;
}

Task<Result<std::optional<Shard>>> ReadShard(Space& space, std::uint64_t shard,
                                             std::uint64_t shard_bytes, ByteRange range) {
  ARK_CO_ASSIGN(std::optional<Object> object, co_await space.Read(ShardObject(shard), range));
  if (!object) co_return std::optional<Shard>();
  Result<ShardRecord> record = DecodeShard(std::move(object->state), object->stamp, shard_bytes);
  if (!record) {
    co_return record.error().While(
        fmt::format("reading {}/{}", space.context()->name(), ShardObject(shard)));
  }
  co_return std::optional(Shard{std::move(*record), std::move(object->data)});
}

Task<Status> RemoveObject(Space& space, std::string name) {
  Transaction removal;
  removal.Remove();
  ARK_CO_TRY(co_await space.Apply(std::move(name), removal));
  co_return Status();
}

// Whatever its last size, the volume may once have had any.
Task<Status> RemoveShards(Space& space, std::uint64_t shard_bytes) {
  const std::uint64_t end = kVolumeBytesMax / shard_bytes;
  for (std::uint64_t first = 0; first < end; first = EndOfPage(first)) {
    ARK_CO_ASSIGN(const std::vector<std::uint64_t> shards, co_await ListShards(space, first, end));
    if (shards.empty()) continue;
    TaskWindow window(kRemovalsMax);
    for (const std::uint64_t shard : shards) {
      const bool healthy = co_await window.Room();
      if (!healthy) break;
      window.Add(RemoveObject(space, ShardObject(shard)));
    }
    ARK_CO_TRY(co_await window.Finish());
    ARK_CO_TRY(co_await RemoveObject(space, IndexObject(first / kIndexPageShards)));
  }
  co_return Status();
}

}  // namespace ark::ceph
