#include "tests/unit/manager/rig.h"

namespace ark {
namespace {

using Request = v1::ChangeMaintenanceRequest;

class Maintenance : public ManagerRig {
 protected:
  Result<v1::Maintenance> Ask(const std::string& host, Request::Action action) {
    Request request;
    request.set_host(host);
    request.set_action(action);
    return Call(&Manager::ChangeMaintenance, request);
  }
  void StartWithVolume(std::uint32_t devices) {
    StartCluster(devices);
    ASSERT_OK(Create("disk"));
    AwaitQuiet();
  }
};

TEST_F(Maintenance, AHostLeavesItsGroupsAndIsNotRebuiltElsewhereHoweverLongItIsAway) {
  StartWithVolume(4);
  const std::ptrdiff_t groups = GroupsOn(1);
  const std::ptrdiff_t others = GroupsOn(2);
  ASSERT_OK(Ask("host1", Request::BEGIN));
  ASSERT_TRUE(Await([&] { return GroupsOn(1) == 0; }));
  Kill(1);
  Start("a");
  Run(700s);
  EXPECT_EQ(GroupsOn(2), others);
  EXPECT_TRUE(Ask("host1", Request::CHECK)->active());

  ASSERT_OK(Register(1));
  Run(10s);
  EXPECT_EQ(GroupsOn(1), 0);
  ASSERT_OK(Ask("host1", Request::END));
  AwaitQuiet();
  EXPECT_EQ(GroupsOn(1), groups);
}

TEST_F(Maintenance, IsRefusedWhileAnotherCopyIsAwayOrUnproven) {
  StartWithVolume(3);
  const auto refused = [this] {
    return FailsWith(Ask("host2", Request::BEGIN), ErrorCode::kBusy, "fewer than 2 current copies");
  };
  // At once, before the first has left any group.
  ASSERT_OK(Ask("host1", Request::BEGIN));
  EXPECT_TRUE(refused());
  ASSERT_OK(Ask("host1", Request::END));
  AwaitQuiet();

  Kill(3);
  EXPECT_TRUE(refused());
  ASSERT_OK(Register(3));
  servers_[3].report.settled = false;
  Run(10s);
  EXPECT_TRUE(refused());
  EXPECT_FALSE(Ask("host2", Request::CHECK)->active());
  servers_[3].report.settled = true;
  Run(1s);
  EXPECT_OK(Ask("host2", Request::BEGIN));
}

TEST_F(Maintenance, AHostThatIsNeededServesAllTheSame) {
  StartWithVolume(3);
  const std::ptrdiff_t groups = GroupsOn(1);
  ASSERT_OK(Ask("host1", Request::BEGIN));
  ASSERT_TRUE(Await([&] { return GroupsOn(1) == 0; }));
  EXPECT_EQ(Ask("host2", Request::FORCE)->hazards_size(), 1);
  Run(10s);
  EXPECT_EQ(GroupsOn(2), groups);

  Kill(3);
  ASSERT_TRUE(Await([&] { return GroupsOn(1) == groups; }));
  EXPECT_EQ(Ask("host1", Request::CHECK)->hazards_size(), 1);
}

}  // namespace
}  // namespace ark
