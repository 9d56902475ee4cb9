#include "manager/bounds.h"

#include "tests/unit/manager/rig.h"

namespace ark {
namespace {

constexpr std::int64_t kDayNs = Duration(86400s).count();

void AddVolumes(Records& records, std::size_t count, std::int64_t removed_ns,
                std::size_t policy_bytes = 0) {
  v1::VolumeRecord volume;
  volume.set_removed_ns(removed_ns);
  volume.set_retention(std::string(policy_bytes, 'x'));
  for (std::size_t i = 0; i < count; ++i) {
    volume.set_id(records.volumes.empty() ? 1 : records.volumes.rbegin()->first + 1);
    volume.set_name(std::to_string(volume.id()));
    ASSERT_OK(records.Apply(kRecordPrefix + ("volumes/" + volume.name()), EncodeValue(volume)));
  }
}

// As a creation of `count` volumes in one step would.
Status MakeRoom(Records& records, std::int64_t now_ns, int count = 1) {
  Change change(records);
  for (int i = 0; i < count; ++i) {
    ARK_TRY(MakeRoomForVolume(records, now_ns, change));
    change.head().set_next_volume_serial(change.head().next_volume_serial() + 1);
  }
  for (const auto& write : change.Finish(1)) ARK_TRY(records.Apply(write.key, write.value));
  return {};
}

TEST(RecordLimits, TheNumberOfVolumesCountsThoseOfTheSameStep) {
  Records records;
  AddVolumes(records, kVolumesMax - 1, 0);
  EXPECT_OK(MakeRoom(records, kDayNs));
  EXPECT_TRUE(FailsWith(MakeRoom(records, kDayNs, 2), ErrorCode::kNoSpace, "at most 65536"));
}

TEST(RecordLimits, OnlyTheVolumesRemovedLongestAgoAreForgottenAndNotWithinADay) {
  Records records;
  AddVolumes(records, 1, 0);
  AddVolumes(records, kRemovedVolumesMax - 2, 9);
  AddVolumes(records, 2, 8);
  EXPECT_TRUE(FailsWith(MakeRoom(records, kDayNs), ErrorCode::kNoSpace, "within a day"));
  EXPECT_OK(MakeRoom(records, 2 * kDayNs, 2));
  EXPECT_EQ(records.volumes.size(), kRemovedVolumesMax - 1);
  EXPECT_EQ(records.volumes.rbegin()->second.removed_ns(), 9);
  EXPECT_OK(records.FindVolume(1, ""));
}

TEST(RecordLimits, TheRecordsStayWithinWhatANewLeaderCanRead) {
  Records records;
  AddVolumes(records, kRecordsBytesMax / 4000, 1, 4000);
  EXPECT_TRUE(FailsWith(MakeRoom(records, kDayNs), ErrorCode::kNoSpace, "32 MiB"));
  const std::size_t before = records.stored_bytes();
  EXPECT_OK(MakeRoom(records, 2 * kDayNs));
  EXPECT_LT(records.stored_bytes(), before - 3900);
}

using Limits = ManagerRig;

TEST_F(Limits, OversizedRequestsAndHeartbeatsAreRefusedAndChangeNothing) {
  StartCluster();
  ASSERT_OK(Create("disk"));
  AwaitQuiet();
  const std::uint64_t revision = leader().state()->revision;
  const std::string text(8 * kKiB, 'x');

  v1::CreateVolumeRequest clone;
  clone.set_name("clone");
  clone.set_size(kMiB);
  clone.mutable_parent()->set_pin(text);
  EXPECT_TRUE(FailsWith(Call(&Manager::CreateVolume, clone), ErrorCode::kInvalid, "4 KiB"));
  v1::UpdateVolumesRequest update;
  update.add_changes()->set_name("disk");
  for (int lane = 0; lane < 65; ++lane) update.mutable_changes(0)->add_lanes();
  EXPECT_TRUE(FailsWith(Call(&Manager::UpdateVolumes, update), ErrorCode::kInvalid, "64 lanes"));
  v1::AcquireWriterRequest acquire;
  acquire.set_name("disk");
  acquire.mutable_holder()->set_agent(text);
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, acquire), ErrorCode::kInvalid, "512 B"));
  v1::RegisterDeviceRequest device = Offer(9);
  device.mutable_servers(0)->set_address(text);
  EXPECT_TRUE(FailsWith(Register(device), ErrorCode::kInvalid, "160 bytes"));

  v1::AgentHeartbeat agent = agent_;
  agent.add_work(std::string(4 * kMiB, 'x'));
  EXPECT_TRUE(FailsWith(leader().Report(agent), ErrorCode::kInvalid, "4 MiB"));
  v1::StoreHeartbeat store;
  store.add_work(std::string(kMiB, 'x'));
  EXPECT_TRUE(FailsWith(leader().Report(store), ErrorCode::kInvalid, "256 KiB"));
  ServerReport server = servers_[1].report;
  server.unreachable.resize(kMiB);
  EXPECT_TRUE(FailsWith(leader().Report(server), ErrorCode::kInvalid, "262144"));
  EXPECT_EQ(leader().state()->revision, revision);
}

TEST_F(Limits, TheNumberOfStores) {
  StartCluster();
  v1::RegisterStoreRequest request;
  const auto add = [&](int number) {
    request.mutable_store()->set_uuid(std::to_string(number));
    request.mutable_store()->set_name(std::to_string(number));
    return Call(&Manager::RegisterStore, request);
  };
  for (int number = 0; number < 1024; ++number) ASSERT_OK(add(number));
  EXPECT_TRUE(FailsWith(add(1024), ErrorCode::kNoSpace, "at most 1024 stores"));
  EXPECT_OK(add(7));
}

}  // namespace
}  // namespace ark
