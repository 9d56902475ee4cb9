#pragma once

#include <compare>
#include <cstdint>
#include <functional>

namespace ark {

// A number that cannot be passed where another kind is wanted. Zero means "none".
template <typename Tag, typename Raw = std::uint64_t>
struct Id {
  constexpr Id() = default;
  constexpr explicit Id(Raw raw) : value(raw) {}
  constexpr Id Next() const { return Id(static_cast<Raw>(value + 1)); }
  friend constexpr auto operator<=>(Id, Id) = default;

  Raw value = 0;
};

using ClusterId = Id<struct ClusterTag>;
using PoolId = Id<struct PoolTag, std::uint16_t>;
// The top 16 bits name the pool, the rest is a cluster-wide serial that is never reused.
using VolumeId = Id<struct VolumeTag>;
using DeviceId = Id<struct DeviceTag, std::uint32_t>;
// One thread of a chunk server, with its own share of a device and its own port.
using ServerId = Id<struct ServerTag, std::uint32_t>;
using GroupEpoch = Id<struct GroupEpochTag>;
using WriterEpoch = Id<struct WriterEpochTag>;

inline constexpr unsigned kVolumeSerialBits = 48;
constexpr VolumeId MakeVolumeId(PoolId pool, std::uint64_t serial) {
  return VolumeId(std::uint64_t{pool.value} << kVolumeSerialBits | serial);
}
constexpr PoolId PoolOf(VolumeId volume) {
  return PoolId(static_cast<std::uint16_t>(volume.value >> kVolumeSerialBits));
}
constexpr std::uint64_t SerialOf(VolumeId volume) {
  return volume.value & ((std::uint64_t{1} << kVolumeSerialBits) - 1);
}

// A change's place in its volume's history. Each writer numbers its changes from 1.
struct Stamp {
  WriterEpoch epoch;
  std::uint64_t sequence = 0;
  friend constexpr auto operator<=>(const Stamp&, const Stamp&) = default;
};

// Names one content of a shard: replicas with equal versions hold equal blocks.
struct Version {
  GroupEpoch epoch;
  std::uint64_t counter = 0;
  friend constexpr auto operator<=>(const Version&, const Version&) = default;
};

struct ShardKey {
  VolumeId volume;
  std::uint64_t index = 0;
  friend constexpr auto operator<=>(const ShardKey&, const ShardKey&) = default;
};

}  // namespace ark

template <typename Tag, typename Raw>
struct std::hash<ark::Id<Tag, Raw>> {
  std::size_t operator()(ark::Id<Tag, Raw> id) const noexcept { return id.value; }
};
