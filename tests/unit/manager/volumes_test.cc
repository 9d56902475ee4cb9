#include <random>

#include "tests/unit/manager/rig.h"

namespace ark {
namespace {

class Volumes : public ManagerRig {
 protected:
  void SetUp() override {
    StartCluster();
    ASSERT_OK(Create("disk"));
  }

  static v1::AcquireWriterRequest Wanting(std::uint64_t attachment) {
    v1::AcquireWriterRequest request;
    request.set_name("disk");
    request.mutable_holder()->set_agent("host");
    request.mutable_holder()->set_attachment(attachment);
    return request;
  }
  Result<v1::VolumeAndMap> Acquire(std::uint64_t attachment) {
    agent_.add_attachments(attachment);
    return Call(&Manager::AcquireWriter, Wanting(attachment));
  }
  Result<v1::VolumeAndMap> Get(const std::string& name, bool include_removed = false) {
    v1::GetVolumeRequest request;
    request.set_name(name);
    request.set_include_removed(include_removed);
    return leader().GetVolume(request);
  }
};

TEST_F(Volumes, BadRequestsAreRefusedWithTheirCause) {
  EXPECT_TRUE(FailsWith(Create("disk"), ErrorCode::kExists, "'disk' already exists"));
  EXPECT_TRUE(FailsWith(Create("a/b"), ErrorCode::kInvalid, "a/b"));
  EXPECT_TRUE(FailsWith(Remove("none"), ErrorCode::kNotFound, "'none' does not exist"));
  v1::CreateVolumeRequest request;
  request.set_name("odd");
  request.set_size(513);
  EXPECT_TRUE(FailsWith(Call(&Manager::CreateVolume, request), ErrorCode::kInvalid, "512"));
  request.set_size(512);
  request.set_pool("fast");
  EXPECT_TRUE(FailsWith(Call(&Manager::CreateVolume, request), ErrorCode::kNotFound, "'fast'"));
  v1::RegisterDeviceRequest foreign = Offer(9);
  foreign.set_cluster(5);
  EXPECT_TRUE(FailsWith(Register(foreign), ErrorCode::kFenced, "belongs to cluster"));
}

TEST_F(Volumes, RemovalFreesTheNameKeepsTheRecordAndIsWaitedFor) {
  AwaitQuiet();
  servers_[2].sees_state = false;
  const VolumeId old(Remove("disk")->id());
  EXPECT_TRUE(leader().state()->IsDeleted(old));
  Run(5s);
  EXPECT_EQ(status().work_size(), 1);
  servers_[2].sees_state = true;
  AwaitQuiet();

  Start("a");
  EXPECT_TRUE(FailsWith(Get("disk"), ErrorCode::kNotFound));
  EXPECT_EQ(Get("disk", true)->volume().id(), old.value);
  EXPECT_GT(Create("disk")->id(), old.value);
  EXPECT_EQ(Get("disk", true)->volume().removed_ns(), 0);
}

TEST_F(Volumes, ALiveWriterIsNeverDisplacedAndAKilledOneIsAtOnce) {
  const auto first = Acquire(1);
  ASSERT_OK(first);
  EXPECT_TRUE(FailsWith(Acquire(2), ErrorCode::kBusy, "host 'host'"));
  EXPECT_TRUE(FailsWith(Remove("disk"), ErrorCode::kBusy));
  // The agent's last heartbeat still lists it.
  agent_.clear_attachments();
  const auto second = Acquire(3);
  ASSERT_OK(second);
  EXPECT_EQ(second->volume().writer_epoch(), 2);

  v1::ReleaseWriterRequest release;
  release.set_id(first->volume().id());
  release.set_writer_epoch(1);
  EXPECT_TRUE(Call(&Manager::ReleaseWriter, release)->has_holder());
  v1::ResizeVolumeRequest resize;
  resize.set_id(release.id());
  resize.set_size(512);
  resize.set_writer_epoch(1);
  EXPECT_TRUE(FailsWith(Call(&Manager::ResizeVolume, resize), ErrorCode::kFenced));
  release.set_writer_epoch(2);
  EXPECT_FALSE(Call(&Manager::ReleaseWriter, release)->has_holder());
}

TEST_F(Volumes, Trap4EveryStateWithANewPrimaryCarriesTheWriterEpoch) {
  Kill(1);
  Run(1s);
  const VolumeId volume(Acquire(1)->volume().id());
  Start("a");
  ASSERT_OK(Register(1));
  EXPECT_EQ(leader().state()->writers.at(volume), WriterEpoch(1));
}

TEST_F(Volumes, OfTwoWritersThatRaceOneWins) {
  agent_.add_attachments(1);
  agent_.add_attachments(2);
  auto one = leader().AcquireWriter(Wanting(1));
  auto two = leader().AcquireWriter(Wanting(2));
  EXPECT_OK(clock_.BlockOn(loop_, std::move(one)));
  EXPECT_TRUE(FailsWith(clock_.BlockOn(loop_, std::move(two)), ErrorCode::kBehind));
  EXPECT_TRUE(FailsWith(Acquire(2), ErrorCode::kBusy));
}

TEST_F(Volumes, RestartsOfAgentAndManagerDoNotMakeALiveWriterLookDead) {
  ASSERT_OK(Acquire(1));
  agent_silent_ = true;
  Run(8s);
  Start("a");
  agent_.clear_attachments();
  agent_.set_recovering(true);
  Timer agent_returns(loop_, [&] { agent_silent_ = false; });
  Timer writer_returns(loop_, [&] { agent_.add_attachments(1); });
  agent_returns.Start(8s);
  writer_returns.Start(12s);
  EXPECT_TRUE(FailsWith(Acquire(2), ErrorCode::kBusy));
}

TEST_F(Volumes, ADeadHostsVolumeOpensElsewhereWithoutAnUnlock) {
  ASSERT_OK(Acquire(1));
  agent_silent_ = true;
  const BootTime died = loop_.Now();
  v1::AcquireWriterRequest request = Wanting(1);
  request.mutable_holder()->set_agent("other");
  EXPECT_EQ(Call(&Manager::AcquireWriter, request)->volume().writer_epoch(), 2);
  EXPECT_GT(loop_.Now() - died, 9s);
  EXPECT_LT(loop_.Now() - died, 11s);
}

TEST_F(Volumes, AFenceForCatchUpNeitherDisplacesNorBlocksARealWriter) {
  ASSERT_OK(Acquire(1));
  v1::AcquireWriterRequest fence = Wanting(0);
  fence.set_fence_only(true);
  fence.set_if_epoch(1);
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, fence), ErrorCode::kBusy));
  agent_.clear_attachments();
  EXPECT_FALSE(Call(&Manager::AcquireWriter, fence)->volume().has_holder());
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, fence), ErrorCode::kStale));
  EXPECT_EQ(Acquire(2)->volume().writer_epoch(), 3);
}

