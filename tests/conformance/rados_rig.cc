// A real Ceph, whose ceph.conf ARK_CEPH_CONFIG names: tests/system/test_rados.py starts one. And
// the tests of what only this backend can get wrong.

#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include "base/codec.h"
#include "base/epoll_reactor.h"
#include "client/rados/objects.h"
#include "client/rados/placement.h"
#include "client/rados/rados_backend.h"
#include "client/rados/rados_device.h"
#include "tests/conformance/rig.h"
#include "tests/support/results.h"

namespace ark {
namespace {

using ceph::Connection;
using ceph::Context;
using ceph::Space;

constexpr Duration kLimit = 60s;

class RadosRig final : public Rig {
 public:
  RadosRig() {
    const char* config = std::getenv("ARK_CEPH_CONFIG");
    ARK_CHECK(config != nullptr);
    const auto found = Await(
        FindCephPool(*reactor, {.pool_name = "rbd", .user = "ark", .config = config}, kLimit));
    EXPECT_OK(found);
    locator = found.value();
    host = BackendWith({});
  }

  VolumeId NewVolume() override { return MakeVolumeId(PoolId(1), ++serial_); }
  WriterEpoch NextEpoch(VolumeId volume) override {
    return epochs_[volume] = epochs_[volume].Next();
  }
  void Remove(VolumeId volume) override { EXPECT_OK(Await(host->Free(volume, kLimit))); }
  std::unique_ptr<BlockDevice> Open(BackendOptions options) override { return host->Open(options); }
  Result<WritableDevice> OpenWriter(BackendOptions options) override {
    return Await(host->OpenWriter(options, kLimit));
  }
  Status Fence(VolumeId volume, WriterEpoch writer) override {
    return Await(host->Fence(volume, writer, kLimit));
  }

  std::unique_ptr<Backend> BackendWith(AskAccess ask) {
    return OpenRadosBackend(*reactor, cluster, locator, kShardBytes, std::move(ask)).value();
  }
  // With the host's key, unless another is granted.
  std::unique_ptr<Space> SpaceOf(VolumeId volume, const std::string& granted = {}) {
    const auto connection = granted.empty()
                                ? Connection::OfHost(locator)
                                : Connection::With(locator, ceph::DecodeAccess(granted).value());
    auto space = std::make_unique<Space>(*reactor, kLimit, [=, this](Space&) {
      return Given(Context::Open(connection.value(), locator, ceph::NamespaceOf(cluster, volume)));
    });
    EXPECT_OK(Await(space->Ready()));
    return space;
  }
  template <typename T>
  static Task<T> Given(T value) {
    co_return value;
  }

  // Ceph outlives the program, so each run needs names of its own.
  const ClusterId cluster{std::random_device()()};
  std::unique_ptr<EpollReactor> reactor = EpollReactor::Create().value();
  ceph::Locator locator;
  std::unique_ptr<Backend> host;

 private:
  void RunUntil(const std::function<bool()>& done) override { reactor->RunUntil(done); }

  std::uint64_t serial_ = 0;
  std::map<VolumeId, WriterEpoch> epochs_;
};

class Rados : public testing::Test {
 protected:
  BackendOptions As(std::uint64_t epoch) const {
    return {.volume = volume_, .size = 4 * Rig::kShardBytes, .writer = WriterEpoch(epoch)};
  }
  Status Write(BlockDevice& device, std::uint64_t epoch, std::uint64_t offset = 0) {
    return rig_.Await(device.Write(offset, Buffer::Zeroed(512), {WriterEpoch(epoch), 1}));
  }
  Status Set(Space& space, const std::string& object, const char* attribute, std::string_view to) {
    ceph::Transaction change;
    change.Set(attribute, to);
    ARK_TRY(rig_.Await(space.Apply(object, change)));
    return {};
  }
  std::string Admit(std::uint64_t epoch) {
    return rig_.Await(rig_.host->Admit(volume_, WriterEpoch(epoch), kLimit)).value();
  }

