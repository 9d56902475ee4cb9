// The bytes of docs/formats/ceph.md.

#include "base/codec.h"
#include "client/rados/format.h"
#include "tests/support/hex.h"
#include "tests/support/results.h"

namespace ark::ceph {
namespace {

constexpr std::uint64_t kShard = 256 * kKiB;

// Every proper prefix, a foreign magic and a later version.
template <typename Decode>
void ExpectStrict(const std::string& good, Decode decode) {
  EXPECT_OK(decode(good));
  for (std::size_t length = 0; length < good.size(); ++length) {
    EXPECT_TRUE(FailsWith(decode(good.substr(0, length)), ErrorCode::kCorrupt)) << length;
  }
  EXPECT_TRUE(FailsWith(decode(good + "x"), ErrorCode::kCorrupt));
  EXPECT_TRUE(FailsWith(decode("X" + good.substr(1)), ErrorCode::kCorrupt));
  std::string later = good;
  later[4] = 2;
  EXPECT_TRUE(FailsWith(decode(later), ErrorCode::kUnsupported, "format 2"));
}

TEST(RadosFormat, Names) {
  EXPECT_EQ(NamespaceOf(ClusterId(0xabc), MakeVolumeId(PoolId(2), 17)),
            "ark.0000000000000abc.0002000000000011");
  EXPECT_EQ(ShardObject(0x1f), "data.0000001f");
  EXPECT_EQ(IndexObject(3), "data.index.0003");
}

TEST(RadosFormat, Locator) {
  const Locator locator{"f", 7, "p", "u", "/c"};
  const std::string bytes = EncodeLocator(locator);
  EXPECT_EQ(Hex(AsBytes(bytes)),
            "41524b4301000000"
            "0100000066"
            "0700000000000000"
            "0100000070"
            "0100000075"
            "020000002f63");
  EXPECT_EQ(DecodeLocator(bytes), locator);
  ExpectStrict(bytes, DecodeLocator);
}

TEST(RadosFormat, Access) {
  const Access access{"e", {{"k", "v"}}};
  const std::string bytes = EncodeAccess(access);
  EXPECT_EQ(Hex(AsBytes(bytes)),
            "41524b5801000000"
            "0100000065"
            "010000006b"
            "0100000076");
  EXPECT_EQ(DecodeAccess(bytes)->options, access.options);
  EXPECT_FALSE(DecodeAccess(bytes.substr(0, bytes.size() - 1)));
}

TEST(RadosFormat, Head) {
  const std::string bytes = EncodeHead({WriterEpoch(0x105), true});
  EXPECT_EQ(Hex(AsBytes(bytes)),
            "41524b4801000000"
            "0501000000000000"
            "01");
  ExpectStrict(bytes, DecodeHead);
}

TEST(RadosFormat, Shard) {
  Presence presence(kShard);
  presence.Set(0, BlockState::kData);
  presence.Set(1, BlockState::kData);
  presence.Set(1, BlockState::kZero);
  presence.Set(63, BlockState::kData);
  EXPECT_EQ(Hex(AsBytes(presence.bytes())),
            "41524b4f01000000"
            "06000000000000000000000000000080");
  const std::string stamp("\2\0\0\0\0\0\0\0\11\0\0\0\0\0\0\0", 16);
  EXPECT_EQ(DecodeShard(presence.bytes(), stamp, kShard)->stamp, (Stamp{WriterEpoch(2), 9}));
  ExpectStrict(presence.bytes(),
               [&](const std::string& bytes) { return DecodeShard(bytes, stamp, kShard); });
  EXPECT_FALSE(DecodeShard(presence.bytes(), "", kShard));
  std::string unknown = presence.bytes();
  unknown[10] = 0x30;
  EXPECT_FALSE(DecodeShard(unknown, stamp, kShard));
}

}  // namespace
}  // namespace ark::ceph