TEST_F(Volumes, ATenureIsResumedAfterAFenceButNotAfterAnotherWriter) {
  v1::AcquireWriterRequest gateway = Wanting(1);
  gateway.set_resume(true);
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, gateway), ErrorCode::kFenced));
  gateway.set_tenure(7);
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, gateway), ErrorCode::kFenced));
  gateway.set_resume(false);
  ASSERT_OK(Call(&Manager::AcquireWriter, gateway));
  v1::AcquireWriterRequest fence = Wanting(0);
  fence.set_fence_only(true);
  ASSERT_OK(Call(&Manager::AcquireWriter, fence));
  gateway.set_resume(true);
  ASSERT_OK(Call(&Manager::AcquireWriter, gateway));

  ASSERT_OK(Call(&Manager::AcquireWriter, Wanting(2)));
  EXPECT_TRUE(FailsWith(Call(&Manager::AcquireWriter, gateway), ErrorCode::kFenced));
  EXPECT_EQ(Get("disk")->volume().writer_epoch(), 4);
}

TEST_F(Volumes, ASecondAgentOfOneNameCannotSpeakForTheWritersOfTheFirst) {
  leader().AgentLost("host");
  agent_.set_origin("here\n1");
  ASSERT_OK(Acquire(1));
  Run(1s);
  v1::AgentHeartbeat namesake;
  namesake.set_agent("host");
  namesake.set_origin("elsewhere\n2");
  EXPECT_TRUE(FailsWith(leader().Report(namesake), ErrorCode::kDenied, "already running"));
  agent_silent_ = true;
  Run(5s);
  EXPECT_TRUE(FailsWith(leader().Report(namesake), ErrorCode::kDenied, "agent in here;"));
  Start("a");
  EXPECT_TRUE(FailsWith(leader().Report(namesake), ErrorCode::kDenied, "ark node rm host"));
  ASSERT_OK(leader().Report(agent_));
  agent_silent_ = false;
  EXPECT_TRUE(FailsWith(Acquire(2), ErrorCode::kBusy));

  agent_silent_ = true;
  Run(60s);
  EXPECT_TRUE(FailsWith(leader().Report(namesake), ErrorCode::kDenied));
  v1::RemoveNodeRequest removal;
  removal.set_host("host");
  ASSERT_OK(Call(&Manager::RemoveNode, removal));
  ASSERT_OK(leader().Report(namesake));
}

TEST_F(Volumes, AnAgentKeepsItsNameWhenItsFolderMovesOrIsLostButACopyMustWait) {
  agent_silent_ = true;
  const auto claim = [this](const std::string& origin, const std::string& address) {
    agent_.set_origin(origin);
    agent_.set_address(address);
    leader().AgentLost("host");
    Status outcome = leader().Report(agent_);
    Run(1s);
    return outcome;
  };
  ASSERT_OK(claim("here\n1", "a:1"));
  ASSERT_OK(claim("moved\n1", "a:2"));
  ASSERT_OK(claim("moved\n2", "a:3"));
  EXPECT_TRUE(FailsWith(claim("here\n1", "a:4"), ErrorCode::kDenied));
  Start("a");
  EXPECT_TRUE(FailsWith(claim("copied\n2", "b:1"), ErrorCode::kBehind));
  Run(11s);
  ASSERT_OK(claim("copied\n2", "b:1"));
}

