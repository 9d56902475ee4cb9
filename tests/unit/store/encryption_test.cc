#include "ark-store/encryption.h"

#include <gtest/gtest.h>

#include <random>

#include "base/codec.h"
#include "base/units.h"
#include "tests/sim/memory_folder.h"
#include "tests/support/results.h"

namespace ark {
namespace {

class Encryption : public testing::Test {
 protected:
  std::shared_ptr<MemoryFolder> plain_ = std::make_shared<MemoryFolder>();
  std::shared_ptr<File> file_ = *EncryptFolder(plain_, StoreKey{{1}})->Create("file");
  std::mt19937_64 random_{4};
};

TEST_F(Encryption, AFileBehavesAsAPlainOne) {
  std::string model;
  for (int round = 0; round < 2000; ++round) {
    const std::uint64_t position = random_() % (model.size() + 600);
    if (round % 7 == 0) {
      ASSERT_OK(file_->Truncate(position));
      model.resize(position);
    } else {
      const std::string bytes(1 + random_() % 2000, static_cast<char>(round));
      ASSERT_OK(file_->Write(position, AsBytes(bytes)));
      model.resize(std::max(model.size(), position + bytes.size()));
      model.replace(position, bytes.size(), bytes);
    }
    ASSERT_EQ(*file_->Size(), model.size());
    const std::uint64_t from = random_() % (model.size() + 1);
    ASSERT_EQ(*ReadString(*file_, from, model.size() - from), model.substr(from));
    ASSERT_TRUE(FailsWith(ReadString(*file_, from, model.size() - from + 1), ErrorCode::kCorrupt));
  }
}

TEST_F(Encryption, APowerCutDuringAnAppendKeepsWhatWasSynced) {
  std::string synced;
  for (int round = 0; round < 300; ++round) {
    const std::string bytes(1 + random_() % 1500, static_cast<char>(round));
    ASSERT_OK(file_->Truncate(synced.size()));
    ASSERT_OK(file_->Write(synced.size(), AsBytes(bytes)));
    if (round % 2 == 0) {
      ASSERT_OK(file_->Sync());
      synced += bytes;
    }
    plain_->CutPower(random_);
    ASSERT_GE(*file_->Size(), synced.size());
    ASSERT_EQ(*ReadString(*file_, 0, synced.size()), synced);
  }
}

TEST_F(Encryption, AChangedOrMovedSectorOrAnotherKeyIsNoticed) {
  const std::string secret(2 * kSealedPayloadBytes, 'x');
  ASSERT_OK(file_->Write(0, AsBytes(secret)));
  const std::string stored = plain_->Contents("file");
  EXPECT_EQ(stored.find("xxxx"), std::string::npos);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    plain_->FlipBit("file", i);
    EXPECT_TRUE(FailsWith(ReadString(*file_, 0, secret.size()), ErrorCode::kCorrupt)) << i;
    plain_->FlipBit("file", i);
  }
  EXPECT_FALSE(ReadString(**EncryptFolder(plain_, StoreKey{{2}})->Open("file"), 0, 1));
  ASSERT_OK((*plain_->Open("file"))->Write(0, AsBytes(stored).last(kSectorBytes)));
  EXPECT_TRUE(FailsWith(ReadString(*file_, 0, 1), ErrorCode::kCorrupt, "sector 0"));
}

}  // namespace
}  // namespace ark
