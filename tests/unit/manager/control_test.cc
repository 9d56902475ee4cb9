#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "proto/control/manager_client.h"
#include "proto/control/manager_link.h"
#include "tests/support/results.h"

namespace ark {
namespace {

struct Stub {
  explicit Stub(std::function<Result<v1::VolumeRecord>(const v1::CreateVolumeRequest&)> create) {
    server->AddUnary<v1::CreateVolumeRequest>(manager_rpc::kCreateVolume.path, Role::kAdministrator,
                                              std::move(create));
    address = *server->Start("127.0.0.1:0");
  }
  std::unique_ptr<RpcServer> server = RpcServer::Create();
  std::string address;
};

TEST(ManagerClient, FindsTheLeaderAndKeepsTheRequestIdWhileItWaits) {
  std::atomic<std::uint64_t> first_id = 0;
  std::atomic<int> asked = 0;
  const Stub standby([&](const auto& request) {
    if (first_id == 0) first_id = request.request_id();
    return Error(ErrorCode::kBehind, "standby");
  });
  const Stub leader([&](const auto& request) -> Result<v1::VolumeRecord> {
    if (++asked < 3) return Error(ErrorCode::kBehind, "starting");
    if (request.name() == "taken") return Error(ErrorCode::kExists, "it is täken");
    v1::VolumeRecord volume;
    volume.set_id(request.request_id());
    return volume;
  });
  ManagerClient client(std::vector{standby.address, leader.address});
  v1::CreateVolumeRequest request;
  const auto created = client.Call(manager_rpc::kCreateVolume, request);
  ASSERT_OK(created);
  EXPECT_NE(first_id, 0);
  EXPECT_EQ(created->id(), first_id);
  request.set_name("taken");
  EXPECT_TRUE(FailsWith(client.Call(manager_rpc::kCreateVolume, request), ErrorCode::kExists,
                        "it is täken"));
  EXPECT_EQ(client.Addresses()->front(), leader.address);
}

TEST(ManagerClient, SaysWhyItCannotReachACluster) {
  std::string folder = testing::TempDir() + "ark-config-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::string path = folder + "/cluster.json";
  ManagerClient client(folder);
  const auto call = [&] { return client.Call(manager_rpc::kGetStatus, {}); };
  EXPECT_TRUE(FailsWith(call(), ErrorCode::kUnavailable, "not running"));

  for (const char* text : {"", "[]", R"({"version": 1, "managers": [7]})", R"({"version": 1})"}) {
    std::ofstream(path) << text;
    EXPECT_TRUE(FailsWith(call(), ErrorCode::kInvalid, "cluster.json is damaged"));
  }
  std::ofstream(path) << R"({"version": 2})";
  EXPECT_TRUE(FailsWith(call(), ErrorCode::kUnsupported, "format 2"));

  Stub gone([](const auto&) { return v1::VolumeRecord(); });
  ASSERT_OK(WriteClusterConfig(folder, {gone.address}));
  EXPECT_OK(client.Call(manager_rpc::kCreateVolume, {}));
  gone.server.reset();
  EXPECT_TRUE(FailsWith(call(), ErrorCode::kUnavailable, "ark up"));
  unlink(path.c_str());
  rmdir(folder.c_str());
}

TEST(ControlMessages, ReportsAndStatesSurviveTheWire) {
  const ServerReport report{
      .server = ServerId(1),
      .incarnation = 2,
      .revision = 3,
      .capacity_bytes = 4,
      .used_bytes = 5,
      .settled = true,
      .freeing = true,
      .failure = "\xff",
      .stalled = true,
      .unreachable = {ServerId(6)},
      .mended_blocks = 7,
      .lost_blocks = 8,
      .repaired_bytes = 9,
      .groups = {{{PoolId(10), 11}, GroupEpoch(12), true, {ServerId(13)}, 14, 15, 16, 17, 18}}};
  v1::ServerHeartbeat heartbeat;
  ASSERT_TRUE(heartbeat.ParseFromString(ToMessage(report).SerializeAsString()));
  EXPECT_TRUE(FromMessage(heartbeat) == report);

  const auto map = std::make_shared<const ClusterMap>(ClusterMap{ClusterId(1), 2});
  const ClusterState state{3, map, {{VolumeId(4), WriterEpoch(5)}}, 6, 7ms, true, 8};
  const auto whole = FromMessage(ToMessage(state, true), nullptr);
  ASSERT_OK(whole);
  EXPECT_TRUE(*whole->map == *map && whole->writers == state.writers);
  EXPECT_EQ(std::tuple(whole->revision, whole->next_volume_serial, whole->latency_limit,
                       whole->repair_paused, whole->scrub),
            std::tuple(3, 6, 7ms, true, 8));
  EXPECT_EQ(FromMessage(ToMessage(state, false), map)->map, map);
  EXPECT_TRUE(FailsWith(FromMessage(ToMessage(state, false), nullptr), ErrorCode::kInvalid));
}

}  // namespace
}  // namespace ark
