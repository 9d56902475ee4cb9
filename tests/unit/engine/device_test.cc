#include "chunk-server/daemon/device.h"

#include <gtest/gtest.h>

#include <fstream>

#include "chunk-server/daemon/padding_disk.h"
#include "tests/support/results.h"
#include "tests/unit/engine/rig.h"
#include "tests/unit/engine/scratch_file.h"

namespace ark {
namespace {

class DeviceTest : public testing::Test {
 protected:
  void Put(std::uint64_t offset, std::string_view text) const {
    std::ofstream(options_.path, std::ios::app).flush();
    std::fstream(options_.path).seekp(static_cast<std::streamoff>(offset)) << text;
  }
  void MakeBlank() const {
    unlink(options_.path.c_str());
    Put(32 * kMiB - 1, std::string(1, '\0'));
  }
  std::string Uuid() const {
    const Result<Device> device = Device::Claim(options_);
    return device ? device->label().UuidText() : device.error().message();
  }

  ScratchFile scratch_{"/dev/shm"};
  DeviceOptions options_{.path = scratch_.path(), .create_bytes = 32 * kMiB};
};

TEST_F(DeviceTest, AFileIsMadeOnceAndKeepsItsLabel) {
  options_.threads = 3;
  std::ofstream(options_.path + ".creating") << "left by a crash";
  const std::string uuid = Uuid();
  EXPECT_NE(access((options_.path + ".creating").c_str(), F_OK), 0);
  options_ = {.path = options_.path, .create_bytes = kGiB, .force = true};
  const Result<Device> device = Device::Claim(options_);
  ASSERT_OK(device);
  EXPECT_EQ(device->label().UuidText(), uuid);
  EXPECT_EQ(device->file().size, 32 * kMiB);
  EXPECT_EQ(device->label().Share(2), (ByteRange{21 * kMiB, 10 * kMiB}));
}

TEST_F(DeviceTest, BadRequestsNameTheCauseAndLeaveNoFile) {
  EXPECT_TRUE(FailsWith(Device::Claim({.path = options_.path}), ErrorCode::kNotFound, "--create"));
  EXPECT_TRUE(FailsWith(Device::Claim({.path = options_.path, .create_bytes = kMiB}),
                        ErrorCode::kInvalid, "at least 9 MiB"));
  EXPECT_NE(access(options_.path.c_str(), F_OK), 0);
  EXPECT_TRUE(FailsWith(Device::Claim({.path = "."}), ErrorCode::kInvalid, "regular file"));
  ASSERT_OK(Device::Claim(options_));
  options_.threads = 2;
  EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kInvalid, "--threads 1"));
}

TEST_F(DeviceTest, OnlyOneProcessHoldsADevice) {
  const Result<Device> holder = Device::Claim(options_);
  ASSERT_OK(holder);
  options_.force = true;
  EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kBusy, "in use"));
}

TEST_F(DeviceTest, ADeviceThatHoldsSomethingIsRefusedUnlessForced) {
  for (const auto& [offset, text, name] :
       {std::tuple(1080U, "\x53\xef", "ext filesystem"), std::tuple(510U, "\x55\xaa", "partition"),
        std::tuple(900000U, "x", "data"), std::tuple(33554000U, "x", "data")}) {
    MakeBlank();
    Put(offset, text);
    options_.force = false;
    EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kExists, name));
    EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kExists, name));
    options_.force = true;
    EXPECT_OK(Device::Claim(options_));
  }
}

TEST_F(DeviceTest, RotInEitherLabelIsMended) {
  const std::string uuid = Uuid();
  for (const std::uint64_t offset : {0UL, Label::kOffsets[1], 30UL, Label::kOffsets[1] + 30}) {
    Put(offset, "rot");
    EXPECT_EQ(Uuid(), uuid);
  }
  for (const std::uint64_t offset : Label::kOffsets) Put(offset + 30, "rot");
  EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kCorrupt, "label is damaged"));
}

TEST_F(DeviceTest, AFilesystemMadeOverAnOldLabelIsLeftAlone) {
  ASSERT_OK(Device::Claim(options_));
  Put(0, std::string(1080, '\0') + "\x53\xef");
  EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kExists, "ext filesystem"));
}

TEST_F(DeviceTest, AWipedDeviceComesBackUnderAnotherName) {
  const std::string uuid = Uuid();
  MakeBlank();
  const Result<Device> device = Device::Claim(options_);
  ASSERT_OK(device);
  EXPECT_NE(device->label().UuidText(), uuid);
  EXPECT_EQ(device->label().formatted, 0U);
}

TEST_F(DeviceTest, ATruncatedDeviceIsRefused) {
  ASSERT_OK(Device::Claim(options_));
  ASSERT_EQ(truncate(options_.path.c_str(), 16 * kMiB), 0);
  EXPECT_TRUE(FailsWith(Device::Claim(options_), ErrorCode::kCorrupt, "shrunk"));
}

TEST(PaddingDisk, PaddingNeverLandsOnAWrite) {
  constexpr std::uint32_t kBlocks = 4 * kMiB / kBlockBytes;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    FakeClock clock;
    Loop loop(clock);
    FakeMedium medium(seed, 4 * kMiB);
    FakeDisk inner(loop, medium);
    const Buffer expected = Buffer::Zeroed(4 * kMiB);
    const Buffer old = DataOf(1).data;
    medium.Poke(0, old);
    std::ranges::copy(old.bytes(), expected.data());
    const std::array unwritten{ByteRange{kBlockBytes, 3 * kMiB}};
    PaddingDisk disk(loop, inner, unwritten);

    std::vector<Task<Status>> writes;
    std::uint64_t written = 0;
    for (std::uint64_t block = 1 + random() % 40; block < kBlocks - 64; block += random() % 40) {
      const Buffer data = DataOf(block, random() % 4 == 0 ? 64 : 1 + random() % 8).data;
      std::ranges::copy(data.bytes(), expected.data() + block * kBlockBytes);
      writes.push_back(disk.Write(block * kBlockBytes, {&data, 1}));
      block += data.size() / kBlockBytes;
      written += data.size();
      if (random() % 3 == 0) clock.Step(loop);
    }
    for (Task<Status>& write : writes) ASSERT_OK(clock.BlockOn(loop, std::move(write)));
    const Buffer found = Buffer::Allocate(4 * kMiB);
    ASSERT_OK(clock.BlockOn(loop, disk.Read(0, found)));
    ASSERT_EQ(std::memcmp(found.data(), expected.data(), found.size()), 0) << "seed " << seed;
    EXPECT_LE(medium.counts().written_bytes, written + 3 * kMiB);
    EXPECT_GT(medium.counts().written_bytes, written);
  }
}

}  // namespace
}  // namespace ark
