#pragma once

// The data-path protocol; docs/formats/wire.md describes it. A frame is a FrameHeader, then `meta`,
// then `data`. All numbers are little-endian.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/buffer.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// A request's blocks lie within one shard, and within one aligned window of this size.
inline constexpr std::uint64_t kFrameDataBytesMax = kMiB;
inline constexpr std::uint64_t kRequestMetaBytesMax = 64 * kKiB;
// The largest reply is a cluster map.
inline constexpr std::uint64_t kReplyMetaBytesMax = 32 * kMiB;

enum class Op : std::uint8_t {
  kHello = 1,  // First on every connection. meta: Hello, both ways.
  kPing = 2,
  kShowTicket = 3,  // meta: ShownTicket. It binds the requests that follow it.

  // Client to chunk server. Stores answer kRead and kDescribe too, for a point that was opened.
  kRead = 8,      // Reply: Blocks, for every block that the range touches.
  kDescribe = 9,  // The same without data.
  kWrite = 10,    // meta: ChecksumPieces().
  kZero = 11,
  kWriteIfAbsent = 12,  // Blocks.
  kFence = 13,          // See proto/survey.h for both.
  kListShards = 14,
  kGetMap = 15,     // `sequence` is the version held. Reply meta: a newer map, or nothing.
  kStoreTurn = 16,  // From a store. meta: StoreTurnRequest. Reply meta: StoreTurn.

  // Primary to replica.
  kPeer = 32,
  kListGroup = 33,
  kActivate = 34,
  kReplicate = 35,
  kConfirm = 36,
  kFetch = 37,
  kVerify = 38,
  kRepair = 39,
  kRemove = 40,

  // Client to store: 64 to 95.
  kOpenPoint = 64,
  kClosePoint = 65,
  kPointExtents = 66,
};

inline constexpr std::uint8_t kFlagReply = 1;
// On kWrite and kZero: the volume has no parent. Without it, changing part of an absent block is
// refused, and zeroing creates shards.
inline constexpr std::uint8_t kFlagAbsentIsZero = 2;
// On kHello: pass this connection on to the server that it names.
inline constexpr std::uint8_t kFlagRelay = 4;

struct FrameHeader {
  static constexpr std::uint32_t kMagic = 0x574b5241;  // "ARKW"
  static constexpr std::uint16_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the rest of the header, then the meta.
  std::uint16_t version = kVersion;
  Op op{};
  std::uint8_t flags = 0;
  std::uint16_t status = 0;  // In a reply: 0, or an ErrorCode whose message is the meta.
  std::uint16_t reserved_zero = 0;
  std::uint32_t meta_bytes = 0;
  std::uint32_t data_bytes = 0;
  std::uint64_t request_id = 0;  // Echoed in the reply.
  VolumeId volume{};
  std::uint64_t offset = 0;
  std::uint32_t length = 0;
  // How long the guest waited for an earlier request on this connection, or 0.
  std::uint32_t latency_us = 0;
  GroupEpoch group_epoch{};
  WriterEpoch writer_epoch{};  // Zero from anyone but the writer.
  std::uint64_t sequence = 0;

  ByteRange range() const { return {offset, length}; }
  Stamp stamp() const { return {writer_epoch, sequence}; }
};
static_assert(sizeof(FrameHeader) == 80 && offsetof(FrameHeader, volume) == 32);
static_assert(std::has_unique_object_representations_v<FrameHeader>);

struct Frame {
  FrameHeader header{};
  Buffer meta{};
  Buffer data{};  // Aligned for O_DIRECT when received.

  // The T at the start of the meta.
  template <typename T>
  Result<T> MetaAs() const {
    if (meta.size() < sizeof(T)) return Error(ErrorCode::kInvalid, "the frame's meta is too short");
    return LoadAs<T>(meta.bytes());
  }
};

struct Hello {
  ClusterId cluster{};  // Whom the caller means to reach: ports get reused.
  ServerId server{};    // Zero for a store.
  std::uint16_t oldest_version = FrameHeader::kVersion;
  std::uint16_t newest_version = FrameHeader::kVersion;
  // Higher on each connection that a client makes. A writer's first change in a session shuts out
  // its earlier ones.
  std::uint64_t session = 0;
};
static_assert(sizeof(Hello) == 24);

struct ShardInfo {
  ShardKey key{};
  Version version{};
  Stamp stamp{};                     // The highest that ever touched the shard.
  std::uint32_t data_blocks = 0;     // Blocks that are kData.
  std::uint32_t present_blocks = 0;  // Blocks that are kData or kZero.
  friend bool operator==(const ShardInfo&, const ShardInfo&) = default;
};
static_assert(sizeof(ShardInfo) == 56);

}  // namespace ark