  RadosRig rig_;
  const VolumeId volume_ = rig_.NewVolume();
};

TEST_F(Rados, AWriterThatWasAdmittedBeforeAFenceCannotEnrolAfterIt) {
  const auto slow = rig_.BackendWith([access = Admit(1)](VolumeId, WriterEpoch) {
    return RadosRig::Given(Result<std::string>(access));
  });
  const WritableDevice newer = rig_.OpenWriter(As(2)).value();
  EXPECT_TRUE(FailsWith(rig_.Await(slow->OpenWriter(As(1), kLimit)), ErrorCode::kFenced));
  EXPECT_OK(Write(*newer.device, 2));
}

TEST_F(Rados, AWriterThatTheBlocklistHasForgottenStillCannotUndoItsSuccessor) {
  const auto forgotten = ceph::OpenDevice(rig_.SpaceOf(volume_), Rig::kShardBytes, As(1)).device;
  ASSERT_OK(Write(*forgotten, 1));
  const WritableDevice newer = rig_.OpenWriter(As(2)).value();
  ASSERT_OK(Write(*newer.device, 2));
  EXPECT_TRUE(FailsWith(Write(*forgotten, 1), ErrorCode::kFenced));
}

TEST_F(Rados, AWriterThatRetiredIsNotPutOnTheBlocklist) {
  const WritableDevice first = rig_.OpenWriter(As(1)).value();
  rig_.Await(first.retire());
  ASSERT_OK(rig_.OpenWriter(As(2)));
  EXPECT_OK(rig_.Await(first.device->AllocatedBytes()));
  EXPECT_TRUE(FailsWith(Write(*first.device, 1), ErrorCode::kReadOnly));
}

TEST_F(Rados, TheFencesProbesReachEveryPlacementGroup) {
  const std::shared_ptr<Connection> connection = Connection::OfHost(rig_.locator).value();
  // Of every length that the hash treats differently.
  for (std::string space = "n"; space.size() <= 25; space += "s") {
    std::set<std::string> groups;
    for (const std::string& name : ceph::NamesInEveryGroup(space, 32)) {
      const Json ask = Json::Object(
          {{"prefix", "osd map"}, {"pool", "rbd"}, {"object", name}, {"nspace", space}});
      groups.insert(connection->Query(ask).value()["pgid"].AsString().value_or(""));
    }
    EXPECT_EQ(groups.size(), 32) << space;
  }
}

TEST_F(Rados, AVolumesKeysReachNothingElse) {
  const std::string shard = ceph::ShardObject(0);
  const std::string writing = Admit(1);
  EXPECT_OK(Set(*rig_.SpaceOf(volume_, writing), shard, "x", "x"));
  EXPECT_TRUE(FailsWith(Set(*rig_.SpaceOf(volume_, writing), ceph::kHeadObject, "x", "x"),
                        ErrorCode::kDenied));
  const std::unique_ptr<Space> other = rig_.SpaceOf(rig_.NewVolume(), writing);
  EXPECT_TRUE(FailsWith(rig_.Await(other->Read(shard)), ErrorCode::kDenied));
  EXPECT_TRUE(FailsWith(Set(*other, shard, "x", "x"), ErrorCode::kDenied));

  const std::unique_ptr<Space> reading = rig_.SpaceOf(volume_, Admit(0));
  EXPECT_OK(rig_.Await(reading->Read(shard)));
  EXPECT_TRUE(FailsWith(Set(*reading, shard, "x", "x"), ErrorCode::kDenied));
}

TEST_F(Rados, AShardWithADamagedRecordIsAnErrorAndIsStillFreed) {
  const WritableDevice writer = rig_.OpenWriter(As(1)).value();
  ASSERT_OK(Write(*writer.device, 1));
  const std::unique_ptr<Space> space = rig_.SpaceOf(volume_);
  ASSERT_OK(Set(*space, ceph::ShardObject(0), ceph::kStateAttribute, "rubbish"));
  EXPECT_TRUE(FailsWith(rig_.Await(writer.device->BlockStatus({0, 512})), ErrorCode::kCorrupt,
                        "data.00000000"));
  EXPECT_TRUE(FailsWith(Write(*writer.device, 1), ErrorCode::kCorrupt));
  EXPECT_OK(Write(*writer.device, 1, Rig::kShardBytes));
  rig_.Remove(volume_);
  EXPECT_FALSE(rig_.Await(space->Read(ceph::ShardObject(0))).value().has_value());
}

TEST_F(Rados, ADeviceMayBeDestroyedWithRequestsInFlight) {
  for (std::uint64_t epoch = 1; epoch <= 3; ++epoch) {
    const WritableDevice writer = rig_.OpenWriter(As(epoch)).value();
    ASSERT_OK(Write(*writer.device, epoch));
    const Buffer into = Buffer::Allocate(kMiB);
    MemorySink sink(0, into.bytes());
    const Task<Status> read = writer.device->Read({0, kMiB}, sink);
    const Task<Status> write =
        writer.device->Write(0, Buffer::Zeroed(kMiB), {WriterEpoch(epoch), 2});
    EXPECT_TRUE(read.running() && write.running());
  }
}

TEST_F(Rados, AnotherCephIsNotTakenForAnEmptyDisk) {
  rig_.locator.fsid = "00000000-0000-0000-0000-000000000001";
  const std::unique_ptr<BlockDevice> reader = rig_.BackendWith({})->Open(As(0));
  EXPECT_TRUE(FailsWith(rig_.Await(reader->AllocatedBytes()), ErrorCode::kInvalid,
                        "leads to Ceph cluster"));
}

}  // namespace

std::unique_ptr<Rig> Rig::Create() { return std::make_unique<RadosRig>(); }

}  // namespace ark