TEST_F(Volumes, StatusNamesTheVolumesWithLostBlocksUntilAScrubFindsNone) {
  const VolumeId other(Create("other")->id());
  const auto summary = [this] { return status().problems().rbegin()->summary(); };
  servers_[1].report.lost_blocks = 1;
  servers_[1].report.losses = {{VolumeId(Get("disk")->volume().id()), 1}};
  Run(1s);
  EXPECT_TRUE(summary().ends_with("1 block of volume 'disk'")) << summary();
  ASSERT_OK(Call(&Manager::StartScrub, v1::StartScrubRequest()));
  AwaitQuiet();
  servers_[1].report.lost_blocks = servers_[1].report.losses[other] = 2;
  Run(1s);
  ASSERT_OK(Register(1));
  Run(5s);
  EXPECT_TRUE(summary().ends_with("1 block of volume 'other'")) << summary();
}

TEST_F(Volumes, AStagedVolumeHasItsNameOnlyOncePublishedAndExpiresOtherwise) {
  const auto finished = Create("image", true);
  const auto rival = Create("image", true);
  EXPECT_TRUE(FailsWith(Get("image"), ErrorCode::kNotFound));
  EXPECT_EQ(leader().ListVolumes({})->volumes_size(), 1);
  v1::UpdateVolumesRequest publish;
  publish.add_changes()->set_publish(true);
  publish.mutable_changes(0)->set_id(finished->id());
  ASSERT_OK(Call(&Manager::UpdateVolumes, publish));
  publish.mutable_changes(0)->set_id(rival->id());
  EXPECT_TRUE(FailsWith(Call(&Manager::UpdateVolumes, publish), ErrorCode::kExists));
  Run(630s);
  EXPECT_TRUE(leader().state()->IsDeleted(VolumeId(rival->id())));
  EXPECT_EQ(Get("image")->volume().id(), finished->id());
}

TEST_F(Volumes, NamesAreSwappedAtomically) {
  const std::uint64_t other = Create("other")->id();
  v1::UpdateVolumesRequest swap;
  swap.add_changes()->set_name("disk");
  swap.mutable_changes(0)->set_new_name("other");
  EXPECT_TRUE(FailsWith(Call(&Manager::UpdateVolumes, swap), ErrorCode::kExists));
  swap.add_changes()->set_name("other");
  swap.mutable_changes(1)->set_new_name("disk");
  ASSERT_OK(Call(&Manager::UpdateVolumes, swap));
  EXPECT_EQ(Get("disk")->volume().id(), other);
  EXPECT_NE(Get("other")->volume().id(), other);
}

TEST_F(Volumes, EachRequestTakesEffectOnceWhateverEtcdAndTheManagersDo) {
  Start("b");
  etcd_.behaviour() = {.lose_request = 0.1, .lose_reply = 0.2, .delay_commit = 0.1};
  std::mt19937 random(3);
  const auto insist = [&](auto method, auto request) {
    request.set_request_id(++last_id_);
    // The first copy is abandoned, perhaps along with its manager.
    {
      const auto abandoned = (leader().*method)(request);
      Run(random() % 4 * 1ms);
    }
    if (random() % 4 == 0) Start(random() % 2 == 0 ? "a" : "b");
    return Call(method, request);
  };
  for (std::uint64_t round = 1; round <= 100; ++round) {
    v1::CreateVolumeRequest create;
    create.set_name("temporary");
    create.set_size(512);
    const auto created = insist(&Manager::CreateVolume, create);
    ASSERT_OK(created);
    ASSERT_EQ(SerialOf(VolumeId(created->id())), round + 1);
    const auto acquired = insist(&Manager::AcquireWriter, Wanting(1));
    ASSERT_OK(acquired);
    ASSERT_EQ(acquired->volume().writer_epoch(), round);
    v1::RemoveVolumeRequest remove;
    remove.set_name("temporary");
    ASSERT_OK(insist(&Manager::RemoveVolume, remove));
  }
  EXPECT_GT(etcd_.counts().late_commits, 10);
  EXPECT_GT(etcd_.counts().refused_commits, 10);
  EXPECT_GT(etcd_.counts().expired_leases, 0);
}

TEST_F(Volumes, EtcdIsCompactedLongBeforeItsQuota) {
  v1::UpdateVolumesRequest update;
  update.add_changes()->set_name("disk");
  update.mutable_changes(0)->set_retention(std::string(1000, 'x'));
  for (int i = 0; i < 10'000; ++i) ASSERT_OK(Call(&Manager::UpdateVolumes, update));
  EXPECT_GT(etcd_.counts().compactions, 0);
  EXPECT_LT(etcd_.List("/ark/").size(), 4200);
}

}  // namespace
}  // namespace ark
