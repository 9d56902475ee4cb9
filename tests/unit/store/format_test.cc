#include <fmt/core.h>
#include <gtest/gtest.h>

#include <random>

#include "ark-store/table.h"
#include "ark-store/twin_file.h"
#include "base/codec.h"
#include "base/crc32c.h"
#include "tests/unit/store/rig.h"

namespace ark {
namespace {

std::string Hex(std::string_view bytes) {
  std::string hex;
  for (const char byte : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return hex;
}

std::string Unhex(std::string_view hex) {
  std::string bytes;
  for (; !hex.empty(); hex.remove_prefix(2)) {
    bytes += static_cast<char>(std::stoi(std::string(hex.substr(0, 2)), nullptr, 16));
  }
  return bytes;
}

// Sets the version at byte 8, and the checksum at byte 4, which covers the bytes from 8 to `end`.
std::string WithVersion2(std::string bytes, std::size_t end) {
  bytes[8] = 2;
  const std::uint32_t checksum = Crc32c(AsBytes(bytes).subspan(8, end - 8));
  return bytes.replace(4, 4, AsText(BytesOf(checksum)));
}

// Another zstd may compress differently, so these bytes are read, and not compared with new ones.
constexpr std::string_view kGoldenBatch =
    "41524b42daf39cd701000100010000000100000013000000300000003d000000fcefc9cc28b52ffd203d3d0100b001"
    "00000000020300286bee000400020013c770e7dc72070053a5000d03c4c01290085a50704528b52ffd6000014d0000"
    "1078780100fb2ac002";

TEST(Format, ReadsTheGoldenBatch) {
  const std::string bytes = Unhex(kGoldenBatch);
  const auto batch = ParseBatch(AsBytes(bytes));
  ASSERT_OK(batch);
  const Record wanted{RecordKind::kWrite, {WriterEpoch(2), 3}, WallTime(4s), 1024, 512, 512};
  EXPECT_EQ(batch->records, std::vector{wanted});
  EXPECT_EQ(batch->resume, "r");
  EXPECT_EQ(*RecordData(*batch, AsBytes(bytes), 0), std::string(512, 'x'));
  EXPECT_TRUE(FailsWith(ParseBatch(AsBytes(WithVersion2(bytes, sizeof(BatchHeader)))),
                        ErrorCode::kUnsupported, "version 2"));
}

TEST(Format, NoticesAnyChangeToABatch) {
  const std::string whole = Unhex(kGoldenBatch);
  const auto check = [](const std::string& bytes) -> Status {
    ARK_ASSIGN(const Batch batch, ParseBatch(AsBytes(bytes)));
    return CheckPayload(batch, AsBytes(bytes));
  };
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    EXPECT_FALSE(check(flipped)) << "byte " << i;
    EXPECT_FALSE(check(whole.substr(0, i))) << i << " bytes";
  }
}

TEST(Format, HeadersHaveTheirGoldenBytesAndRefuseOtherVersions) {
  MemoryFolder folder;
  const auto file = *folder.Create("table");
  ASSERT_OK(WriteTableHeader(*file, 0x1234));
  EXPECT_EQ(Hex(folder.Contents("table")), "41524b546f74babf0100000034120000");
  ASSERT_OK(file->Write(0, AsBytes(WithVersion2(folder.Contents("table"), 16))));
  EXPECT_TRUE(FailsWith(ReadTableHeader(*file, "table"), ErrorCode::kUnsupported, "version 2"));

  TwinFile twin(folder, "twin");
  ASSERT_OK(twin.Save("value"));
  EXPECT_EQ(Hex(folder.Contents("twin-b")),
            "41524b4d0ea0d7120100000001000000000000000500000076616c7565");
  ASSERT_OK(
      (*folder.Open("twin-a"))->Write(0, AsBytes(WithVersion2(folder.Contents("twin-a"), 29))));
  EXPECT_TRUE(FailsWith(twin.Load(), ErrorCode::kUnsupported, "version 2"));
}

TEST(Format, APointDescriptorSurvivesEncodingAndNothingShorterDecodes) {
  const PointDescriptor point{ClusterId(1),          VolumeId(2), "v",
                              WallTime(Duration(3)), 512,         {{{WriterEpoch(4), 5}, {"a"}}}};
  std::string bytes = EncodePoint(point);
  EXPECT_EQ(Hex(bytes),
            "41524b5001000000"
            "0100000000000000"
            "0200000000000000"
            "0300000000000000"
            "0002000000000000"
            "0100000076"
            "01000000"
            "0400000000000000"
            "0500000000000000"
            "01000000"
            "0100000061");
  EXPECT_EQ(*DecodePoint(AsBytes(bytes)), point);
  for (std::size_t i = 0; i < bytes.size(); ++i) EXPECT_FALSE(DecodePoint(AsBytes(bytes).first(i)));
  bytes[4] = 2;
  EXPECT_TRUE(FailsWith(DecodePoint(AsBytes(bytes)), ErrorCode::kUnsupported, "version 2"));
}

TEST(Piece, OnlyDataThatCannotShrinkSkipsTheCompressor) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto noise = [&](std::size_t bytes, unsigned values) {
    std::string text(bytes, '\0');
    for (char& byte : text) byte = static_cast<char>(random() % values);
    return text;
  };
  const auto shrinks = [](const std::string& raw) {
    std::string stored = "before";
    const Piece piece = PackPiece(AsBytes(raw), stored);
    std::vector<std::byte> back(raw.size());
    EXPECT_TRUE(UnpackPiece(piece, AsBytes(stored).subspan(6), back));
    EXPECT_EQ(AsText(back), raw);
    return piece.stored_bytes < piece.raw_bytes;
  };
  for (int round = 0; round < 50; ++round) {
    const std::string block = noise(4096, 256);
    EXPECT_FALSE(shrinks(noise(16384, 256)));
    EXPECT_TRUE(shrinks(noise(16384, 128)));
    EXPECT_TRUE(shrinks(std::string(block).append(noise(8192, 256)).append(block)));
    EXPECT_TRUE(shrinks(noise(14336, 256) + std::string(2048, '\0')));
  }
}

}  // namespace
}  // namespace ark
