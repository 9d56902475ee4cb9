#pragma once

// What Ark keeps in Ceph, and how it finds it; see docs/formats/ceph.md.

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark::ceph {

// The content of Pool::external. It holds no secret.
struct Locator {
  // With these two, another Ceph or a new pool of the old name cannot pass for an empty disk.
  std::string fsid{};
  std::int64_t pool = 0;
  std::string pool_name{};  // For people.
  std::string user{};       // Without "client.".
  std::string config{};     // The path of ceph.conf on every host.
  friend bool operator==(const Locator&, const Locator&) = default;
};
std::string EncodeLocator(const Locator& locator);
Result<Locator> DecodeLocator(std::string_view bytes);

// All that a process without the host's files needs to connect. One of the options is a key.
struct Access {
  std::string entity{};
  std::vector<std::pair<std::string, std::string>> options{};
};
std::string EncodeAccess(const Access& access);
Result<Access> DecodeAccess(std::string_view bytes);

std::string NamespaceOf(ClusterId cluster, VolumeId volume);
inline constexpr const char* kHeadObject = "head";
// The objects that a writer may change.
inline constexpr const char* kDataPrefix = "data.";
std::string ShardObject(std::uint64_t shard);
// A page has a byte for each of its shards, which is set before the shard's object is made.
inline constexpr std::uint64_t kIndexPageShards = 64 * kKiB;
std::string IndexObject(std::uint64_t page);

// Of the head it holds a Head, and of a shard its Presence.
inline constexpr const char* kStateAttribute = "ark";
inline constexpr const char* kStampAttribute = "ark.stamp";

struct Head {
  WriterEpoch writer{};  // No older one may start.
  bool removed = false;
};
std::string EncodeHead(Head head);
Result<Head> DecodeHead(std::string_view bytes);

// The state of each block of a shard, in its stored form.
class Presence {
 public:
  Presence() = default;
  // All absent.
  explicit Presence(std::uint64_t shard_bytes);
  static Result<Presence> Decode(std::string bytes, std::uint64_t shard_bytes);

  BlockState Get(std::uint64_t block) const;
  void Set(std::uint64_t block, BlockState state);
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

struct ShardRecord {
  Presence presence{};
  Stamp stamp{};
};
Result<ShardRecord> DecodeShard(std::string state, std::string_view stamp,
                                std::uint64_t shard_bytes);

}  // namespace ark::ceph
