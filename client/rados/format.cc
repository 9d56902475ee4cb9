#include "client/rados/format.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/codec.h"

namespace ark::ceph {
namespace {

constexpr std::uint32_t kLocatorMagic = 0x434b5241;   // "ARKC"
constexpr std::uint32_t kAccessMagic = 0x584b5241;    // "ARKX"
constexpr std::uint32_t kHeadMagic = 0x484b5241;      // "ARKH"
constexpr std::uint32_t kPresenceMagic = 0x4f4b5241;  // "ARKO"
constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kPreambleBytes = 8;
constexpr std::uint64_t kBlocksPerByte = 4;

Error Damaged(std::string_view what) {
  return {ErrorCode::kCorrupt, fmt::format("{} is damaged", what)};
}

Status CheckPreamble(Decoder& in, std::uint32_t magic, std::string_view what) {
  const auto found = in.Get<std::uint32_t>();
  const auto version = in.Get<std::uint32_t>();
  if (!in.ok() || found != magic) return Damaged(what);
  if (version == kVersion) return {};
  return Error(
      ErrorCode::kUnsupported,
      fmt::format("{} has format {}; this program reads format {}", what, version, kVersion));
}

}  // namespace

std::string EncodeLocator(const Locator& locator) {
  Encoder out;
  out.Put(kLocatorMagic, kVersion);
  out.PutString(locator.fsid);
  out.Put(locator.pool);
  out.PutString(locator.pool_name);
  out.PutString(locator.user);
  out.PutString(locator.config);
  return out.Take();
}

Result<Locator> DecodeLocator(std::string_view bytes) {
  constexpr std::string_view kWhat = "the description of a Ceph pool";
  Decoder in(AsBytes(bytes));
  ARK_TRY(CheckPreamble(in, kLocatorMagic, kWhat));
  Locator locator{in.GetString(), in.Get<std::int64_t>(), in.GetString(), in.GetString(),
                  in.GetString()};
  if (!in.ok() || in.remaining() != 0) return Damaged(kWhat);
  return locator;
}

std::string EncodeAccess(const Access& access) {
  Encoder out;
  out.Put(kAccessMagic, kVersion);
  out.PutString(access.entity);
  for (const auto& [name, value] : access.options) {
    out.PutString(name);
    out.PutString(value);
  }
  return out.Take();
}

Result<Access> DecodeAccess(std::string_view bytes) {
  constexpr std::string_view kWhat = "the agent's grant of access to Ceph";
  Decoder in(AsBytes(bytes));
  ARK_TRY(CheckPreamble(in, kAccessMagic, kWhat));
  Access access{in.GetString()};
  while (in.ok() && in.remaining() > 0) {
    std::string name = in.GetString();
    access.options.emplace_back(std::move(name), in.GetString());
  }
  if (!in.ok()) return Damaged(kWhat);
  return access;
}

std::string NamespaceOf(ClusterId cluster, VolumeId volume) {
  return fmt::format("ark.{:016x}.{:016x}", cluster.value, volume.value);
}

std::string ShardObject(std::uint64_t shard) { return fmt::format("{}{:08x}", kDataPrefix, shard); }
std::string IndexObject(std::uint64_t page) {
  return fmt::format("{}index.{:04x}", kDataPrefix, page);
}

std::string EncodeHead(Head head) {
  Encoder out;
  out.Put(kHeadMagic, kVersion, head.writer, static_cast<std::uint8_t>(head.removed));
  return out.Take();
}

Result<Head> DecodeHead(std::string_view bytes) {
  constexpr std::string_view kWhat = "the volume's head in Ceph";
  Decoder in(AsBytes(bytes));
  ARK_TRY(CheckPreamble(in, kHeadMagic, kWhat));
  const auto writer = in.Get<WriterEpoch>();
  const auto removed = in.Get<std::uint8_t>();
  if (!in.ok() || in.remaining() != 0 || removed > 1) return Damaged(kWhat);
  return Head{writer, removed != 0};
}

Presence::Presence(std::uint64_t shard_bytes) {
  Encoder out;
  out.Put(kPresenceMagic, kVersion);
  bytes_ = out.Take();
  bytes_.append(shard_bytes / kBlockBytes / kBlocksPerByte, '\0');
}

Result<Presence> Presence::Decode(std::string bytes, std::uint64_t shard_bytes) {
  constexpr std::string_view kWhat = "its list of blocks";
  Decoder in(AsBytes(bytes));
  ARK_TRY(CheckPreamble(in, kPresenceMagic, kWhat));
  const Bytes states = in.GetBytes(shard_bytes / kBlockBytes / kBlocksPerByte);
  const auto has_three = [](std::byte four) {
    return (four & four >> 1 & std::byte{0x55}) != std::byte{0};
  };
  if (!in.ok() || in.remaining() != 0 || std::ranges::any_of(states, has_three)) {
    return Damaged(kWhat);
  }
  Presence presence;
  presence.bytes_ = std::move(bytes);
  return presence;
}

BlockState Presence::Get(std::uint64_t block) const {
  const auto four = static_cast<std::uint8_t>(bytes_[kPreambleBytes + block / kBlocksPerByte]);
  return static_cast<BlockState>(four >> (block % kBlocksPerByte * 2) & 3);
}

void Presence::Set(std::uint64_t block, BlockState state) {
  char& four = bytes_[kPreambleBytes + block / kBlocksPerByte];
  const std::uint64_t shift = block % kBlocksPerByte * 2;
  four = static_cast<char>((static_cast<std::uint8_t>(four) & ~(3U << shift)) |
                           static_cast<unsigned>(state) << shift);
}

Result<ShardRecord> DecodeShard(std::string state, std::string_view stamp,
                                std::uint64_t shard_bytes) {
  ARK_ASSIGN(Presence presence, Presence::Decode(std::move(state), shard_bytes));
  if (stamp.size() != sizeof(Stamp)) return Damaged("its stamp");
  return ShardRecord{std::move(presence), LoadAs<Stamp>(AsBytes(stamp))};
}

}  // namespace ark::ceph
