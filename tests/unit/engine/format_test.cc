// Bytes that are on people's devices. A change here needs a new version.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "chunk-server/daemon/label.h"
#include "chunk-server/engine/record.h"
#include "tests/support/results.h"
#include "tests/unit/engine/rig.h"

namespace ark::engine {
namespace {

// Without the zeros at the end.
std::string Hex(const Buffer& block) {
  std::string text;
  for (const std::byte byte : block.bytes()) text += fmt::format("{:02x}", static_cast<int>(byte));
  while (text.ends_with("00")) text.resize(text.size() - 2);
  return text;
}

TEST(DeviceFormat, TheGeometryIsFixed) {
  const Geometry geometry = Geometry::For(8 * kGiB).value();
  EXPECT_EQ(geometry.ring_blocks, 33693U);
  EXPECT_EQ(geometry.DataOffset(0), 276017152U);
  EXPECT_EQ(geometry.capacity_bytes, 8247914496U);
  EXPECT_TRUE(FailsWith(Geometry::For(4 * kMiB), ErrorCode::kInvalid));
  EXPECT_LE(Geometry::For(kDiskBytesMax)->data_blocks, UINT32_MAX);
}

TEST(DeviceFormat, TheSuperblockHasItsGoldenBytes) {
  const Superblock superblock{
      .generation = 2, .salt = 3, .serial = 4, .disk_blocks = 5, .start = 6, .durable_end = 7};
  EXPECT_EQ(Hex(superblock.Encode()),
            "41524b53d58431e40100000002000000"
            "030000000000000004000000000000000500000000000000060000000000000007");
}

TEST(DeviceFormat, ALogBlockHasItsGoldenBytes) {
  Rig rig;
  const Buffer superblock = Superblock{.salt = 9, .serial = 9, .disk_blocks = 2048}.Encode();
  rig.medium.Poke(0, superblock);
  ASSERT_OK(rig.Open());
  (void)rig.engine->Apply(WriteOf(KeyOf(5), 63, 2, 7));
  (void)rig.engine->Apply({.key = KeyOf(6), .first_block = 1, .block_count = 3});
  ASSERT_OK(rig.Await(rig.engine->Remove(KeyOf(6))));
  EXPECT_EQ(Hex(rig.medium.Peek(rig.geometry.LogOffset(Copy::kFirst, 1))),
            "41524b4c72e7e2c3090000000000000001000000000000000100000000000000"
            "01000000d00000001f309278faf6faee"
            "01000000000000000000000000000000000000000000000000000000000000000000000000000000"
            "0100000000000100050000000000000001000000000000000700000000000000"
            "020000000000000007000000000000003f00020002000100"
            "00000200000000000000008000000000ab45fe9d"
            "010002000100000000000000010000000e946cbb"
            "0100000000000100060000000000000000000000000000000000000000000000"
            "000000000000000000000000000000000100030000000200"
            "0100000000000100060000000000000000000000000000000000000000000000"
            "0000000000000000000000000000000000000000000005");
}

TEST(DeviceFormat, TheLabelHasItsGoldenBytesAndRefusesAnUnknownVersion) {
  Label label{.serial = 2,
              .uuid = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
              .cluster = ClusterId(3),
              .share_bytes = 8 * kMiB,
              .threads = 2,
              .formatted = 1,
              .ports = {7000, 7001}};
  EXPECT_EQ(Hex(label.Encode()),
            "41524b4445560d0af7d57e6e0100000002000000000000000102030405060708090a0b0c0d0e0f10"
            "030000000000000000008000000000000200000001000000581b591b");
  EXPECT_EQ(label.UuidText(), "01020304-0506-0708-090a-0b0c0d0e0f10");
  label.version = 2;
  EXPECT_TRUE(FailsWith(Label::Decode(label.Encode().bytes()), ErrorCode::kUnsupported));
}

TEST(DeviceFormat, ADamagedRecordIsRefusedOrStaysWithinItsShard) {
  const std::array<Entry, 2> entries{{{1, 2}, {3, 4}}};
  const Record good{.header = {.first_block = 62, .block_count = 66, .kind = RecordKind::kWrite},
                    .pages = {{0, Mask{3} << 62, 0, entries.data()}, {1, 0, ~Mask{0}, nullptr}}};
  int refused = 0;
  for (std::size_t bit = 0; bit < 8 * good.EncodedBytes(); ++bit) {
    const Buffer bytes = Buffer::Allocate(good.EncodedBytes());
    good.EncodeTo(bytes.data());
    bytes.data()[bit / 8] ^= std::byte{1} << bit % 8;
    Record record;
    if (Bytes rest = bytes.bytes(); !record.DecodeFrom(rest)) {
      ++refused;
      continue;
    }
    record.ForEachChange([](const PageView& page, Mask changed) {
      EXPECT_LT(page.number, kShardBlocksMax / kPageBlocks);
      EXPECT_EQ((page.data | page.zero) & ~changed, 0U);
    });
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace ark::engine
