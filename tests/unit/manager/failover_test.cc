#include "manager/records.h"
#include "tests/unit/manager/rig.h"

namespace ark {
namespace {

class Failover : public ManagerRig {
 protected:
  Result<v1::DeviceRecord> Change(const std::string& device, v1::ChangeDeviceRequest::Action what) {
    v1::ChangeDeviceRequest request;
    request.set_device(device);
    request.set_action(what);
    return Call(&Manager::ChangeDevice, request);
  }
  bool Up(std::uint32_t server) { return map().FindServer(ServerId(server))->up; }
};

TEST_F(Failover, TheDefaultPoolWaitsForAllItsDevicesAndThenTheClusterWritesNothing) {
  StartCluster(3);
  EXPECT_EQ(map().pools.at(0).groups.size(), 16);
  for (std::uint32_t server = 1; server <= 3; ++server) EXPECT_EQ(GroupsOn(server), 16);
  const std::uint64_t commits = etcd_.counts().commits;
  Start("b");
  Run(3600s);
  EXPECT_EQ(etcd_.counts().commits, commits);
  EXPECT_EQ(Problems(), "");
}

TEST_F(Failover, AKilledServerLeavesAtOnceAndRejoinsWhenItRestarts) {
  StartCluster();
  Kill(1);
  EXPECT_NE(status().health(), v1::HEALTH_OK);
  Run(50ms);
  EXPECT_EQ(GroupsOn(1), 0);
  Run(1s);
  EXPECT_EQ(Problems(), "device-down groups-degraded");
  ASSERT_OK(Register(1));
  EXPECT_EQ(GroupsOn(1), 0);
  EXPECT_FALSE(status().work().empty());
  AwaitQuiet();
  EXPECT_EQ(GroupsOn(1), 16);
}

TEST_F(Failover, ARestartThatNobodyNoticedRaisesEpochsInTheSameCommit) {
  StartCluster();
  const auto before = leader().state();
  const ServerReport old = servers_[2].report;
  ASSERT_OK(Register(2));
  EXPECT_EQ(leader().state()->revision, before->revision + 1);
  EXPECT_EQ(map().FindServer(ServerId(2))->incarnation, 2);
  for (std::uint32_t index = 0; index < 16; ++index) {
    EXPECT_EQ(map().pools[0].groups[index].epoch, before->map->pools[0].groups[index].epoch.Next());
  }
  EXPECT_TRUE(FailsWith(leader().Report(old), ErrorCode::kDenied));
  leader().ConnectionLost(old.server, old.incarnation);
  Run(100ms);
  EXPECT_TRUE(Up(2));
}

TEST_F(Failover, AHungServerLeavesWithinTwoSecondsAndReturnsUnaided) {
  StartCluster();
  servers_[3].silent = true;
  Run(1100ms);
  EXPECT_TRUE(Up(3));
  Run(800ms);
  EXPECT_EQ(GroupsOn(3), 0);
  servers_[3].silent = false;
  AwaitQuiet();
}

TEST_F(Failover, WordThatAJoinerCaughtUpCountsOnlyForTheCurrentEpoch) {
  StartCluster();
  Kill(3);
  Run(1s);
  ASSERT_OK(Register(3));
  Run(30ms);
  for (const std::uint32_t id : {1, 2}) {
    servers_[id].sees_state = false;
    for (GroupReport& group : servers_[id].report.groups) group.caught_up = {ServerId(3)};
  }
  Run(10s);
  EXPECT_EQ(GroupsOn(3), 0);
  EXPECT_EQ(status().health(), v1::HEALTH_UNAVAILABLE);
}

TEST_F(Failover, ServersThatDieTogetherAllStayInSync) {
  StartCluster();
  Kill(1);
  Kill(2);
  servers_[3].silent = true;
  Run(10s);
  for (std::uint32_t server = 1; server <= 3; ++server) EXPECT_EQ(GroupsOn(server), 16);
  EXPECT_EQ(status().health(), v1::HEALTH_UNAVAILABLE);
}

TEST_F(Failover, AFailedDeviceIsEvictedForGoodNamedAndRebuiltElsewhere) {
  StartCluster(4);
  servers_[2].report.failure = "write: Input/output error";
  Run(500ms);
  servers_[2].report.failure.clear();
  Start("a");
  AwaitQuiet();
  EXPECT_EQ(GroupsOn(2), 0);
  ASSERT_EQ(Problems(), "device-failed");
  EXPECT_NE(status().problems(0).summary().find("'d2' (/dev/nvme0n1 on host2)"), std::string::npos);
}

TEST_F(Failover, ADeviceThatHangsAgainIsHeldOutForLonger) {
  StartCluster();
  std::vector<Duration> absences;
  for (int round = 0; round < 3; ++round) {
    servers_[1].report.stalled = true;
    Run(1s);
    EXPECT_EQ(Problems(), "device-hung groups-degraded");
    servers_[1].report.stalled = false;
    const BootTime recovered = loop_.Now();
    ASSERT_TRUE(Await([&] { return Up(1); }));
    absences.push_back(loop_.Now() - recovered);
  }
  EXPECT_LT(absences[0], 1s);
  EXPECT_GT(absences[1], 4s);
  EXPECT_GT(absences[2], absences[1] + 4s);
}

TEST_F(Failover, APartitionEvictsOnlyTheMostBlamedServer) {
  StartCluster();
  servers_[1].report.unreachable = {ServerId(2), ServerId(3)};
  servers_[2].report.unreachable = {ServerId(1)};
  Run(2s);
  EXPECT_TRUE(!Up(1) && Up(2) && Up(3));
  EXPECT_EQ(Problems(), "device-cut-off groups-degraded");
  const std::uint64_t version = map().version;
  Run(600s);
  EXPECT_LT(map().version - version, 40) << "it flaps";
  servers_[1].report.unreachable = servers_[2].report.unreachable = {};
  Run(300s);
  AwaitQuiet();
}

TEST_F(Failover, AFrozenManagerAndANewLeaderBlameNobody) {
  StartCluster();
  const std::uint64_t version = map().version;
  for (const Duration freeze : {1900ms, 30000ms}) {
    clock_.Advance(freeze);
    // One of them takes a little longer to be heard again.
    servers_[1].silent = true;
    Run(1s);
    servers_[1].silent = false;
    Run(5s);
  }
  Start("a");
  EXPECT_NE(status().health(), v1::HEALTH_OK);
  AwaitQuiet();
  EXPECT_EQ(map().version, version);
}

TEST_F(Failover, AServerThatIsDownForLongIsRebuiltOnTheOthers) {
  StartCluster(5);
  EXPECT_EQ(map().pools[0].groups.size(), 64);
  Kill(4);
  Run(590s);
  EXPECT_EQ(Problems(), "device-down groups-degraded");
  AwaitQuiet();
  EXPECT_EQ(GroupsOn(1), 48);
  ASSERT_OK(Register(4));
  AwaitQuiet();
  EXPECT_GE(GroupsOn(4), 38);
}

TEST_F(Failover, ADeviceIsRemovedOnlyOnceItIsDrainedAndThenNeverReturns) {
  using Request = v1::ChangeDeviceRequest;
  StartCluster();
  EXPECT_TRUE(FailsWith(Change("d1", Request::DRAIN), ErrorCode::kNoSpace, "add a device"));
  ASSERT_OK(Register(4));
  AwaitQuiet();
  EXPECT_TRUE(FailsWith(Change("d1", Request::REMOVE), ErrorCode::kBusy, "drain"));
  v1::GetRebalanceRequest what_if;
  what_if.add_drain("d1");
  EXPECT_EQ(leader().GetRebalance(what_if)->bytes_left(), 1000 * GroupsOn(1));

  ASSERT_OK(Change("host1:/dev/nvme0n1", Request::DRAIN));
  AwaitQuiet();
  ASSERT_OK(Change("1", Request::REMOVE));
  AwaitQuiet();
  EXPECT_EQ(map().FindServer(ServerId(1)), nullptr);
  EXPECT_TRUE(FailsWith(Register(1), ErrorCode::kFenced, "removed"));
  Start("a");
  AwaitQuiet();
}

TEST_F(Failover, TheLastCopyCannotBeRemoved) {
  StartCluster();
  for (std::uint32_t server = 1; server <= 3; ++server) Kill(server);
  ASSERT_OK(Change("d1", v1::ChangeDeviceRequest::REMOVE));
  ASSERT_OK(Change("d2", v1::ChangeDeviceRequest::REMOVE));
  EXPECT_TRUE(FailsWith(Change("d3", v1::ChangeDeviceRequest::REMOVE), ErrorCode::kBusy, "only"));
}

TEST_F(Failover, AReplacementTakesItsPredecessorsGroupsAndNothingElseMoves) {
  StartCluster(6);
  for (const std::uint32_t old : {2, 3}) {
    const ClusterMap before = map();
    v1::RegisterDeviceRequest offer = Offer(old);
    offer.set_uuid("new" + offer.uuid());
    if (old == 2) {
      Kill(2);
    } else {
      ASSERT_OK(Change("d3", v1::ChangeDeviceRequest::REPLACE));
      offer.set_path("/dev/nvme1n1");
    }
    ASSERT_OK(Register(offer));
    AwaitQuiet();
    const ClusterMap after = map();
    for (std::size_t index = 0; index < before.pools[0].groups.size(); ++index) {
      std::vector<ServerId> expected = before.pools[0].groups[index].in_sync;
      std::ranges::replace(expected, ServerId(old), after.servers.back().id);
      EXPECT_TRUE(std::ranges::is_permutation(after.pools[0].groups[index].in_sync, expected));
    }
  }
}

TEST_F(Failover, PoolsKeepToTheirHostOrSpreadOverRacks) {
  Start("a");
  for (std::uint32_t device = 1; device <= 4; ++device) {
    v1::RegisterDeviceRequest offer = Offer(device);
    offer.set_rack(device == 4 ? "lone" : "full");
    ASSERT_OK(Register(offer));
  }
  AwaitQuiet();
  v1::CreatePoolRequest request;
  request.mutable_pool()->set_name("racks");
  request.mutable_pool()->set_replicas(2);
  request.mutable_pool()->set_domain(v1::DOMAIN_RACK);
  ASSERT_OK(Call(&Manager::CreatePool, request));
  request.mutable_pool()->set_name("local");
  request.mutable_pool()->set_host("host2");
  EXPECT_TRUE(FailsWith(Call(&Manager::CreatePool, request), ErrorCode::kInvalid, "one replica"));
  request.mutable_pool()->set_replicas(1);
  ASSERT_OK(Call(&Manager::CreatePool, request));
  AwaitQuiet();
  const ClusterMap placed = map();
  for (const Group& group : placed.pools.at(1).groups) EXPECT_TRUE(group.HasMember(ServerId(4)));
  for (const Group& group : placed.pools.at(2).groups) {
    EXPECT_EQ(group.in_sync, std::vector{ServerId(2)});
  }
}

TEST_F(Failover, AScrubEndsWhenEveryGroupHasReportedAndLossesShowUntilTheNext) {
  StartCluster();
  servers_[1].scrub_repaired = servers_[2].scrub_repaired = servers_[3].scrub_repaired = 2;
  servers_[1].scrub_lost = servers_[1].report.lost_blocks = 1;
  servers_[3].sees_state = false;
  ASSERT_OK(Call(&Manager::StartScrub, v1::StartScrubRequest()));
  Run(5s);
  EXPECT_EQ(leader().state()->scrub, 1);
  servers_[3].sees_state = true;
  Run(1s);
  EXPECT_EQ(leader().state()->scrub, 0);
  EXPECT_EQ(leader().GetTopology()->scrub().repaired_blocks(), 32);
  EXPECT_EQ(Problems(), "blocks-lost");

  servers_[1].scrub_lost = 0;
  clock_.StepWall(8 * 86400s);
  AwaitQuiet();
  EXPECT_EQ(leader().GetTopology()->scrub().finished(), 2);
}

TEST_F(Failover, StatusWarnsBeforeAPoolIsFullAndRotThatWasMendedIsOnlyAWarning) {
  StartCluster();
  servers_[1].report.mended_blocks = 3;
  servers_[1].report.used_bytes = servers_[1].report.capacity_bytes / 10 * 9;
  Run(1s);
  EXPECT_EQ(Problems(), "nearly-full rot-mended");
  EXPECT_EQ(status().health(), v1::HEALTH_OK);
  servers_[1].report.used_bytes = servers_[1].report.capacity_bytes - 4096;
  Run(1s);
  EXPECT_EQ(Problems(), "full rot-mended");
  EXPECT_EQ(status().health(), v1::HEALTH_DEGRADED);
}

TEST_F(Failover, ADeadAgentOrEtcdShowsAtOnceAndTheAgentIsRememberedByTheNextLeader) {
  StartCluster();
  etcd_.SetAvailable(false);
  EXPECT_EQ(Problems(), "etcd");
  Run(10s);
  EXPECT_EQ(FindLeader(), nullptr);
  etcd_.SetAvailable(true);
  AwaitQuiet();
  agent_silent_ = true;
  leader().AgentLost("host");
  EXPECT_EQ(Problems(), "agent-down");
  Start("a");
  Run(30s);
  EXPECT_EQ(Problems(), "agent-down");
}

TEST_F(Failover, ADeposedLeaderChangesNothing) {
  StartCluster();
  const Process deposed = std::move(processes_["a"]);
  Start("a");
  Run(100ms);
  // Its lease is good, so it believes that it leads; and the head is as it left it.
  ASSERT_OK(deposed.manager->Leading());
  const std::uint64_t commits = etcd_.counts().commits;
  deposed.manager->ConnectionLost(ServerId(1), 1);
  Run(10s);
  EXPECT_EQ(etcd_.counts().commits, commits);
  EXPECT_TRUE(FailsWith(deposed.manager->Leading(), ErrorCode::kBehind));
  EXPECT_EQ(GroupsOn(1), 16);
}

TEST_F(Failover, AStandbyTakesOverFromALeaderThatLostEtcd) {
  StartCluster();
  Manager& standby = *Start("b").manager;
  Run(5s);
  EXPECT_TRUE(FailsWith(standby.Leading(), ErrorCode::kBehind, "the leader is 'a'"));
  processes_["a"].etcd->SetCutOff(true);
  ASSERT_TRUE(Await([&] { return standby.Leading().has_value(); }, 4s));
  EXPECT_FALSE(processes_["a"].manager->Leading());
  ASSERT_OK(Create("disk"));
}

TEST_F(Failover, RecordsThatItCannotReadAreRefusedAndLeftAlone) {
  StartCluster();
  processes_.clear();
  std::string head = etcd_.List(kHeadKey).at(0).value;
  head[4] = 2;
  ASSERT_OK(etcd_.Commit({.writes = {{kHeadKey, head}}}));
  const Manager& manager = *Start("a").manager;
  Run(200ms);
  EXPECT_TRUE(FailsWith(manager.Leading(), ErrorCode::kUnavailable, "has format 2"));
  ASSERT_OK(etcd_.Commit({.writes = {{kHeadKey, ""}}}));
  Run(500ms);
  EXPECT_TRUE(FailsWith(manager.Leading(), ErrorCode::kUnavailable, "lost some"));
  EXPECT_TRUE(etcd_.List(kHeadKey).empty());
}

TEST(EtcdFormat, GoldenBytes) {
  v1::HeadRecord head;
  head.set_cluster(0x0807060504030201);
  head.set_revision(9);
  head.set_next_volume_serial(3);
  EXPECT_EQ(EncodeValue(head),
            std::string_view("ARKE\1\0\0\0\x09\1\2\3\4\5\6\7\x08\x10\x09\x20\3", 21));
}

}  // namespace
}  // namespace ark
